"""What the probes share."""

import time
from concurrent.futures import ThreadPoolExecutor

import torch
from common import spin

BUSY_SECONDS = 0.5


def warm_up():
    """Return a small tensor. CUDA loads a kernel at its first launch, and may wait for the GPU to do so."""
    tensor = torch.zeros(8, device="cuda").add_(1)
    spin(0.05)
    event().synchronize()
    return tensor


def event(stream=None):
    return (stream or torch.cuda.current_stream()).record_event(torch.cuda.Event(enable_timing=True))


def seconds_of(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def refusal(action):
    """Return the first line of the action's error, or None."""
    try:
        action()
    except RuntimeError as error:
        return str(error).splitlines()[0]
    return None


def on_thread(action):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(action).result()


def is_passed_within(marker, seconds):
    deadline = time.monotonic() + seconds
    while not marker.query():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.001)
    return True

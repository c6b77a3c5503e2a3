"""Probes of contexts and of sticky errors."""

import os
import time
from pathlib import Path

import torch

from .tools import event, on_thread, refusal, warm_up


def contexts():
    """Return, after each call, the GPUs on which this process has a context."""
    calls = {
        "init": torch.cuda.init,
        "get_device_properties": lambda: torch.cuda.get_device_properties(0),
        "a tensor": lambda: torch.zeros(1, device="cuda:0"),
    }
    found = {}
    for name, call in calls.items():
        call()
        found[name] = [gpu for gpu in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(gpu)]
    return found


def sticky_error():
    """Return the error of each call that follows a fault in a kernel."""
    tensor, other, done = warm_up(), torch.cuda.Stream(), event()
    done.synchronize()
    index = torch.tensor([9], device="cuda")
    if faults := os.environ.get("CUDASIM_FAULTS"):  # the stand-in's kernels cannot fail by themselves
        Path(faults).write_text("0 illegal\n")
    refusal(lambda: tensor[index])
    deadline = time.monotonic() + 5
    while not refusal(torch.cuda.synchronize) and time.monotonic() < deadline:
        time.sleep(0.01)
    calls = {
        "synchronize": torch.cuda.synchronize,
        "launch": lambda: tensor.add_(1),
        "Event.record": lambda: event(other),
        "Event.query": done.query,
        "Stream.query": other.query,
        "Event.query on another thread": lambda: on_thread(done.query),
    }
    return {name: refusal(call) for name, call in calls.items()}

"""Probes of streams, their queues and events."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from common import CYCLES_PER_SECOND, spin

from .tools import BUSY_SECONDS, event, is_passed_within, seconds_of, warm_up

MOST_CALLS = 50_000


def running_ahead():
    tensor, stream = warm_up(), torch.cuda.current_stream()
    first, launch_seconds, last = event(), seconds_of(lambda: spin(BUSY_SECONDS)), event()
    was_ready = last.query()
    cpu_began = time.thread_time()
    wait_seconds = seconds_of(stream.synchronize)
    cpu_share = (time.thread_time() - cpu_began) / wait_seconds
    calls = {"launch": lambda: tensor.add_(1), "record": lambda: first.record(stream), "query": last.query}
    return {
        "launch_seconds": launch_seconds,
        "wait_seconds": wait_seconds,
        "cpu_share": cpu_share,
        "ready": [was_ready, last.query()],
        "event_seconds": (event_seconds := first.elapsed_time(last) / 1000),
        "hertz": BUSY_SECONDS * CYCLES_PER_SECOND / event_seconds,
        "call_seconds": {name: statistics.median(seconds_of(c) for _ in range(200)) for name, c in calls.items()},
    }


def queue_depth(operation):
    """Return how many calls get in behind a long kernel before one blocks, or None if none does."""
    tensor, stream, marker = warm_up(), torch.cuda.current_stream(), event()
    call = {"kernels": lambda: tensor.add_(1), "events": lambda: marker.record(stream)}[operation]
    spin(3 * BUSY_SECONDS)
    return next((count for count in range(MOST_CALLS) if seconds_of(call) > BUSY_SECONDS / 2), None)


def stream_query(which):
    warm_up()
    stream = torch.cuda.default_stream() if which == "default" else torch.cuda.Stream()
    before = stream.query()
    with torch.cuda.stream(stream):
        spin(BUSY_SECONDS)
    busy = stream.query()
    stream.synchronize()
    return {"before": before, "busy": busy, "drained": stream.query()}


def waiting_for_another_stream():
    warm_up()
    other = torch.cuda.Stream()
    first = event()
    spin(BUSY_SECONDS)
    host_seconds = seconds_of(lambda: other.wait_event(event()))
    last = event(other)
    last.synchronize()
    return {"host_seconds": host_seconds, "stream_seconds": first.elapsed_time(last) / 1000}


def fresh_streams(followers):
    """Record an event on each of 16 new streams, while a long kernel runs with this many kernels queued behind it."""
    tensor = warm_up()
    spin(4 * BUSY_SECONDS)
    busy = event()
    for _ in range(followers):
        tensor.add_(1)
    streams = []
    seconds = seconds_of(lambda: streams.extend(torch.cuda.Stream() for _ in range(16)))
    passed = [is_passed_within(event(stream), 0.05) and not busy.query() for stream in streams]
    return {"first": passed[0], "count": sum(passed), "of": len(passed), "creation_seconds": seconds}


def fresh_stream_beside_a_full_queue():
    """Record an event from a second thread, while the first is blocked in a launch."""
    tensor, other, launches = warm_up(), torch.cuda.Stream(), 0
    spin(4 * BUSY_SECONDS)
    busy = event()

    def look():
        seen, deadline = None, time.monotonic() + 2 * BUSY_SECONDS
        while seen != launches and time.monotonic() < deadline:
            seen = launches
            time.sleep(0.1)
        began = time.perf_counter()
        passed = is_passed_within(event(other), BUSY_SECONDS) and not busy.query()
        return {"passed": passed, "seconds": time.perf_counter() - began, "launches": seen}

    with ThreadPoolExecutor(1) as pool:
        looking = pool.submit(look)
        while not looking.done():
            tensor.add_(1)
            launches += 1
        return looking.result()

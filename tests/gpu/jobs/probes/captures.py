"""Probes of CUDA graphs, and of the calls that break a capture."""

import ctypes

import torch
from common import spin

from .tools import BUSY_SECONDS, event, on_thread, refusal, seconds_of, warm_up

RELAXED = 2  # cudaStreamCaptureModeRelaxed
runtime = ctypes.CDLL(None)


def relax_this_thread():
    if error := runtime.cudaThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(RELAXED))):
        raise OSError(f"cudaThreadExchangeStreamCaptureMode returned {error}")


def allocate():
    """Call cudaMalloc itself, since torch's allocator may answer from its cache."""
    if error := runtime.cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(1 << 20)):
        raise RuntimeError(f"cudaMalloc returned {error}")


def call_during_capture(call, caller, mode):
    """Return the errors of the call and of the capture's end."""
    tensor, other, graph = warm_up(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    done = event(other)
    done.synchronize()
    calls = {"Event.query": done.query, "Stream.query": other.query, "wait": done.synchronize, "cudaMalloc": allocate}

    def attempt():
        if caller == "relaxed thread":
            relax_this_thread()
        return refusal(calls[call])

    torch.cuda.set_stream(torch.cuda.Stream())
    graph.capture_begin(capture_error_mode=mode)
    tensor.add_(1)
    call_error = attempt() if caller == "same thread" else on_thread(attempt)
    return {"call": call_error, "capture": refusal(graph.capture_end)}


def replay():
    warm_up()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        spin(BUSY_SECONDS)
    after_capture = seconds_of(torch.cuda.synchronize)
    return {
        "after_capture": after_capture,
        "launch": seconds_of(graph.replay),
        "after_replay": seconds_of(torch.cuda.synchronize),
    }

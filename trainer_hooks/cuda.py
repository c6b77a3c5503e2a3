"""The device clock for CUDA, and the hooks that only CUDA needs."""

from collections.abc import Callable, Hashable
from typing import Any

import torch

from stallwatch.ring import Kind, Span

from .device_timeline import Capture, DeviceTimeline
from .guard import tell
from .patching import is_being_traced, wrap
from .recorder import Recorder
from .ring_writer import RingWriter

_CAPTURE_PATIENCE_SECONDS = 1.0


class CudaClock:
    def __init__(self) -> None:
        self._device = torch.cuda.current_device()
        self._pools: dict[bool, list[torch.cuda.Event]] = {True: [], False: []}

    def stream(self) -> Hashable:
        return torch.cuda.current_stream(self._device).cuda_stream

    def record(self, timed: bool) -> torch.cuda.Event:
        try:
            event = self._pools[timed].pop()
        except IndexError:
            event = torch.cuda.Event(enable_timing=timed)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def is_done(self, event: torch.cuda.Event) -> bool:
        return bool(event.query())

    def seconds_between(self, first: torch.cuda.Event, second: torch.cuda.Event) -> float:
        return float(first.elapsed_time(second)) / 1000

    def recycle(self, event: torch.cuda.Event, timed: bool) -> None:
        self._pools[timed].append(event)

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def bind_thread(self) -> None:
        torch.cuda.set_device(self._device)


def make_timeline(ring: RingWriter) -> DeviceTimeline:
    return DeviceTimeline(ring, CudaClock())


def install() -> None:
    wrap(torch.cuda.CUDAGraph, "capture_begin", _begin_capture)
    wrap(torch.cuda.CUDAGraph, "capture_end", _end_capture)
    wrap(torch.cuda.CUDAGraph, "replay", _replay)
    wrap(torch.cuda.Stream, "wait_event", _wait_event)


def _begin_capture(original: Callable[..., Any]) -> Callable[..., Any]:
    def capture_begin(*args: Any, **kwargs: Any) -> Any:
        Capture.under_way += 1
        if Capture.lock.acquire(timeout=_CAPTURE_PATIENCE_SECONDS):  # lets a harvest that has begun finish
            Capture.lock.release()
        try:
            return original(*args, **kwargs)
        except BaseException:
            Capture.under_way -= 1
            raise

    return capture_begin


def _end_capture(original: Callable[..., Any]) -> Callable[..., Any]:
    def capture_end(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        finally:
            Capture.under_way = max(0, Capture.under_way - 1)

    return capture_end


def _replay(original: Callable[..., Any]) -> Callable[..., Any]:
    def replay(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        tell(Recorder.end_span, Span.GRAPH_REPLAY)
        return result

    return replay


def _wait_event(original: Callable[..., Any]) -> Callable[..., Any]:
    """FSDP communicates on streams of its own, and the compute stream waits for them here."""

    def wait_event(self: Any, event: Any) -> Any:
        if is_being_traced():
            return original(self, event)
        tell(_time_block, Kind.BEGIN, self)
        try:
            return original(self, event)
        finally:
            tell(_time_block, Kind.END, self)

    return wait_event


def _time_block(recorder: Recorder, kind: int, stream: Any) -> None:
    if recorder.device:
        recorder.device.time_block(kind, stream.cuda_stream)

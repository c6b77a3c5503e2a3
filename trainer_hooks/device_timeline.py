"""Follows the GPU, which runs behind the host.

Each point of interest gets an event on the current stream. When the event is found done, the record is
written again as an echo. Nothing here ever waits for the device.
"""

import threading
from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol

from stallwatch.ring import Flag, Kind, Span, is_sampled

from .operations import Fields, Operation
from .ring_writer import RingWriter

_HARVEST_EVERY = 64
_MAX_MARKS = 8192
_TIME_EVERY_STEP_UP_TO = 100  # operations in a step
_BLOCK: Fields = (0, 0, Span.BLOCKED, 0, 0, 0)


class DeviceClock(Protocol):
    """All that the hooks need from an accelerator."""

    def stream(self) -> Hashable: ...

    def record(self, timed: bool) -> Any:
        """An event on the current stream."""

    def is_done(self, event: Any) -> bool: ...

    def seconds_between(self, first: Any, second: Any) -> float: ...

    def recycle(self, event: Any, timed: bool) -> None: ...

    def is_capturing(self) -> bool: ...

    def bind_thread(self) -> None:
        """Make the calling thread use this rank's device."""


class Capture:
    """While any thread captures a graph, a query from any other would break the capture."""

    lock = threading.Lock()
    under_way = 0


class _Mark(NamedTuple):
    stream: Hashable
    event: Any  # None: it is passed together with the mark before it on the stream
    timed: bool
    kind: int
    flags: int
    fields: Fields
    step: int


class DeviceTimeline:
    def __init__(self, ring: RingWriter, clock: DeviceClock) -> None:
        self._ring = ring
        self._clock = clock
        self.reached: dict[int, int] = {}  # by channel
        self._marks: list[_Mark] = []
        self._since_harvest = 0
        self._timing = True  # whether the step under way is a sampled one
        self._compute_stream = clock.stream()
        self._origin: Any = None
        self._origin_seconds = 0.0
        self._stream_seconds: dict[Hashable, float] = {}

    def is_capturing(self) -> bool:
        return Capture.under_way > 0 or self._clock.is_capturing()

    def harvest_from_side_thread(self) -> None:
        if not Capture.under_way:
            self._clock.bind_thread()
            self.harvest()

    def mark(self, kind: int, operation: Operation, batched: bool = False) -> None:
        needs_event = self._timing or kind != Kind.WAIT
        self._add(kind, operation.fields, needs_event, self._timing, Flag.BATCHED if batched else 0)

    def follow(self, kind: int, operation: Operation) -> None:
        self._add(kind, operation.fields, False, self._timing)

    def time_block(self, kind: int, stream: Hashable | None = None) -> None:
        """The begin or end of a wait that is no operation's, if it holds up the compute stream."""
        if self._timing and self._compute_stream == self._clock.stream() and stream in (None, self._compute_stream):
            self._add(kind, _BLOCK, True, True)

    def end_step(self, step: Fields, number: int, operations: int) -> None:
        if self.is_capturing():
            return
        self._compute_stream = self._clock.stream()
        time_next = operations <= _TIME_EVERY_STEP_UP_TO or is_sampled(number)
        self._add(Kind.STEP, step, True, self._timing or time_next)
        self._timing = time_next
        self.harvest()

    def _add(self, kind: int, fields: Fields, with_event: bool, timed: bool, flags: int = 0) -> None:
        if len(self._marks) >= _MAX_MARKS:
            self.harvest()
        if len(self._marks) >= _MAX_MARKS or self.is_capturing():
            return
        stream = self._clock.stream()
        flags |= (
            Flag.ECHO | (0 if timed else Flag.UNTIMED) | (0 if stream == self._compute_stream else Flag.SIDE_THREAD)
        )
        event = self._clock.record(timed) if with_event else None
        self._marks.append(_Mark(stream, event, timed, kind, flags, fields, self._ring.step))
        self._since_harvest += 1
        if self._since_harvest >= _HARVEST_EVERY:
            self.harvest()

    def harvest(self) -> None:
        if not Capture.lock.acquire(blocking=False):
            return
        try:
            if not self.is_capturing():
                self._since_harvest = 0
                count = len(self._marks)  # other threads may append meanwhile
                self._marks[:count] = self._echo_passed(self._marks[:count])
        finally:
            Capture.lock.release()

    def _echo_passed(self, marks: list[_Mark]) -> list[_Mark]:
        """Returns the marks that the GPU has not come to. Costs one failed query per stream at most."""
        behind: set[Hashable] = set()
        remaining = []
        for mark in marks:
            if mark.stream in behind or (mark.event is not None and not self._clock.is_done(mark.event)):
                behind.add(mark.stream)
                remaining.append(mark)
            else:
                seconds = self._read_and_recycle(mark)
                if mark.kind == Kind.ISSUE:
                    self.reached[mark.fields[0]] = mark.fields[1]
                self._ring.write(mark.kind, mark.flags, *mark.fields, value=seconds, step=mark.step)
        return remaining

    def _read_and_recycle(self, mark: _Mark) -> float:
        if mark.event is None:
            return self._stream_seconds.get(mark.stream, 0.0)
        if not mark.timed:
            self._clock.recycle(mark.event, False)
            return 0.0
        seconds = self._origin_seconds
        if self._origin is not None:
            seconds += self._clock.seconds_between(self._origin, mark.event)
        spent = mark.event
        if self._origin is None or mark.kind == Kind.STEP:  # event times are 32-bit floats, so the origin stays near
            spent, self._origin, self._origin_seconds = self._origin, mark.event, seconds
        if spent is not None:
            self._clock.recycle(spent, True)
        self._stream_seconds[mark.stream] = seconds
        return seconds

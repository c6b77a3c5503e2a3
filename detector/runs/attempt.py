"""Cuts one attempt's wall time into slices, and each slice into parts.

A save, an evaluation or a hang gets the time by which its step was longer than usual. So it does not matter which rank
did the work and which waited, nor how far a host runs ahead of its GPU.
"""

import statistics
from collections import deque
from typing import Final

import numpy as np

from stallwatch.config.thresholds import Thresholds
from stallwatch.protocol.progress import Interruption
from stallwatch.ring import WARM_UP_STEPS

from .. import tuning
from ..state.job import JobState
from ..state.progress import StepMark
from ..state.step_window import StepWindow
from .faults import AttemptFaults, TimeSlice
from .step_split import StepSplit, split_steps

_INTERRUPTING: Final = ("checkpoint", "evaluation", "other")
_USUAL_STEPS = 15
_ROUTINE_STEPS = 16
_ROUTINE_SHARE = 0.8
_SETTLE_SECONDS = 1.0  # a verdict that changes what a step counts as needs this long
_UNTIMED_STEPS = 64  # after so many with none timed, the job's steps are taken not to be timed at all
_SLACK = 1.5  # steps that were not timed may take this many times as long as those that were
_SLACK_SECONDS = 0.25


class AttemptAccount:
    """The part of an attempt that is not yet settled. A step is settled once all ranks have reported it."""

    def __init__(self, job: JobState, faults: AttemptFaults, start: StepMark, is_resumed: bool) -> None:
        """`is_resumed` says that another detector has accounted for the time before `start`."""
        self.settled = start
        self._job, self._faults = job, faults
        self._is_starting = not is_resumed or start.number < WARM_UP_STEPS
        self._follows_gap = is_resumed
        self._row = 0  # the last one that was settled
        self._split: StepSplit | None = None  # the latest
        self._lengths: deque[float] = deque(maxlen=_USUAL_STEPS)

    def settle(self, now: float, thresholds: Thresholds, is_final: bool) -> list[TimeSlice]:
        """Return the slices up to the last step that can be settled. With `is_final`, that is the last of all."""
        mark = self._last_mark() if is_final else self._settled_mark(now, thresholds)
        if mark is None:
            return []
        routine, last_row = self._routine_parts(mark), self._row_of(mark.number)
        split = self._measure(mark, last_row, routine)
        if not (split or self._split or is_final) and mark.number - self.settled.number < _UNTIMED_STEPS:
            return []
        if split:
            self._split = split
            self._lengths.extend(split.lengths)
        slices = self._cut(mark, split, routine)
        self.settled, self._row = StepMark(mark.number, max(mark.time, self.settled.time)), last_row
        self._is_starting = self._is_starting and mark.number < WARM_UP_STEPS
        self._follows_gap = False
        for piece in slices:
            self._faults.charge_steps(piece, is_settled=True)
        return slices

    def rest(self, end: float, thresholds: Thresholds, is_final: bool) -> list[TimeSlice]:
        """Return the slices from the last settled step until `end`. Unless `is_final`, they are an estimate."""
        mark = self._last_mark()
        slices = self._cut(mark, None, self._routine_parts(mark)) if mark else []
        last = StepMark(mark.number, slices[-1].end) if mark else self.settled
        slices.append(self._tail(last, max(end, last.time), thresholds, is_final))
        for piece in slices:
            self._faults.charge_steps(piece, is_settled=False)
        return slices

    @property
    def _usual_seconds(self) -> float:
        return statistics.median(self._lengths) if self._lengths else 0.0

    def _last_mark(self) -> StepMark | None:
        marks = self._job.progress.marks
        return marks[-1] if marks and marks[-1].number > self.settled.number else None

    def _row_of(self, step: int) -> int:
        return self._job.history.row_of(self._job.progress.lead, step)

    def _settled_mark(self, now: float, thresholds: Thresholds) -> StepMark | None:
        if self._last_mark() is None:
            return None
        reported, patience = self._job.history.reported_by_all(), self._usual_seconds + thresholds.silent_seconds
        for mark in reversed(self._job.progress.marks):
            if mark.number <= max(self.settled.number, WARM_UP_STEPS):
                break
            if now - mark.time >= (_SETTLE_SECONDS if self._row_of(mark.number) <= reported else patience):
                return mark
        return None

    def _routine_parts(self, mark: StepMark) -> set[str]:
        """Return the interruptions that nearly every step has, such as a teacher model's. They are part of a step."""
        known = self._job.progress.interruptions
        numbers = range(max(2, mark.number - _ROUTINE_STEPS + 1), mark.number + 1)
        found = [known[number] for number in numbers if number in known]
        needed = max(WARM_UP_STEPS, _ROUTINE_SHARE * len(numbers))
        return {part for part in _INTERRUPTING[:2] if sum(bool(getattr(item, part)) for item in found) >= needed}

    def _interruptions(self, after: int, until: int) -> list[Interruption]:
        known = self._job.progress.interruptions
        if until - after < len(known):
            return [known[number] for number in range(after + 1, until + 1) if number in known]
        return [item for number, item in known.items() if after < number <= until]

    def _measure(self, mark: StepMark, last_row: int, routine: set[str]) -> StepSplit | None:
        """Return the split of the ordinary steps since the last settled one, as far as they were timed."""
        job = self._job
        steps = job.history.between(self._row + 1, last_row, job.progress.source)
        if steps is None:
            return None
        interrupted = np.array(
            [
                self._row_of(item.step)
                for item in self._interruptions(self.settled.number - 1, mark.number)
                if _spans_of(item, routine)
            ],
            np.int64,
        )
        is_ordinary = np.isfinite(steps["seconds"]).any(axis=1) & ~np.isin(steps.rows, interrupted)
        # The ranks that wait for a save may do so in the next step.
        is_apart = is_ordinary & ~np.isin(steps.rows, interrupted + 1)
        steps = self._without_hang(steps.select(is_apart if is_apart.any() else is_ordinary), mark)
        if not len(steps):
            return None
        busy_seconds = self._split.busy_seconds if self._split else None
        return split_steps(steps, job.history.device_timed, busy_seconds, self._faults.has_slow_host(self.settled.time))

    def _without_hang(self, steps: StepWindow, mark: StepMark) -> StepWindow:
        hang = self._faults.stall_in(self.settled.time, mark.time)
        if hang is None or not len(steps):
            return steps
        return steps.select(np.nanmax(steps["seconds"], axis=1) < (hang.end - hang.start) / 2)

    def _cut(self, mark: StepMark, split: StepSplit | None, routine: set[str]) -> list[TimeSlice]:
        start, warm = self.settled, self._job.progress.warm
        if not self._is_starting:
            return [self._steps(start, mark, split, routine, self._follows_gap)]
        if mark.number <= WARM_UP_STEPS:
            return [self._start_up(start, mark, routine)]
        if warm is None:  # its exporter came later
            return [self._steps(start, mark, split, routine, follows_gap=True)]
        first = self._start_up(start, warm, routine)
        return [first, self._steps(StepMark(warm.number, first.end), mark, split, routine, self._follows_gap)]

    def _slice(self, start: StepMark, end: StepMark, split: StepSplit | None = None) -> TimeSlice:
        piece = TimeSlice(start.time, max(start.time, end.time), {}, start.number, end.number - start.number)
        if known := split or self._split:
            piece.shares = known.shares
        piece.lengths, piece.is_estimate = split.lengths if split else [], split is None
        return piece

    def _start_up(self, start: StepMark, end: StepMark, routine: set[str]) -> TimeSlice:
        piece = self._slice(start, end)
        left = piece.end - piece.start
        if (hang := self._faults.stall_in(piece.start, piece.end)) and hang.is_serious:
            piece.add("hang", hang.overlap(piece.start, piece.end), hang)
        left -= piece.seconds.get("hang", 0.0)
        piece.stepping = min(left, piece.steps * self._usual_seconds)
        left -= piece.stepping
        left -= self._add_interruptions(piece, routine | {"other"}, left)  # a compile belongs to the start-up
        piece.add("startup", left)
        self._take_out_saves(piece, routine)
        return piece

    def _steps(
        self, start: StepMark, end: StepMark, split: StepSplit | None, routine: set[str], follows_gap: bool
    ) -> TimeSlice:
        piece = self._slice(start, end, split)
        left, measured = piece.end - piece.start, sum(piece.lengths)
        expected = measured + max(0, piece.steps - len(piece.lengths)) * self._usual_seconds
        hang = self._faults.stall_in(piece.start, piece.end)
        gaps = self._job.progress.gaps
        has_gap = follows_gap or any(began < piece.end and ended > piece.start for began, ended in gaps)
        overlap = min(hang.overlap(piece.start, piece.end), max(0.0, left - expected)) if hang else 0.0
        reserved = overlap if hang and hang.is_serious else 0.0  # even if it hung in a save
        interrupted = self._add_interruptions(piece, routine, left - reserved)
        left -= interrupted
        if reserved or (hang and not interrupted):
            # The incident is dated only to within a report, and the length of its step is exact.
            hung = max(0.0, left - expected) if self._lengths and not has_gap else overlap
            piece.add("hang", hung, hang)
            left -= hung
        if has_gap or not piece.shares:
            piece.stepping = min(left, measured)
            piece.add("unseen", left - piece.stepping)
        else:
            piece.stepping = left if left <= _SLACK * expected + _SLACK_SECONDS else expected
            piece.add("other", left - piece.stepping)
        self._take_out_saves(piece, routine)
        return piece

    def _add_interruptions(self, piece: TimeSlice, routine: set[str], most_seconds: float) -> float:
        """Add the time by which interrupted steps were longer than usual, and return that."""
        left = most_seconds
        for item in self._interruptions(piece.first_step, piece.first_step + piece.steps):
            if spans := _spans_of(item, routine):
                total = sum(spans.values())
                extra = min(left, max(0.0, item.step_seconds - self._usual_seconds) if self._lengths else total)
                for part, seconds in spans.items():
                    piece.add(part, extra * seconds / total)
                left -= extra
        return most_seconds - left

    def _take_out_saves(self, piece: TimeSlice, routine: set[str]) -> None:
        """Count the saves of a job that saves in every step. In the split, they are a straggler's time or compute."""
        if "checkpoint" not in routine or not piece.stepping:
            return
        items = self._interruptions(piece.first_step, piece.first_step + piece.steps)
        shares, left = dict(piece.shares), sum(item.checkpoint for item in items) / piece.stepping
        for part in ("straggler", "compute"):
            taken = min(left, shares[part])
            shares[part] -= taken
            shares["checkpoint"] = shares.get("checkpoint", 0.0) + taken
            left -= taken
        piece.shares = shares

    def _tail(self, last: StepMark, end: float, thresholds: Thresholds, is_final: bool) -> TimeSlice:
        """Return the time since the last step."""
        progress, piece = self._job.progress, self._slice(last, StepMark(last.number, end))
        seen_until = end if end - progress.seen_at <= thresholds.silent_seconds else max(last.time, progress.seen_at)
        piece.add("unseen", end - seen_until)
        is_starting = self._is_starting and last.number < WARM_UP_STEPS
        unfinished = progress.unfinished
        spans = _spans_of(unfinished, self._routine_parts(last)) if unfinished and unfinished.step > last.number else {}
        hang, crash = (self._faults.stall_in(last.time, seen_until, kind) for kind in ("hang", "crash"))
        left = seen_until - last.time
        if hang and (hang.is_serious or not (spans or is_starting)):
            piece.add("hang", hang.overlap(last.time, seen_until), hang)
            left -= piece.seconds["hang"]
        if crash:
            piece.wind_down = min(left, crash.overlap(last.time, seen_until))
            piece.add("other", piece.wind_down, crash)
            left -= piece.wind_down
        if not progress.is_known:
            piece.add("unseen", left)
        elif is_starting:
            piece.add("startup", left)
        else:
            for part, seconds in spans.items():
                piece.add(part, min(left, seconds))
                left -= min(left, seconds)
            piece.stepping = 0.0 if is_final else min(left, tuning.PAUSE_MULTIPLE * self._usual_seconds)
            piece.add("unseen" if self._follows_gap else "other", left - piece.stepping)
        return piece


def _spans_of(item: Interruption, routine: set[str]) -> dict[str, float]:
    """Return an interruption's seconds by part, without the parts that are routine."""
    return {part: seconds for part in _INTERRUPTING if part not in routine and (seconds := getattr(item, part))}

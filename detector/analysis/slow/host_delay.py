"""Decides whether the host of a rank whose GPU waits for it is really slower than its peers' hosts, and why.

Where hosts cannot keep ahead of their GPUs, the slowest stays behind for good, however small the difference. Its peers'
hosts get ahead while their GPUs wait for it, so on the GPUs' clocks it seems far slower than it is. That alone is no
reason to blame it. A GPU is "starved" while it has nothing to do.
"""

import math
from dataclasses import dataclass

import numpy as np

from stallwatch.config.thresholds import Thresholds
from stallwatch.ring import SAMPLE_SECONDS
from stallwatch.text import format

from ... import tuning
from ...state.job import JobState
from ...state.step_window import Matrix, StepWindow
from . import cusum
from .cusum import SlowRun
from .examined import ExaminedSteps
from .sampled_lines import busiest_line


def without_pauses(starved: Matrix) -> Matrix:
    """Return starved seconds, by step, with the longest tenth cut down. A rare pause does not slow most steps."""
    longest = np.fmax(np.nanquantile(starved, tuning.TRIM_QUANTILE, axis=0), SAMPLE_SECONDS)
    trimmed: Matrix = np.minimum(starved, longest)
    return trimmed


@dataclass(frozen=True)
class HostDelay:
    """The proven delay of one rank's host, and its cause."""

    seconds: float  # per step, as far as that is shown
    cause: str
    because: str  # follows "rank N is slow: "
    evidence: list[str]
    location: str | None = None
    is_fault: bool = True  # else it is only worth an `info`


class HostDelayDetector:
    """Examines the host of a rank that seems slow on its GPU's clock."""

    def __init__(self, job: JobState, examined: ExaminedSteps, thresholds: Thresholds, known: frozenset[int]) -> None:
        """`known` are the ranks that were found slow a moment ago."""
        self._job = job
        self._steps, self._baseline, self._peer_groups = examined.steps, examined.baseline, examined.peers
        self._thresholds = thresholds
        self._known = known

    def may_explain(self, run: SlowRun, excess: float, expected: Matrix, in_most_steps: bool) -> bool:
        """Return whether half of a rank's `excess` seconds per step may be time in which its GPU had nothing to do."""
        queued = float(np.nanmean(self._steps["cpu_queue"][run.steps, run.column]))
        needed = float(np.nanmedian(expected[run.steps, run.column]))
        if queued >= max(tuning.CLEAR_MULTIPLE * needed, excess / tuning.CLEAR_MULTIPLE):
            return True  # a host that waits this long for a CPU cannot keep ahead, whatever the samples say
        mine, theirs = self._starved(run, in_most_steps)
        own, usual = (
            np.nanquantile(part[run.steps, run.column], tuning.BEST_STEPS_QUANTILE)
            for part in (self._steps.own, expected)
        )
        if mine >= excess / tuning.CLEAR_MULTIPLE**2 and own - usual < excess / 2:
            return True  # a slow GPU is slow in its best steps too, and a host that falls behind is not
        if len(self._peer_groups.of[run.column]) == 1:
            theirs = 0.0  # it is compared with its own past, so what other stages wait for their hosts does not cancel
        samples = (mine + theirs / len(self._peers(run.column))) * run.length / SAMPLE_SECONDS
        error = (
            tuning.STANDARD_ERRORS * math.sqrt(samples + 1 / 4) * SAMPLE_SECONDS / run.length
        )  # not 0 with no sample
        return mine - theirs + error + tuning.SAMPLING_BIAS_SHARE * mine >= excess / 2

    def delay(self, run: SlowRun, excess: float, in_most_steps: bool) -> HostDelay | None:
        """Return the host's delay, or None if nothing shows that it is slower than its peers' hosts."""
        column, steps = run.column, self._steps.select(run.steps)
        starved, usual = self._starved(run, in_most_steps)
        if starved - usual < excess / tuning.CLEAR_MULTIPLE:
            return None
        step = float(np.nanmean(steps["seconds"][:, column]))
        least = max(self._thresholds.straggler_ratio * step, self._thresholds.excess_seconds)
        evidence = [
            f"Its GPU waits for its host for {format.duration(starved)} per step, "
            f"against {format.duration(usual)} on its peers."
        ]
        line = busiest_line(self._job, self._steps, self._peer_groups, run)
        if line and not cusum.is_more_common(
            line.samples, line.total, tuning.CLEAR_MULTIPLE * line.peers_share, tuning.BUSY_LINE_CHANCE
        ):
            line = None
        location = line.location if line else None
        measured = {
            "loader": ("data_loader", "its data loader", True),
            "gc": ("gc", "GC pauses", True),
            "background": ("user_code", "a background thread", False),
        }
        for name, (cause, because, is_fault) in measured.items():
            extra = float(np.subtract(*self._beside_peers(steps, name, column)))
            if extra >= max(least, excess / tuning.CLEAR_MULTIPLE):
                return HostDelay(extra, cause, because, evidence, location, is_fault)
        if line and (extra := step * (line.samples / line.total - line.peers_share)) >= least:
            return HostDelay(extra, "user_code", "its host does extra work", evidence, location)
        if (rise := self._rise_in_step_time(run)) is None:
            return None
        if np.subtract(*self._beside_peers(steps, "cpu_queue", column)) >= rise / 2:
            return HostDelay(rise, "unknown", "its host waits for a CPU", evidence, is_fault=False)
        is_contended = np.nanmean(steps["cpu_queue"]) > tuning.CPU_CONTENTION_SHARE * step
        return None if is_contended else HostDelay(rise, "unknown", "its host does not keep up", evidence)

    def _rise_in_step_time(self, run: SlowRun) -> float | None:
        """Return by how much the steps have grown, if that began when this rank's GPU alone began to wait."""
        column, after = run.column, self._steps.select(run.steps)
        before = self._steps.select(slice(-run.length - 2 * tuning.STEPS_AROUND_ONSET, -run.length))
        is_known = self._peer_groups.ranks[column] in self._known
        has_onset = len(before) >= tuning.MIN_STEPS_BEFORE_ONSET
        if not has_onset:
            if self._baseline is None or not is_known:
                return None
            before = self._baseline.complete().select(slice(tuning.STEPS_AROUND_ONSET))
        was, now = (float(np.nanmedian(part["seconds"])) for part in (before, after))
        has_lasted = cusum.has_lasted(after["seconds"], tuning.NO_PEERS_MULTIPLE * self._thresholds.slow_seconds)
        if now - was < self._thresholds.slowdown_ratio / 2 * was or not has_lasted or not before.same_workload(after):
            return None
        if is_known:
            return now - was
        mine_was, theirs_was = self._beside_peers(before, "starved", column)
        mine, theirs = self._beside_peers(after.select(slice(tuning.STEPS_AROUND_ONSET)), "starved", column)
        used_to_keep_up = mine_was - theirs_was < (mine - theirs) / tuning.CLEAR_MULTIPLE
        return (
            now - was if used_to_keep_up and theirs - theirs_was < (mine - mine_was) / tuning.CLEAR_MULTIPLE else None
        )

    def _peers(self, column: int) -> list[int]:
        """Return the others of its peer group or, for a lone stage of a pipeline, all other ranks."""
        group = self._peer_groups.of[column]
        return [other for other in (group if len(group) > 1 else range(len(self._steps.ranks))) if other != column]

    def _starved(self, run: SlowRun, in_most_steps: bool) -> tuple[float, float]:
        """Return the seconds per step that the rank's GPU waited for its host, and its peers' for theirs."""
        starved = self._steps["starved"][run.steps]
        return self._means(without_pauses(starved) if in_most_steps else starved, run.column)

    def _beside_peers(self, steps: StepWindow, name: str, column: int) -> tuple[float, float]:
        return self._means(steps[name], column)

    def _means(self, values: Matrix, column: int) -> tuple[float, float]:
        """Return the rank's mean, and the mean of its peers."""
        means = np.nanmean(values, axis=0)
        return float(means[column]), float(np.nanmean(means[self._peers(column)]))

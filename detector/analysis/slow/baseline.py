"""Compares a job's recent steps with its own first ones, for the slowness that has no peers to be compared with."""

from dataclasses import dataclass, replace

import numpy as np

from stallwatch.config.thresholds import Thresholds

from ... import tuning
from ...state.step_window import Matrix, StepWindow
from ..finding import Finding
from . import cusum


@dataclass(frozen=True)
class BaselineChange:
    """A time per step that has risen from `was` seconds in the steps `before` to `now` in the steps `after`."""

    before: StepWindow
    after: StepWindow
    was: float
    now: float
    at_least: float  # lower confidence bound of the ratio, minus 1

    def rise(self, name: str) -> float:
        """Return how much a field's mean over all ranks has risen."""
        return float(np.nanmean(self.after[name]) - np.nanmean(self.before[name]))

    def rise_of_slowest(self, name: str) -> float:
        """Return the rise for whichever rank has the most in each step, since the others wait for that one."""
        was, now = (np.nanmean(np.nanmax(part[name], axis=1)) for part in (self.before, self.after))
        return float(now - was)

    @property
    def extra_wait(self) -> float:
        """How much longer per step even the rank that waits least is blocked."""
        was, now = (np.median(np.nanmin(part["blocked"], axis=1)) for part in (self.before, self.after))
        return float(now - was)

    @property
    def step_seconds(self) -> tuple[float, float]:
        """The typical step time before and after."""
        was, now = (np.nanmedian(steps["seconds"], axis=1) for steps in (self.before, self.after))
        return float(np.median(was)), float(np.mean(np.minimum(now, np.quantile(now, tuning.TRIM_QUANTILE))))

    @property
    def is_contended(self) -> bool:
        """The ranks have waited so long for CPUs that they must be competing for them."""
        return bool(np.nanmean(self.after["cpu_queue"]) > tuning.CPU_CONTENTION_SHARE * self.step_seconds[1])


def find_changes(
    steps: StepWindow, series: Matrix, baseline: StepWindow, past: Matrix, thresholds: Thresholds, block: int = 1
) -> dict[int, BaselineChange]:
    """Return, by column, the lasting rises of `series` above its level in `past`.

    `series` has a row for each of `steps`, and `past` one for each step of `baseline`.
    """
    typical = np.nanmedian if block == 1 else np.nanmean
    first = past[: tuning.FIRST_LEVEL_STEPS]
    guess = cusum.row_medians(first.T) if block == 1 else np.nanmean(first, axis=0)
    log_ratios = np.log(cusum.block_means(series, block) / guess)
    changes = {}
    tests = thresholds.false_alarm_steps * series.shape[1]
    least = max(thresholds.slow_steps // block, tuning.MIN_BLOCKS)
    for run in cusum.slow_runs(log_ratios, tuning.SLOWDOWN_MARGINS, tests, least):
        after = steps.select(slice(-run.length * block, None))
        earlier = baseline.rows < after.rows[0]
        before, old = baseline.select(earlier), past[earlier, run.column]
        old = old[np.isfinite(old)]
        if len(old) < tuning.MIN_JOB_BASELINE_STEPS or not before.same_workload(after):
            continue
        if cusum.has_lasted(after["seconds"], tuning.NO_PEERS_MULTIPLE * thresholds.slow_seconds):
            at_most = max(-cusum.median_bound(-old), float(typical(old)))
            at_least = (1 + run.at_least) * guess[run.column] / at_most - 1
            now = float(typical(series[-len(after) :, run.column]))
            changes[run.column] = BaselineChange(before, after, float(typical(old)), now, at_least)
    return changes


def costs_enough(change: BaselineChange, extra: float, ratio: float, thresholds: Thresholds) -> bool:
    """Return whether both the `extra` seconds and the growth of the step reach `ratio` of the old step time."""
    was, now = change.step_seconds
    return min(extra, now - was) >= max(ratio * was, tuning.NO_PEERS_MULTIPLE * thresholds.excess_seconds)


def host_cause(extra: float, loader: float, gc: float) -> str:
    """Return the cause that explains half of the `extra` seconds per step, or `unknown`."""
    return "unknown" if max(loader, gc) < extra / 2 else "data_loader" if loader >= gc else "gc"


def describe_change(
    change: BaselineChange, cause: str, headline: str, evidence: list[str], next_steps: list[str]
) -> Finding:
    """Return a `slow_network` ticket with the cost of the change. Callers replace the kind where it differs."""
    was, now = change.step_seconds
    return Finding(
        kind="slow_network",
        cause=cause,
        owner="unknown",
        severity="ticket",
        headline=headline,
        impact=f"step time +{now / was - 1:.0%}",
        lasted_seconds=now * len(change.after),
        evidence=evidence,
        next_steps=next_steps,
        slowdown=now / was,
        lost_share=1 - was / now,
        healthy_step_seconds=was,
    )


def as_slowdown(finding: Finding, change: BaselineChange, depends_on_cpus: bool) -> Finding:
    """Return the finding as a `slowdown`. It is only an `info` if other work on the CPUs may explain it."""
    finding = replace(finding, kind="slowdown", owner="unknown" if finding.cause == "unknown" else "job")
    has_helpers = change.rise("background") >= (change.now - change.was) / 2
    if finding.cause == "unknown" and (has_helpers or (change.is_contended and depends_on_cpus)):
        note = "Background threads became busy, as in a save." if has_helpers else "The ranks compete for CPUs."
        return replace(finding, severity="info", evidence=[*finding.evidence, note])
    return finding

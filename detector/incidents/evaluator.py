"""Runs the analysis on a cluster's state and passes its findings to the incident tracker.

Live jobs, files and replays all take this path, so they get the same verdicts.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Final

from stallwatch.config.settings import Settings

from ..analysis import checkpoints, policy
from ..analysis.analyzer import JobAnalyzer
from ..analysis.devices.faults import find_device_faults
from ..analysis.finding import Finding
from ..analysis.rescues import find_stop
from ..analysis.stall.detect import is_cancelled, is_settling
from ..state.attempt import Attempt
from ..state.cluster import ClusterState
from .devices import update_device_incidents
from .restart_loops import RestartLoopDetector
from .tracker import IncidentTracker

# A save on a signal declares no phase, so it looks like a quiet hang with one of these causes.
_CAUSES_LIKE_A_SAVE = ("user_code", "gil_held", "unknown")


@dataclass(frozen=True)
class Evicting:
    """The rings of the ranks that remediation is acting on. What it does to them is no new incident."""

    stopping: frozenset[str] = frozenset()
    signalled: frozenset[str] = frozenset()  # asked by a signal to save a checkpoint


NOT_EVICTING: Final = Evicting()


class Evaluator:
    """Holds one analyzer for each attempt, and turns what it finds into incidents. Errors are not caught here."""

    def __init__(self, settings: Settings, tracker: IncidentTracker) -> None:
        self._settings = settings
        self._tracker = tracker
        self._analyzers: dict[Attempt, JobAnalyzer] = {}
        self._restart_loops = RestartLoopDetector(settings.remediation.same_step_failures)

    def analyzer_of(self, attempt: Attempt) -> JobAnalyzer:
        if attempt not in self._analyzers:
            self._analyzers[attempt] = JobAnalyzer(attempt.job)
        return self._analyzers[attempt]

    def failures_before(self, attempt: Attempt) -> int:
        """Return how many attempts in a row had failed at the step where this one has."""
        return self._restart_loops.failures_before(attempt)

    def restore(self, attempt: Attempt, analyzer: JobAnalyzer, failures: int, now: float) -> None:
        """Continue from what a snapshot remembers of an attempt."""
        self._analyzers[attempt] = analyzer
        self._restart_loops.restore(attempt, failures, now)

    def forget(self, attempt: Attempt) -> None:
        self._analyzers.pop(attempt, None)
        self._restart_loops.forget(attempt)

    def evaluate_job(
        self, attempt: Attempt, cluster: ClusterState, may_search: bool = True, evicting: Evicting = NOT_EVICTING
    ) -> Finding | None:
        """Update the incidents of one attempt, and return its hang or crash, if it has one.

        Without `may_search`, the costly search for slowness is skipped and its last result stands.
        """
        job, thresholds, now = attempt.job, cluster.thresholds, cluster.now
        stall = self._find_stall(attempt, cluster, evicting)
        is_silent = bool(job.silent_ranks(now, thresholds.silent_seconds))
        # A job that is ending has not recovered: its incidents are resolved when it is over.
        is_ending = is_settling(job, now, thresholds) or is_cancelled(job)
        others = [] if is_silent else self.analyzer_of(attempt).find_others(cluster, may_search or job.is_closed)
        findings = [*([stall] if stall else []), *(policy.apply(found, job, self._settings) for found in others)]
        if stall and (stall.while_ending or (stall.severity != "info" and stall.action != "none")):
            attempt.failed_at = attempt.failed_at if attempt.failure else now
            attempt.failure = "failed" if stall.kind == "crash" else "hung"
        elif not (is_silent or is_ending or attempt.is_over):
            attempt.failure = None
        is_own_stop = any(view.ring in evicting.stopping for view in job.ended_views())
        if is_ending and not (stall or attempt.failure or is_own_stop) and (stop := find_stop(job)):
            findings.append(stop)
        blind_spots = job.blind_spots(now, thresholds.silent_seconds)
        can_see = not (is_silent or is_ending or job.is_reconnecting)
        self._tracker.update(attempt, findings, blind_spots, can_see, now)
        if job.has_processes and (stall or is_ending):
            self._tracker.update_lost_work(attempt, checkpoints.lost_work(job), checkpoints.rescued_step(job), now)
        return stall

    def evaluate_devices(self, attempts: Sequence[Attempt], cluster: ClusterState) -> None:
        """Update the incidents about GPUs and ports. Call it after the jobs, whose verdicts may cover those."""
        found = [
            replace(item, finding=policy.apply(item.finding, None, self._settings))
            for item in find_device_faults(cluster)
        ]
        update_device_incidents(self._tracker, found, attempts, cluster)

    def _find_stall(self, attempt: Attempt, cluster: ClusterState, evicting: Evicting) -> Finding | None:
        stall, job = self.analyzer_of(attempt).find_stall(cluster), attempt.job
        if stall is None:
            return None
        rings = [view.ring for view in job.ranks.values()]
        # The action that sent the signal decides whether the save failed.
        may_be_saving = stall.kind == "crash" or (not stall.while_ending and stall.cause in _CAUSES_LIKE_A_SAVE)
        if stall.while_ending and not evicting.stopping.isdisjoint(rings):
            return None
        if may_be_saving and not evicting.signalled.isdisjoint(rings):
            return None
        return self._restart_loops.check(attempt, policy.apply(stall, job, self._settings), cluster.now)

"""Detects a node that fell silent just as its job stalled. Silence at any other time is only a blind spot."""

from dataclasses import dataclass, replace

from stallwatch.config.thresholds import Thresholds
from stallwatch.incident import Culprit
from stallwatch.text import format

from ... import tuning
from ...state.job import JobState
from ...state.rank_view import RankView
from ..finding import Finding
from .wait_graph import RankPosition, WaitGraph


@dataclass(frozen=True)
class SilentNodes:
    """The silent nodes that a job waits for, and their ranks."""

    nodes: list[str]
    ranks: list[int]

    def named_in(self, finding: Finding) -> Finding:
        """Return the finding with these nodes as its culprits."""
        nodes = format.names(self.nodes)
        evidence = [
            f"The job stalled within a step of the last report from {nodes}. "
            f"Every other rank waits for {format.ranks(self.ranks)}, directly or through others.",
            "The node may be down, frozen or cut off, or its ranks and exporter were killed together. "
            "Without reports from it, no rank or device is blamed and no eviction is recommended.",
        ]
        steps = [
            f"Check {nodes}: power, console, network, and the scheduler's record.",
            "If the ranks there are gone, restart the job from its last checkpoint.",
        ]
        return replace(
            finding,
            headline=f"the job waits on {nodes}, which stopped reporting as the job stalled",
            culprits=[Culprit(node=node) for node in self.nodes],
            evidence=[*evidence, *finding.evidence],
            next_steps=steps,
            rests_on_silence=True,
        )


def find_silent_nodes(
    job: JobState, graph: WaitGraph, waiters: list[int], thresholds: Thresholds
) -> SilentNodes | None:
    """Return the silent nodes, if their loss explains the hang. `waiters` are all who wait for unseen ranks."""
    seen = [position.view for position in graph.positions.values()]
    if job.is_silence_explained or job.is_reconnecting:
        return None
    if len(waiters) < len(seen) or job.missing_ranks() or any(view.fixed.asked_to_stop for view in seen):
        return None
    now = max(view.seen_at for view in seen)
    silent = [view for rank, view in job.ranks.items() if rank not in graph.positions]
    if not all(job.is_silent(view, now, thresholds.silent_seconds) and _was_running(view) for view in silent):
        return None
    nodes, reporting = {view.node for view in silent}, {view.node for view in seen}
    # Many nodes at once have lost what they share, which may be only their way to the detector.
    if nodes & reporting or len(nodes) >= thresholds.many_nodes or len(nodes) > len(reporting):
        return None
    collectives = {id(collective): collective for view in silent for collective in graph.missed_by.get(view.rank, ())}
    first = min(
        (graph.positions[rank] for collective in collectives.values() for rank in collective.waiters), key=_began_at
    )
    pause = max(thresholds.stuck_seconds, thresholds.gap_multiple * job.normal_gap())
    last_steps = (job.history.calls.last_step(view.rank) for view in (first.view, *silent))
    step = min((last.seconds for last in last_steps if last), default=job.normal_gap())
    latest_wait = tuning.LIFE_AFTER_REPORT_SHARE * thresholds.silent_seconds + tuning.STEPS_UNTIL_WAIT * step
    if all(
        view.activity.idle_seconds <= pause and -pause <= _began_at(first) - view.seen_at <= latest_wait
        for view in silent
    ):
        return SilentNodes(sorted(nodes), sorted(view.rank for view in silent))
    return None


def _was_running(view: RankView) -> bool:
    """Return whether, at its last report, the rank was neither about to end nor entitled to a pause."""
    activity, report = view.activity, view.report
    may_pause = activity.starting_up or activity.phase or activity.inside == "compile"
    is_leaving = view.ending or report.asked_to_stop or activity.stopped_seconds is not None
    return bool(report.identity.node and report.recording and not may_pause and not is_leaving)


def _began_at(position: RankPosition) -> float:
    """Return when the rank began its wait, which may since have failed."""
    view, frontier = position.view, position.view.frontier
    if frontier.failed:
        return view.seen_at - frontier.failed_age - frontier.failed.age
    assert position.wait
    return view.seen_at - min(position.wait.age, view.report.activity.idle_seconds)

"""Finds the rank whose failure ended a job.

Ranks that failed because a peer did are victims. They log the most errors, so they are set aside first.
"""

import signal
from dataclasses import replace

from stallwatch.config.thresholds import Thresholds
from stallwatch.incident import Culprit
from stallwatch.text import format

from ... import tuning
from ...state.job import JobState
from ...state.rank_view import RankView
from .. import advice, checkpoints
from ..finding import Finding
from . import exit_status
from .hang import HangDetector
from .launcher_kills import group_by_node, was_outlived, without_doubtful_culprits
from .positions import positions_at_crash, without_stale
from .rank_diagnosis import diagnose_ending, has_left
from .wait_graph import WaitGraph


def abnormal_endings(job: JobState) -> list[RankView]:
    """Return the ranks that have ended, and were neither cancelled nor exited cleanly."""
    if checkpoints.was_told_to_end(job):
        return []
    return [
        view
        for view in job.ended_views()
        if view.ending and not view.ending.cancelled and not exit_status.is_clean(view.ending)
    ]


def onset(view: RankView) -> float:
    """Return when an ended rank failed. For a victim, that is when its operation failed."""
    assert view.ended_at is not None
    frontier = view.frontier
    return (
        min(view.ended_at, view.seen_at - frontier.failed_age)
        if frontier.failed and exit_status.is_victim(view)
        else view.ended_at
    )


def find_crash(job: JobState, dead: list[RankView], thresholds: Thresholds) -> Finding | None:
    """Return what made the `dead` ranks end abnormally, or None if they were only asked to stop."""
    first = min(map(onset, dead))
    victims = [view for view in dead if exit_status.is_victim(view)]
    first_causes = _first_causes([view for view in dead if not exit_status.is_victim(view)], victims)
    in_backend = all(
        view.ending and view.ending.signal == signal.SIGABRT and view.frontier.wait for view in first_causes
    )
    if (victims or first_causes) and in_backend:
        # Gloo aborts whichever rank notices a mismatch, and that is seldom the wrong one.
        graph = WaitGraph(positions_at_crash(job, None))
        if finding := HangDetector(job, graph, thresholds, timed_out=True).mismatch():
            return finding
    if first_causes and not _ended_after_early_exit(job, first_causes, victims):
        return without_doubtful_culprits(_crash(job, first_causes, victims, thresholds), job, first_causes)
    if victims:
        return _failed_waiting(job, victims, first, thresholds)
    return _ended_at_start(job, thresholds)


def _first_causes(suspects: list[RankView], victims: list[RankView]) -> list[RankView]:
    """Return the suspects that failed first, and in the same way.

    Whatever ends after the first process has gone may be the launcher's clean-up.
    """
    cleanup_from = min(
        (view.gone_at for view in (*suspects, *victims) if view.gone_at is not None), default=float("inf")
    )
    cleanup_from = min(
        [cleanup_from + tuning.SIMULTANEOUS_EXIT_SECONDS, *(onset(v) for v in victims if exit_status.timed_out(v))]
    )
    failed, stopped = [], []
    by_node = group_by_node(suspects)
    for view in suspects:
        assert view.ending
        was_unwinding = view.ending.raised is not None and not view.ending.raised.uncaught
        if onset(view) <= cleanup_from or was_unwinding or view.ending.oom_killed:
            asked = exit_status.stop_signal(view.ending)
            if asked is None:
                failed.append(view)
            elif asked != signal.SIGINT and (victims or was_outlived(view, by_node[view.node])):
                stopped.append(view)
    candidates = sorted(failed or stopped, key=onset)
    if not candidates:
        return []
    lead = candidates[0]
    assert lead.ending
    return [
        view
        for view in candidates
        if view.ending
        and exit_status.explain(view.ending) == exit_status.explain(lead.ending)
        and onset(view) - onset(lead) <= (tuning.SAME_BUG_SECONDS if failed else 0.0)
    ]


def _ended_after_early_exit(job: JobState, ended: list[RankView], victims: list[RankView]) -> bool:
    """Return whether the `ended` ranks were only cleaned up, after another rank had left early.

    A quick launcher ends the last ranks as soon as the first victim goes. They are not why the victims failed.
    """
    errors_from = min(map(onset, victims), default=float("inf"))
    if not all(view.ending and exit_status.stop_signal(view.ending) and onset(view) > errors_from for view in ended):
        return False
    return bool(_early_exits(job, WaitGraph(positions_at_crash(job, None)), [*victims, *ended]))


def _early_exits(job: JobState, graph: WaitGraph, others: list[RankView]) -> list[int]:
    """Return the ranks, apart from `others`, that have left or exited cleanly although peers wait for them."""
    excluded = set(others)
    return [
        rank
        for rank in graph.missed_by
        if (view := job.ranks.get(rank))
        and view not in excluded
        and (
            has_left(view, [c.operation for c in graph.missed_by[rank]])
            or (view.ending and exit_status.is_clean(view.ending))
        )
    ]


def _crash(job: JobState, culprits: list[RankView], victims: list[RankView], thresholds: Thresholds) -> Finding:
    """Return the finding about ranks that failed first. It is a hang if their peers went on waiting."""
    diagnoses = [diagnose_ending(view) for view in culprits]
    lead, ranks = diagnoses[0], [view.rank for view in culprits]
    assert lead.view.ending
    others = [job.ranks[rank] for rank in sorted(job.ranks.keys() - ranks)]
    rescue = checkpoints.rescue_seconds(job)
    held = {view.rank: seconds for view in others if (seconds := _held_seconds(view, lead.view, thresholds, rescue))}
    waiting = [rank for rank in held if not job.ranks[rank].ending]
    who = format.ranks(ranks) if lead.view.is_numbered else "a process"
    headline = f"{who} {lead.phrase}"
    if len(ranks) > 1:
        headline = headline.replace(" was ", " were ", 1).replace(" its ", " their ")
    evidence = [line for diagnosis in diagnoses[:3] for line in diagnosis.evidence]
    if victims:
        evidence.append(_describe_victims(victims))
    if held:
        evidence.append(format.sentence(f"{format.ranks(held)} went on waiting for it"))
    failed = f"a job of {format.count(job.world_size, 'rank')} failed after step {lead.view.report.activity.step}"
    had_finished = bool(job.origin and job.origin.had_finished)
    if not job.has_processes:  # no step is known, and there is nothing left to restart
        failed, waiting = "its training had finished" if had_finished else "the job failed", []
    if job.has_durations:
        evidence.append(f"The job had run for {format.duration(lead.view.report.age - lead.view.ending.age)}.")
    is_all = len(ranks) == job.world_size > 1 and lead.cause == "process_died"
    is_unexplained = lead.view.ending.signal is None and lead.view.ending.exit_code is None and not (victims or held)
    is_harmless = had_finished or (is_all and is_unexplained and job.has_processes)
    lasted = max(
        held.values(), default=max((view.gone_at or view.seen_at) for view in job.ranks.values()) - onset(lead.view)
    )
    return Finding(
        kind="hang" if held else "crash",
        cause=lead.cause,
        owner=lead.owner,
        severity="page" if held else "info" if is_harmless else "ticket",
        action="restart" if waiting else "none",
        headline=headline + (f" at {lead.location}" if lead.location else ""),
        impact=f"{format.count(len(held), 'rank')} waiting for {format.duration(lasted)}" if held else failed,
        lasted_seconds=max(lasted, 0.0) if held or job.has_durations else 0.0,
        culprits=[] if is_all else [d.view.culprit(d.location) for d in sorted(diagnoses, key=lambda d: d.view.rank)],
        evidence=evidence,
        next_steps=advice.next_steps(lead.cause, lead.view if held else None, lead.location, lead.advice),
        while_ending=True,
    )


def _held_seconds(view: RankView, culprit: RankView, thresholds: Thresholds, rescue_seconds: float) -> float:
    """Return how long `view` went on waiting after the culprit's end, or 0 if that is too short for a hang.

    With gloo the peers fail at once. With NCCL they wait until a launcher or a timeout ends them. A rescue delays
    both, so its time does not count.
    """
    frontier = view.frontier
    if frontier.failed:
        until = view.seen_at - frontier.failed_age
        since = until - frontier.failed.age
    elif frontier.wait:
        until, since = view.ended_at or view.seen_at, view.seen_at - frontier.wait.age
    else:
        return 0.0
    assert culprit.ending
    deadline = onset(culprit) + tuning.TEARDOWN_MULTIPLE * thresholds.stuck_seconds
    if culprit.gone_at is not None:
        was_lingering = culprit.ending.signal is not None and culprit.gone_at > deadline
        deadline = deadline if was_lingering else culprit.gone_at + thresholds.stuck_seconds
    is_held = until - rescue_seconds >= max(deadline, since + thresholds.stuck_seconds)
    return until - max(since, onset(culprit)) if is_held else 0.0


def _failed_waiting(job: JobState, victims: list[RankView], first: float, thresholds: Thresholds) -> Finding:
    """Return the finding when only victims have failed. The wait-for graph shows whom they were waiting for."""
    graph = WaitGraph(positions_at_crash(job, None))
    left_early = _early_exits(job, graph, victims)
    if not left_early:
        graph = WaitGraph(without_stale(job, positions_at_crash(job, first), first, thresholds.silent_seconds))
    detector = HangDetector(job, graph, thresholds, timed_out=True)
    finding = detector.absent_ranks(left_early) if left_early else detector.detect()
    if finding and (finding.culprits or finding.lasted_seconds >= thresholds.stuck_seconds):
        return replace(finding, evidence=[*finding.evidence, _describe_victims(victims)])
    raised = next((view.ending.raised for view in victims if view.ending and view.ending.raised), None)
    suspects = "any rank that is listed under Unseen" if job.has_processes else "the logs of the other ranks"
    return Finding(
        kind="crash",
        cause="unknown",
        owner="unknown",
        severity="ticket",
        headline="ranks lost contact with each other, and no first cause was seen",
        impact=f"a job of {format.count(job.world_size, 'rank')} failed" if job.has_processes else "the job failed",
        lasted_seconds=0.0,
        evidence=[
            _describe_victims(victims),
            *([f"One of them reported: {exit_status.quote(raised)}"] if raised else []),
        ],
        next_steps=[f"Check the network between the job's nodes, and {suspects}."],
        while_ending=True,
    )


def _ended_at_start(job: JobState, thresholds: Thresholds) -> Finding | None:
    """Return a crash if ranks never started, and the launcher ended those that waited at the rendezvous."""
    missing = sorted(set(range(job.world_size)) - job.ranks.keys())
    views = job.ranks.values()
    if not missing or not all(view.ending and exit_status.stop_signal(view.ending) == signal.SIGTERM for view in views):
        return None
    finding = HangDetector(job, WaitGraph(positions_at_crash(job, None)), thresholds, timed_out=True).detect()
    if finding is None or finding.cause != "never_started":
        return None
    return replace(
        finding,
        kind="crash",
        severity="ticket",
        headline=f"{format.ranks(missing)} never started",
        impact="the other ranks were ended while they waited",
        culprits=[Culprit(rank=rank) for rank in missing],
    )


def _describe_victims(victims: list[RankView]) -> str:
    ranks = [view.rank for view in victims if view.is_numbered]
    return format.sentence(
        f"the errors {f'of {format.ranks(ranks)}' if ranks else 'in the log'} come from waiting for a peer"
    )

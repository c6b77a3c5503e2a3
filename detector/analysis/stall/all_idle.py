"""Detects a hang in which all ranks are idle outside collectives, so that nobody waits for anybody."""

from collections import Counter

from stallwatch.config.thresholds import Thresholds
from stallwatch.ring import Lane
from stallwatch.text import format

from ...state.job import JobState
from ...state.rank_view import RankView
from .. import advice
from ..finding import Finding
from .frozen_gpu import frozen_gpus
from .hang_findings import RANKS_ALIKE
from .rank_diagnosis import State, diagnose, is_gpu_position_stale


def find_all_idle(job: JobState, views: list[RankView], thresholds: Thresholds) -> Finding | None:
    """Return a hang if all of `views`, the ranks that are seen, have been idle for too long."""
    if not views or any(view.ending or _has_finished(view) for view in views):
        return None
    if all(view.activity.stopped_seconds is not None for view in views):
        return None  # suspended, by a scheduler or Ctrl-Z
    idle = min(min(view.activity.idle_seconds, view.seen_at - job.resumed_at) for view in views)
    usual = thresholds.gap_multiple * job.normal_gap()
    if idle < max(thresholds.stall_seconds, usual):
        return None
    frozen = frozen_gpus(views)
    diagnoses = [diagnose(view, [], idle, thresholds, view.rank in frozen) for view in views]
    stuck = [diagnosis for diagnosis in diagnoses if diagnosis.state == State.STUCK]
    working = [diagnosis for diagnosis in diagnoses if diagnosis.state <= State.WORKING]
    quiet = min(view.activity.quiet_seconds for view in views)
    is_excused = any(diagnosis.state == State.DECLARED for diagnosis in working) or quiet < thresholds.working_seconds
    if working and is_excused and not stuck:
        return None  # with no operation pending there is no timeout to warn of
    common = Counter((diagnosis.cause, diagnosis.location) for diagnosis in stuck or diagnoses).most_common(1)[0][0]
    lead = next(diagnosis for diagnosis in stuck or diagnoses if (diagnosis.cause, diagnosis.location) == common)
    survived = thresholds.gap_multiple * job.survived_pauses.get(lead.location, 0.0)
    if not stuck and idle < survived:
        return None
    sees_all = len(views) == job.world_size
    pages = bool(stuck) or (sees_all and min(quiet, idle) >= max(thresholds.quiet_seconds, usual))
    blamed = stuck or (diagnoses if job.world_size == 1 else [])
    subject = f"rank {lead.view.rank}" if blamed else "every rank" if sees_all else "every monitored rank"
    is_shared = bool(blamed) or all(diagnosis.cause == lead.cause for diagnosis in diagnoses)
    phrase = lead.phrase if is_shared else "has stalled"
    restarts = pages and lead.state >= State.QUIET
    is_unseen = not blamed and all(map(is_gpu_position_stale, views))
    headline = f"{subject} {phrase}" + (f" at {lead.location}" if lead.location and is_shared else "")
    waits = "It is unknown which ranks wait in a collective" if is_unseen else "No rank waits in a collective"
    return Finding(
        kind="hang",
        cause=lead.cause if is_shared else "unknown",
        owner=lead.owner if is_shared else "unknown",
        severity="page" if pages else "info",
        action="restart" if restarts else "none",
        headline=RANKS_ALIKE if is_unseen else headline,
        impact=f"no progress for {format.duration(idle)}",
        lasted_seconds=idle,
        culprits=[diagnosis.view.culprit(diagnosis.location) for diagnosis in blamed],
        evidence=[f"{waits}, and none makes progress.", *lead.evidence],
        next_steps=advice.next_steps(lead.cause, lead.view, lead.location),
    )


def _has_finished(view: RankView) -> bool:
    """Return whether the rank's last operation destroyed a process group, as at the end of training."""
    last = min(view.frontier.recent, key=lambda op: op.age, default=None)
    return last is not None and last.lane == Lane.DESTROY and last.state == "finished"

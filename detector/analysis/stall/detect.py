"""Detects whether a job has stalled, which means that it hangs or has crashed."""

from dataclasses import replace

from stallwatch.config.thresholds import Thresholds
from stallwatch.protocol.replies import StackRequest

from ... import tuning
from ...state.job import JobState
from ...state.rank_view import RankView
from ..checkpoints import was_told_to_end
from ..finding import Finding
from . import crash
from .all_idle import find_all_idle
from .hang import HangDetector
from .positions import live_positions, positions_at_crash
from .wait_graph import WaitGraph

_STACKS_REFRESH_SECONDS = 5.0
_MAX_STACK_REQUESTS = 16


def find_stall(job: JobState, now: float, thresholds: Thresholds) -> Finding | None:
    """Return the job's hang or crash as its ranks show it, without regard to devices."""
    if dead := crash.abnormal_endings(job):
        if is_settling(job, now, thresholds):
            return None
        if finding := crash.find_crash(job, dead, thresholds):
            return finding
    if job.is_final:
        return _find_final_hang(job, thresholds)
    if job.is_closed or is_cancelled(job):
        return None
    if job.longest_idle() < least_pause(job):
        return None
    views = _seen(job, now, thresholds)
    if all(view.activity.idle_seconds < tuning.MIN_WAIT_SECONDS for view in views):
        return None
    graph = WaitGraph(live_positions(job, views))
    finding = (
        HangDetector(job, graph, thresholds).detect() if graph.collectives else find_all_idle(job, views, thresholds)
    )
    # Signal handlers can make a second hang of their own: Lightning's issues a collective.
    return finding and replace(finding, while_ending=any(view.fixed.asked_to_stop for view in views))


def least_pause(job: JobState) -> float:
    """Return how long some rank of a live job must have paused before anybody's wait is looked at."""
    is_huge = job.world_size > tuning.MAX_RANKS_WITH_SHORT_WAITS
    return tuning.HUGE_JOB_WAIT_SECONDS if is_huge else tuning.MIN_WAIT_SECONDS


def _find_final_hang(job: JobState, thresholds: Thresholds) -> Finding | None:
    """Return the hang that a job's only state shows. No later tick will come, so no limit is waited for."""
    finding = HangDetector(job, WaitGraph(positions_at_crash(job, None)), thresholds, timed_out=True).detect()
    return replace(finding, severity="ticket") if finding and job.origin and job.origin.may_be_moving else finding


def is_settling(job: JobState, now: float, thresholds: Thresholds) -> bool:
    """Return whether other nodes may not have reported their failures: the first is recent, or there was an outage."""
    onsets = [crash.onset(view) for view in crash.abnormal_endings(job)]
    if not onsets or job.is_closed:
        return False
    return job.awaits_late_endings or now - min(onsets) < thresholds.settle_seconds


def is_cancelled(job: JobState) -> bool:
    return any(view.ending and view.ending.cancelled for view in job.ended_views()) or was_told_to_end(job)


def stacks_wanted(job: JobState, now: float, thresholds: Thresholds, finding: Finding | None) -> list[StackRequest]:
    """Return requests for the stacks of likely culprits.

    They are asked for ahead of a verdict, so that its first notification already has the line of code.
    """
    if finding is None and job.longest_idle() < least_pause(job) - tuning.MIN_WAIT_SECONDS / 2:
        return []
    views = [view for view in _seen(job, now, thresholds) if not view.ending]
    waits = [view.state.frontier.wait for view in views]
    is_awaited = any(
        wait and view.activity.idle_seconds >= tuning.MIN_WAIT_SECONDS / 2
        for view, wait in zip(views, waits, strict=True)
    )
    blamed = finding.ranks if finding else frozenset()
    paged = blamed if finding and finding.action != "none" else frozenset()
    requests = []
    for view, wait in zip(views, waits, strict=True):
        activity = view.activity
        is_outside = wait is None and activity.idle_seconds >= thresholds.stall_seconds / 2
        is_unresponsive = is_awaited and (
            activity.stopped_seconds is not None or activity.pulse_age >= tuning.MIN_WAIT_SECONDS
        )
        is_wanted = is_unresponsive or view.rank in blamed or (is_outside and (is_awaited or finding is not None))
        if is_wanted and (not view.stacks or now - view.stacks_at >= _STACKS_REFRESH_SECONDS):
            requests.append(StackRequest(view.ring, may_signal=view.rank in paged))
    if finding:  # one rank for each call that ranks wait in, for the explorer
        waiting = ((wait.operations[0], view) for view, wait in zip(views[::-1], waits[::-1], strict=True) if wait)
        examples = {
            (operation.name, operation.location): view for operation, view in waiting if view.rank not in blamed
        }
        asked = {request.ring for request in requests}
        unasked = (view for view in examples.values() if not view.stacks and view.ring not in asked)
        requests += [StackRequest(view.ring) for view in unasked]
    return requests[:_MAX_STACK_REQUESTS]


def _seen(job: JobState, now: float, thresholds: Thresholds) -> list[RankView]:
    unseen = job.unseen_ranks(now, thresholds.silent_seconds)
    return [view for rank, view in job.ranks.items() if rank not in unseen] if unseen else list(job.ranks.values())

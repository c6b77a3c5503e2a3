"""Tells a rank that was killed on its own from ranks that a launcher ended after another had failed.

Both end by the same signals. The order of the failures tells them apart, unless the first may not have been reported.
"""

import signal
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from stallwatch.text import format

from ...state.job import JobState
from ...state.rank_view import RankView
from ..finding import Finding
from . import exit_status


def group_by_node(views: Iterable[RankView]) -> dict[str, list[RankView]]:
    by_node: defaultdict[str, list[RankView]] = defaultdict(list)
    for view in views:
        by_node[view.node].append(view)
    return by_node


def was_outlived(view: RankView, others: list[RankView]) -> bool:
    """Return whether one of the `others` on its node went on working after this one had gone.

    Then the job was not cancelled, because that signals all of a node's ranks before the first has gone.
    """
    return view.gone_at is not None and any(_worked_until(other) > view.gone_at for other in others)


def without_doubtful_culprits(finding: Finding, job: JobState, first: list[RankView]) -> Finding:
    """Return the crash of the `first` ranks without culprits, if it may have begun on a rank that has not reported."""
    were_signalled = all(_was_killed(view) or _was_asked_to_stop(view) for view in first)
    if finding.kind != "crash" or not job.has_processes or not were_signalled:
        return finding
    ended_at = min(view.ended_at or view.seen_at for view in first)
    stale = [view for view in job.ranks.values() if not view.ending and view.seen_at < ended_at]
    unheard = job.missing_ranks().union(view.rank for view in stale)
    if not unheard or _is_any_singled_out(job, first):
        return finding
    nodes = sorted({view.node for view in stale})
    return replace(
        finding,
        cause="unknown",
        owner="unknown",
        headline="ranks were killed, perhaps after one that is not monitored had failed",
        culprits=[],
        evidence=[
            f"There is no report of {format.ranks(unheard)} from that time. "
            "A launcher kills the other ranks when one fails, so the killed ones are not blamed.",
            *finding.evidence,
        ],
        next_steps=[f"Read the logs of {format.ranks_on(unheard, nodes)}, and the scheduler's record of the job."],
    )


def _was_killed(view: RankView) -> bool:
    """Return whether SIGKILL, or something unknown, ended a rank that shows no failure of its own."""
    ending = view.ending
    if ending is None or ending.raised or ending.oom_killed:
        return False
    return ending.signal in (None, signal.SIGKILL) and ending.exit_code in (None, 128 + signal.SIGKILL)


def _was_asked_to_stop(view: RankView) -> bool:
    return view.ending is not None and exit_status.stop_signal(view.ending) is not None


def _is_any_singled_out(job: JobState, first: list[RankView]) -> bool:
    """Return whether one of these ranks was ended while others were left alone. A launcher ends all at once."""
    by_node = group_by_node(job.ranks.values())
    not_killed = (view for view in job.ranks.values() if not _was_killed(view))
    not_killed_until = max(map(_alive_until, not_killed), default=float("-inf"))

    def is_singled_out(view: RankView) -> bool:
        neighbours = by_node[view.node]
        if _was_killed(view):
            return was_outlived(view, neighbours) or _alive_until(view) < not_killed_until
        # Each node's torchrun sends SIGTERM by itself, once one of its own ranks has gone.
        is_first_to_go = all(other.gone_at is None or other.gone_at >= _alive_until(view) for other in neighbours)
        return is_first_to_go and was_outlived(view, neighbours)

    return any(map(is_singled_out, first))


def _worked_until(view: RankView) -> float:
    activity = view.report.activity
    return min(_alive_until(view), view.seen_at - min(activity.idle_seconds, activity.pulse_age))


def _alive_until(view: RankView) -> float:
    return view.seen_at if view.gone_at is None else view.gone_at

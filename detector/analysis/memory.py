"""Detects ranks whose memory climbs steadily toward its limit."""

from collections import defaultdict
from typing import NamedTuple

from stallwatch.config.thresholds import Thresholds
from stallwatch.protocol.progress import MemoryGrowth
from stallwatch.text import format

from .. import tuning
from ..state.job import JobState
from ..state.rank_view import RankView
from .finding import Finding

_ADVICE = {
    "gpu": "Look for tensors that are kept from step to step, such as a loss that is summed without .item().",
    "host": "Look for lists, caches or logs that grow with each step, in the script and in the dataset.",
}


class _Climb(NamedTuple):
    """The ranks that use up one limit."""

    seconds_left: float
    ranks: list[tuple[RankView, MemoryGrowth]]  # the fastest first


def is_near(seconds_left: float, lasted_seconds: float, thresholds: Thresholds) -> bool:
    """Return whether a limit is near enough for a ticket, after growth that has lasted this long.

    A cache that fills looks like a leak until it is full. So the growth must have taken a good share of what was free,
    or a smaller share if there is little time left to wait and see.
    """
    is_urgent = seconds_left <= min(tuning.URGENT_MEMORY_SECONDS, tuning.URGENT_MEMORY_MULTIPLE * lasted_seconds)
    return is_urgent or seconds_left <= thresholds.memory_horizon_multiple * lasted_seconds


def find_memory_growth(job: JobState, thresholds: Thresholds, is_known: bool) -> Finding | None:
    """Return a ticket if a limit is near. Once it `is_known`, the ticket stays for as long as the memory grows."""
    sharing: defaultdict[object, list[tuple[RankView, MemoryGrowth]]] = defaultdict(list)
    for view in job.unsteady_views():
        for growth in view.state.memory_growth:
            seat = view.identity.seat
            sharing[view.rank if growth.where == "gpu" else (view.node, seat and seat.host)].append((view, growth))
    climbs = []
    for ranks in sharing.values():
        ranks.sort(key=lambda item: -item[1].bytes_per_second)
        seconds = min(growth.free_bytes for _, growth in ranks) / sum(growth.bytes_per_second for _, growth in ranks)
        if is_known or is_near(seconds, ranks[0][1].seconds, thresholds):
            climbs.append(_Climb(seconds, ranks))
    if not climbs:
        return None
    first = min(climbs, key=lambda climb: climb.seconds_left)
    view, growth = first.ranks[0]
    blamed = {
        other.rank: other
        for climb in climbs
        for other, own in climb.ranks
        if own.where == growth.where and own.bytes_per_second >= growth.bytes_per_second / tuning.CLEAR_MULTIPLE
    }
    left, where = format.duration(first.seconds_left), "GPU" if growth.where == "gpu" else "host"
    others = f", which {format.count(len(first.ranks), 'growing rank')} share" if len(first.ranks) > 1 else ""
    return Finding(
        kind="misconfiguration",
        cause="memory_growth",
        owner="job",
        severity="ticket",
        headline=f"the {where} memory of {format.ranks(blamed)} keeps growing",
        impact=f"it runs out in about {left}",
        lasted_seconds=growth.seconds,
        culprits=[blamed[rank].culprit(None) for rank in sorted(blamed)[: tuning.MAX_MEMORY_CULPRITS]],
        evidence=[
            f"Rank {view.rank} uses {format.size(growth.used_bytes)}, and {format.size(60 * growth.bytes_per_second)} "
            f"more each minute, steadily for at least {format.duration(growth.seconds)}.",
            f"Below its limit, {format.size(growth.free_bytes)} is left{others}.",
        ],
        next_steps=[f"Make sure that the job saves a checkpoint within {left}.", _ADVICE[growth.where]],
        lost_share=0.0,
    )

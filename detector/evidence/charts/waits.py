"""Draws the wait-for graph in a few boxes. Ranks in the same call, and equally far from the culprit, share a box."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from stallwatch.protocol.charts import RankGroup, RankRole, WaitChart
from stallwatch.text import format

from ...analysis.slow.cusum import row_medians
from ...analysis.stall.wait_graph import WaitGraph
from ...state.job import JobState
from .positions import position_of

_NAMED_CULPRITS = 4
_DEPTH = 2
_BOXES_AT_A_DEPTH = 3
_LATEST_STEPS = 15

_Box = tuple[int, RankRole, str, int | None]
"""Distance from the culprit, role, position, and the rank if it has a box to itself."""


def draw_waits(job: JobState, graph: WaitGraph, culprits: list[int]) -> WaitChart | None:
    """Return the chart of who waits for whom in a stalled job, or None if nobody waits."""
    if not graph.collectives:
        return None
    roots = culprits or graph.culprits()
    depths, is_culprit = _depths(graph, roots), set(culprits).__contains__
    members: defaultdict[_Box, list[int]] = defaultdict(list)
    for rank in range(job.world_size):
        role: RankRole = "culprit" if is_culprit(rank) else "waiting" if rank in graph.collectives_of else "other"
        role = "unseen" if rank not in graph.positions and role != "culprit" else role
        alone = rank if role == "culprit" and len(culprits) <= _NAMED_CULPRITS else None
        members[min(depths.get(rank, _DEPTH + 1), _DEPTH + 1), role, position_of(graph, rank), alone].append(rank)
    boxes = _fewer(members)
    place = {rank: index for index, ranks in enumerate(boxes.values()) for rank in ranks}
    edges, blamed = set(), {place[rank] for rank in culprits}
    for collective in graph.collectives:
        # In a mismatch everyone has arrived, and those who are right wait on those who are wrong.
        awaited = collective.absent or [rank for rank in collective.waiters if is_culprit(rank)]
        sources, targets = ({place[rank] for rank in ranks if rank in place} for ranks in (collective.waiters, awaited))
        edges |= {(a, b) for a in sources for b in targets if a != b or (collective.absent and a in blamed)}
    ordered = list(boxes)
    # Nearly everyone waits on nearly everyone further in. Only the shortest ways to the culprit are drawn.
    direct = [
        (a, b)
        for a, b in edges
        if ordered[a][0] - ordered[b][0] == 1 or ordered[a][0] == ordered[b][0] in (0, _DEPTH + 1)
    ]
    return WaitChart(
        [RankGroup(format.ranks(ranks), len(ranks), box[2], box[1]) for box, ranks in boxes.items()], sorted(direct)
    )


def _depths(graph: WaitGraph, roots: Iterable[int]) -> dict[int, int]:
    """Return, by rank, how many waits lie between it and the nearest of `roots`."""
    depths = dict.fromkeys(roots, 0)
    queue, done = list(depths), set()
    for rank in queue:
        joined = [
            collective
            for collective in graph.collectives_of.get(rank, ())
            if not collective.absent and not depths[rank]
        ]
        for collective in (*graph.missed_by.get(rank, ()), *joined):
            if id(collective) not in done:
                done.add(id(collective))
                reached = [waiter for waiter in collective.waiters if waiter not in depths]
                depths |= dict.fromkeys(reached, min(depths[rank] + 1, _DEPTH + 1))
                queue += reached
    return depths


def _fewer(members: dict[_Box, list[int]]) -> dict[_Box, list[int]]:
    """Return the boxes with the smaller ones of each distance and role merged into one."""
    boxes: defaultdict[_Box, list[int]] = defaultdict(list)
    drawn: defaultdict[tuple[int, RankRole], int] = defaultdict(int)
    for box, ranks in sorted(members.items(), key=lambda item: (item[0][0], -len(item[1]))):
        depth, role, _, alone = box
        drawn[depth, role] += 1
        is_kept = alone is not None or drawn[depth, role] <= _BOXES_AT_A_DEPTH
        boxes[box if is_kept else (depth, role, "in other places", None)] += ranks
    return boxes


def draw_slow_waits(job: JobState, culprits: list[int]) -> WaitChart | None:
    """Return the chart of who waits for a straggler: those that are blocked for longer than it in each step."""
    recent = job.history.recent()
    if not (culprits and recent):
        return None
    steps = recent.select(slice(-3 * _LATEST_STEPS, None)).complete().select(slice(-_LATEST_STEPS, None))
    own, blocked = np.full((2, job.world_size), np.nan)
    own[steps.ranks], blocked[steps.ranks] = row_medians(steps.own.T), row_medians(steps["blocked"].T)
    waiters = np.setdiff1d(np.flatnonzero(blocked > blocked[culprits].max()), culprits).tolist()
    if not waiters:
        return None

    def rank_group(ranks: list[int], role: RankRole) -> RankGroup:
        compute, wait = (format.duration(float(np.median(times[ranks]))) for times in (own, blocked))
        return RankGroup(
            format.ranks(ranks), len(ranks), f"{compute} of compute and {wait} of waiting in each step", role
        )

    return WaitChart([rank_group(culprits, "culprit"), rank_group(waiters, "waiting")], [(1, 0)])

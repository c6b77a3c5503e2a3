"""Merges the parts of summaries into the registry."""

from collections import defaultdict
from itertools import compress

import numpy as np

from .attempt import Attempt
from .exporters import ExporterState
from .rank_view import RankView
from .registry import JobRegistry
from .sharing import shared_devices
from .summary import JobPart, NodeBrief


def merge(registry: JobRegistry, part: JobPart, now: float) -> list[str]:
    """Take in a part, and return the exporters whose batches are needed whole, since it builds on one not known."""
    unknown: list[str] = []
    members: list[RankView | None] = []
    taken: defaultdict[Attempt, list[tuple[NodeBrief, int]]] = defaultdict(list)  # each with its first member
    for brief in part.nodes:
        state, own = registry.exporters.get(brief.exporter), None
        if state is None or state.whole_number != brief.based_on or state.life != brief.life:
            unknown.append(brief.exporter)
        elif brief.number > state.number:  # else it was sent again
            attempt, views = state.packed or state.pack()
            if views and (attempt is None or len(views) != brief.ranks):
                unknown.append(brief.exporter)
            else:
                _take_node(registry, state, brief, now)
                if attempt:  # else the node is idle, or its job has been retired or refused
                    taken[attempt].append((brief, len(members)))
                    own = views
        members += own or [None] * brief.ranks
    for attempt, briefs in taken.items():
        _take_ranks(attempt, part, members if len(taken) == 1 else _only_of(briefs, members), now)
        for brief, _ in briefs:
            for rank, network in brief.networks.items():
                attempt.job.ranks[rank].network = network
            for rank, fingerprints in brief.fingerprints.items():
                attempt.job.add_fingerprints(attempt.job.ranks[rank], fingerprints)
    return unknown


def _only_of(briefs: list[tuple[NodeBrief, int]], members: list[RankView | None]) -> list[RankView | None]:
    """Return the members with None in place of those of other nodes."""
    own: list[RankView | None] = [None] * len(members)
    for brief, first in briefs:
        own[first : first + brief.ranks] = members[first : first + brief.ranks]
    return own


def _take_node(registry: JobRegistry, state: ExporterState, brief: NodeBrief, now: float) -> None:
    state.number, state.reported_at = brief.number, now
    if brief.devices is None:
        registry.hardware.hear_from(brief.exporter, now - brief.delay)
    else:
        registry.hardware.update(
            brief.exporter, brief.life, state.node, shared_devices(brief.devices), now - brief.delay
        )


def _take_ranks(attempt: Attempt, part: JobPart, views: list[RankView | None], now: float) -> None:
    """Take in the reports and steps of the members that have a view."""
    is_whole = all(views)
    for alike in part.alike:
        own, times, reached = (
            list(map(views.__getitem__, alike.members)),
            [now - delay for delay in alike.delays],
            alike.reached,
        )
        if not is_whole:
            times, reached = list(compress(times, own)), list(compress(reached, own))
        if present := list(filter(None, own)):
            attempt.job.update_alike(alike.report, present, times, reached)
    if part.steps:
        ranks = np.array([view.rank if view else -1 for view in views])
        for columns in part.steps:
            attempt.job.history.add_columns(columns, ranks, now - min(brief.delay for brief in part.nodes))

"""Merges the parts of summaries into the registry."""

import numpy as np
from msgspec.structs import replace

from .rank_view import RankView
from .registry import Attempt, ExporterState, JobRegistry
from .summary import JobPart, NodeBrief


def merge(registry: JobRegistry, part: JobPart, now: float) -> list[str]:
    """Take in a part, and return the exporters whose batches are needed whole, since it builds on one not known."""
    unknown: list[str] = []
    members: list[tuple[Attempt, RankView] | None] = []
    taken: list[tuple[NodeBrief, Attempt]] = []
    for brief in part.nodes:
        state, ranks = registry.exporters.get(brief.exporter), []
        if state is None or (state.life, state.whole_number) != (brief.life, brief.based_on):
            unknown.append(brief.exporter)
        elif brief.number > state.number:  # else it was sent again
            ranks = _in_order(state)
            if ranks and (len(ranks) != brief.ranks or len({attempt for attempt, _ in ranks}) > 1):
                unknown.append(brief.exporter)
                ranks = []
            else:  # without `ranks`, the node is idle, or its job has been retired or refused
                _take_node(registry, state, brief, now)
                taken += [(brief, ranks[0][0])] if ranks else []
        members += ranks or [None] * brief.ranks
    for attempt in dict.fromkeys(attempt for _, attempt in taken):
        _take_ranks(attempt, part, [item[1] if item and item[0] is attempt else None for item in members], now)
    for brief, attempt in taken:
        for rank, network in brief.networks.items():
            view = attempt.job.ranks[rank]
            view.fixed = replace(view.fixed, network=network)
        for rank, fingerprints in brief.fingerprints.items():
            attempt.job.add_fingerprints(attempt.job.ranks[rank], fingerprints)
    return unknown


def _in_order(state: ExporterState) -> list[tuple[Attempt, RankView]]:
    """Return the exporter's ranks in the order of a summary's members."""
    if state.number == state.whole_number:
        state.loose, state.steady = sorted(state.ranks(), key=lambda pair: pair[1].rank), []
    return state.loose


def _take_node(registry: JobRegistry, state: ExporterState, brief: NodeBrief, now: float) -> None:
    state.number, state.reported_at = brief.number, now
    if brief.devices is None:
        registry.hardware.hear_from(brief.exporter, now - brief.delay)
    else:
        registry.hardware.update(brief.exporter, brief.life, state.node, brief.devices, now - brief.delay)


def _take_ranks(attempt: Attempt, part: JobPart, views: list[RankView | None], now: float) -> None:
    """Take in the reports and steps of the members that have a view."""
    for alike in part.alike:
        given = zip(alike.members, alike.delays, alike.reached, strict=True)
        if own := [(view, now - delay, reached) for member, delay, reached in given if (view := views[member])]:
            attempt.job.update_alike(alike.report, *zip(*own, strict=True))
    if part.steps:
        ranks = np.array([view.rank if view else -1 for view in views])
        for columns in part.steps:
            attempt.job.history.add_columns(columns, ranks, now - min(brief.delay for brief in part.nodes))

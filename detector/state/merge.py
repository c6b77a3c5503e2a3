"""Merges the parts of summaries into the registry."""

from collections import defaultdict

import numpy as np

from .alike_reports import AlikeReports
from .attempt import Attempt
from .exporters import ExporterState, PackedRanks
from .registry import JobRegistry
from .sharing import shared_devices
from .summary import JobPart, NodeBrief


def merge(registry: JobRegistry, part: JobPart, now: float) -> list[str]:
    """Take in a part, and return the exporters whose batches are needed whole, since it builds on one not known."""
    unknown: list[str] = []
    taken: defaultdict[Attempt, dict[int, PackedRanks]] = defaultdict(dict)  # by the node's place in the part
    for place, brief in enumerate(part.nodes):
        state = registry.exporters.get(brief.exporter)
        if state is None or state.whole_number != brief.based_on or state.life != brief.life:
            unknown.append(brief.exporter)
        elif brief.number > state.number:  # else it was sent again
            packed = state.packed or state.pack()
            if packed.size and (packed.attempt is None or packed.size != brief.ranks):
                unknown.append(brief.exporter)
            else:
                _take_node(registry, state, brief, now)
                if packed.attempt:  # else the node is idle, or its job has been retired or refused
                    taken[packed.attempt][place] = packed
    for attempt, nodes in taken.items():
        _take_ranks(attempt, part, nodes, now)
        for brief in map(part.nodes.__getitem__, nodes):
            for rank, network in brief.networks.items():
                attempt.job.ranks[rank].network = network
            for rank, fingerprints in brief.fingerprints.items():
                attempt.job.add_fingerprints(attempt.job.ranks[rank], fingerprints)
    return unknown


def _take_node(registry: JobRegistry, state: ExporterState, brief: NodeBrief, now: float) -> None:
    state.number = brief.number
    registry.exporters.hear_from(brief.exporter, state, now)
    if brief.devices is None:
        registry.hardware.hear_from(brief.exporter, now - brief.delay)
    else:
        registry.hardware.update(
            brief.exporter, brief.life, state.node, shared_devices(brief.devices), now - brief.delay
        )


def _take_ranks(attempt: Attempt, part: JobPart, nodes: dict[int, PackedRanks], now: float) -> None:
    """Take in the reports and steps of some of the part's nodes. Members of the others get the rank -1."""
    is_taken = np.repeat([place in nodes for place in range(len(part.nodes))], [brief.ranks for brief in part.nodes])
    ranks = np.full(len(is_taken), -1)
    ranks[is_taken] = np.frombuffer(b"".join(node.ranks for node in nodes.values()), np.int64)
    for alike in part.alike:
        own = ranks[np.frombuffer(alike.members, "<i8")]
        if len(places := np.flatnonzero(own >= 0)):
            attempt.job.update_alike(alike.report, AlikeReports.of(alike, now), own[places], places)
    for columns in part.steps:
        attempt.job.history.add_columns(columns, ranks, now - min(brief.delay for brief in part.nodes))

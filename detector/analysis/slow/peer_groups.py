"""Infers which ranks do the same work. Only those are compared with each other."""

import weakref
from collections import defaultdict
from itertools import chain

import numpy as np

from stallwatch.ring import IN_GRAPH, Lane

from ... import tuning
from ...state.history import StepHistory
from ...state.job import JobState, PeersRecord
from ...state.step_window import Matrix
from ...state.transfers import Integers
from .cusum import row_medians

_RANKS_PER_STEP_KEPT = 256  # a job's groups are reused for one more step for each so many of its ranks
_RANKS_THAT_JOIN_SLOWLY = 16384  # the groups of more take seconds to infer, so not at each node that joins
_STEPS_WHILE_JOINING = 16


class PeerGroups:
    """A job's ranks, grouped by their usual calls, pipeline stage and GPU model.

    `members` lists the groups, `of` gives a rank's group, and `stages` its pipeline stage if it has one. `replaying`
    are the ranks that have collectives inside a CUDA graph.
    """

    def __init__(self, job: JobState) -> None:
        self.record = known = job.restored_peers or _inferred_peers(job)
        self.members, self.replaying = known.members, known.replaying
        groups = zip(known.members, known.stages, strict=True)
        self.stages = {rank: stage for group, stage in groups if stage is not None for rank in group}
        self.of = {rank: group for group in self.members for rank in group}
        self.numbers = np.full(job.world_size, -1)
        """By rank, the place of its group in `members`, or -1."""
        for number, group in enumerate(self.members):
            self.numbers[group] = number
        sampled = (_sample(group, job) for group in self.members if job.world_size > tuning.MAX_RANKS_ALL_SEARCHED)
        self.sample: Integers = np.array(sorted(chain.from_iterable(sampled)), np.int64)
        """In a large job, the ranks that stand for their groups."""


def _inferred_peers(job: JobState) -> PeersRecord:
    calls, usual, replaying = job.history.calls, {}, []
    for rank in np.flatnonzero(calls.step_counts).tolist():
        if rank in job.ranks:
            counts, steps = calls.counts(rank), int(calls.step_counts[rank])
            usual[rank] = [call for call, count in counts.items() if 2 * count > steps]
            if any(name.endswith(IN_GRAPH) for _, name, _ in counts):
                replaying.append(rank)
    declared = {rank: stage for rank in usual if (stage := job.ranks[rank].identity.stage) is not None}
    stages = declared or _pipeline_stages(usual)
    members: defaultdict[object, list[int]] = defaultdict(list)
    for rank, own in usual.items():
        pattern = frozenset((name, group_size) for _, name, group_size in own)
        members[pattern, stages.get(rank), job.ranks[rank].identity.gpu_model].append(rank)
    return PeersRecord(list(members.values()), [stages.get(group[0]) for group in members.values()], replaying)


def _sample(group: list[int], job: JobState) -> list[int]:
    """Return a group's share of the job's sample, from evenly spaced nodes."""
    size = max(tuning.LEAST_SAMPLED_PEERS, tuning.SAMPLED_RANKS * len(group) // job.world_size)
    if len(group) <= size:
        return group
    by_node: defaultdict[object, list[int]] = defaultdict(list)
    for rank in group:
        by_node[job.ranks[rank].identity.node or rank].append(rank)
    nodes = list(by_node.values())
    count = min(len(nodes), max(tuning.LEAST_SAMPLED_NODES, -(-size * len(nodes) // len(group))))
    chosen = (nodes[(2 * place + 1) * len(nodes) // (2 * count)] for place in range(count))
    return [rank for node in chosen for rank in node[: -(-size // count)]]


class PeerColumns:
    """The peer groups as the columns of a window that has the steps of `ranks`.

    `members` lists the columns of each group's ranks in `sample`, and `of` gives that list for any column.
    """

    def __init__(self, groups: PeerGroups, ranks: Integers, sample: Integers) -> None:
        self.groups = groups
        self.ranks: list[int] = ranks.tolist()
        numbers, is_sampled = groups.numbers[ranks].tolist(), np.isin(ranks, sample).tolist()
        members: dict[int, list[int]] = {number: [] for number in numbers if number >= 0}
        self._columns: defaultdict[int, list[int]] = defaultdict(list)
        for column, number in enumerate(numbers):
            if number >= 0:
                self._columns[number].append(column)
                if is_sampled[column]:
                    members[number].append(column)
        self._members = {number: own or self._columns[number] for number, own in members.items()}
        self.members = list(self._members.values())
        self.of = {column: self._members[number] for column, number in enumerate(numbers) if number >= 0}

    def peers_level(self, values: Matrix) -> Matrix:
        """Return, for each step and column, the median of its peers. It is NaN for a rank that has none."""
        medians, shared = [np.full(len(values), np.nan)], np.zeros(values.shape[1], np.intp)
        for number, group in self._members.items():
            if len(group) > tuning.LEAVE_ONE_OUT_MAX_RANKS:
                medians.append(row_medians(values.take(group, axis=1)))
                shared[self._columns[number]] = len(medians) - 1
            elif len(group) > 1:
                for column in self._columns[number]:
                    medians.append(row_medians(values.take([peer for peer in group if peer != column], axis=1)))
                    shared[column] = len(medians) - 1
        return np.stack(medians, axis=1).take(shared, axis=1)


_inferred: weakref.WeakKeyDictionary[StepHistory, tuple[PeerGroups, object, int]] = weakref.WeakKeyDictionary()


def peer_groups_of(job: JobState) -> PeerGroups:
    """Return the job's peer groups. They are kept until a rank's calls change, and in a large job a little longer."""
    history, ranks = job.history, len(job.ranks)
    counts = history.calls.step_counts[history.calls.step_counts > 0]
    known, rank_counts = _inferred.get(history), (ranks, len(counts), history.source)
    is_old = known is not None and history.calls.have_changed and history.version > known[2]
    is_other = known is not None and known[1] != rank_counts
    if known and is_other and _RANKS_THAT_JOIN_SLOWLY < len(counts) < job.world_size:
        is_other = history.version > known[2] + _STEPS_WHILE_JOINING * job.world_size
    if known is None or is_old or is_other:
        steps = min(ranks // _RANKS_PER_STEP_KEPT, int(counts.min()) // 4 if len(counts) else 0)
        known = _inferred[history] = (PeerGroups(job), rank_counts, history.version + steps * ranks)
    return known[0]


def _pipeline_stages(calls: dict[int, list[tuple[str, str, int]]]) -> dict[int, int]:
    """Return each rank's stage: its place in the chain of ranks that sends and receives link it to."""
    sends, receives = _peers(calls, Lane.SEND), _peers(calls, Lane.RECEIVE)
    stages: dict[int, int] = {}
    visited: set[int] = set()
    for start in calls:
        if start in visited or not (sends[start] or receives[start]):
            continue
        chain = [start]
        visited.add(start)
        for rank in chain:
            linked = (sends[rank] | receives[rank]) - visited
            chain += linked
            visited |= linked
        # Ranks that all pass data around in one direction, as in ring attention, are no pipeline.
        if not all(sends[rank] and receives[rank] and sends[rank] != receives[rank] for rank in chain):
            stages |= {rank: stage for stage, rank in enumerate(sorted(chain))}
    return stages


def _peers(calls: dict[int, list[tuple[str, str, int]]], direction: str) -> defaultdict[int, set[int]]:
    """Return, by rank, the ranks that it sends to or receives from, as `direction` says."""
    peers: defaultdict[int, set[int]] = defaultdict(set)
    for rank, own_calls in calls.items():
        for channel, _, _ in own_calls:
            lane = channel.rpartition("/")[2]
            if lane.startswith(direction) and lane[len(direction) :].isdecimal():
                peers[rank].add(int(lane[len(direction) :]))
    return peers

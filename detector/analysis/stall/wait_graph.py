"""The wait-for graph: which rank waits for which, over all groups and send/receive pairs."""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import scipy  # it loads a submodule on first use, and most graphs need none
from msgspec import Struct
from msgspec.structs import replace

from stallwatch.protocol.batch import SOME_COLLECTIVE, Group, Operation, Wait, channel_key
from stallwatch.ring import MAKE_GROUP, Lane
from stallwatch.text import format

from ... import tuning
from ...state.rank_view import RankView

_GROUP_LANES = (Lane.COLLECTIVES, Lane.MAKE, Lane.DESTROY)  # the other lanes are of pairs


class RankPosition(Struct, frozen=True, gc=False):
    """How far a rank has come, and what it waits in. Each tick of a stalled job makes one for every rank."""

    view: RankView
    counts: Mapping[str, int] | None  # in place of the view's positions, which a summary has not decoded
    wait: Wait | None = None
    waited_seconds: float = 0.0
    is_frozen: bool = False  # stopped or dead: it waits on nobody, and it holds up whatever it is inside

    @property
    def reached(self) -> Mapping[str, int]:
        """The sequence number, by channel."""
        return self.view.reached if self.counts is None else self.counts

    def has_finished(self, channel: str, seq: int) -> bool:
        unfinished = (op for op in self.view.state.frontier.recent if op.state != "finished")
        return self.reached.get(channel, 0) >= seq and not any(
            op.seq == seq and op.channel == channel for op in unfinished
        )


@dataclass(slots=True)
class PendingCollective:
    """One operation that ranks wait in, which may also be a send or a receive, and the ranks that it lacks."""

    operation: Operation
    group: Group
    waiters: list[int] = field(default_factory=list)
    absent: list[int] = field(default_factory=list)
    all_arrived: bool = False  # the files show that a member has finished it, so all had arrived

    def describe(self) -> str:
        return describe(self.operation, self.group)


def describe(operation: Operation, group: Group, counts_pairs: bool = True) -> str:
    """Return an operation's name for people, such as "all_reduce #10 of the default group"."""
    if operation.lane in (Lane.MAKE, Lane.DESTROY):
        return f"{operation.name} of {group.title}" if operation.name == MAKE_GROUP else operation.name
    if operation.peer is not None:
        direction = "to" if operation.lane.startswith(Lane.SEND) else "from"
        number = f" #{operation.seq}" if counts_pairs else ""
        return f"{operation.name}{number} {direction} rank {operation.peer}"
    if operation.name == SOME_COLLECTIVE:
        return operation.name
    return f"{operation.name} #{operation.seq} of {group.title}"


def needs_everyone(name: str) -> bool:
    """Return whether no member can finish this operation before the last arrives. A broadcast's root can."""
    return name.startswith(("all_", "reduce_scatter", "barrier"))


def counterparts(rank: int, operation: Operation, group: Group) -> tuple[list[int], str]:
    """Return the ranks that must take part, and the channel in which they count this operation."""
    if operation.peer is None:
        return group.members, operation.channel
    direction = Lane.RECEIVE if operation.lane.startswith(Lane.SEND) else Lane.SEND
    return [operation.peer], channel_key(operation.group, f"{direction}{rank}")


def _is_newer(own: RankView, peer: RankView) -> bool:
    """Return whether the report of `own` is clearly newer than the peer's last move.

    When a long pause ends, a report from just before that still shows the rank waiting.
    """
    moved_at = peer.seen_at - peer.report.activity.idle_seconds
    return not own.has_durations or bool(own.ending or peer.ending) or own.seen_at - moved_at >= tuning.CATCH_UP_SECONDS


class WaitGraph:
    """The waits of all ranks that are seen.

    Ranks point at pending collectives and those at absent ranks, so a group of N costs N edges and not N squared.
    """

    def __init__(self, positions: Mapping[int, RankPosition]) -> None:
        self.positions = positions
        self.collectives_of: dict[int, list[PendingCollective]] = {}  # by waiting rank
        self.missed_by: defaultdict[int, list[PendingCollective]] = defaultdict(list)  # by absent rank
        self._frozen = {rank for rank, position in positions.items() if position.is_frozen}
        collectives: dict[tuple[str, str, int, int], PendingCollective] = {}
        shared: dict[int, list[PendingCollective]] = {}  # by the id of a wait that stands for many ranks
        for rank, position in positions.items():
            if (wait := position.wait) is None or position.is_frozen:
                continue
            if (own := shared.get(id(wait))) is None:
                groups, own = position.view.state.frontier.groups, []
                for item in wait.operations:
                    key = (item.group, item.lane, item.seq, -1 if item.lane in _GROUP_LANES else rank)
                    own.append(
                        collectives.get(key) or collectives.setdefault(key, PendingCollective(item, groups[item.group]))
                    )
                if position.view.alike and all(item.lane in _GROUP_LANES for item in wait.operations):
                    shared[id(wait)] = own
            self.collectives_of[rank] = own
            for collective in own:
                collective.waiters.append(rank)
        self.collectives = list(collectives.values())
        for collective in self.collectives:
            self._find_absent(collective)
            for rank in collective.absent:
                self.missed_by[rank].append(collective)

    def culprits(self) -> list[int]:
        """Return the ranks that others wait for and that wait for nobody. Some may be ranks that are not seen."""
        return sorted(rank for rank in self.missed_by if not self._waits_on_somebody(rank))

    def stuck_together(self) -> list[PendingCollective]:
        """Return the pending collectives from which no member is absent."""
        return [collective for collective in self.collectives if not collective.absent]

    def deadlocks(self) -> list[list[int]]:
        """Return the ranks of each cycle that no edge leaves."""
        if self.collectives_of.keys().isdisjoint(self.missed_by):  # nobody both waits and is waited for
            return []
        ranks = sorted(self.missed_by)  # a rank that nobody waits for is in no cycle
        index = {rank: number for number, rank in enumerate(ranks)}
        edges = []
        for node, collective in enumerate(self.collectives, start=len(ranks)):
            if collective.absent:
                edges += [(index[rank], node) for rank in collective.waiters if rank in index]
                edges += [(node, index[rank]) for rank in collective.absent]
        sources, targets = np.array(edges).T
        size = len(ranks) + len(self.collectives)
        matrix = scipy.sparse.coo_array((np.ones(len(edges)), (sources, targets)), shape=(size, size))
        _, labels = scipy.sparse.csgraph.connected_components(matrix.tocsr(), connection="strong")
        inside = labels[sources] == labels[targets]
        closed = set(labels[sources[inside]]) - set(labels[sources[~inside]])
        return [[rank for rank in ranks if labels[index[rank]] == label] for label in sorted(closed)]

    def lone_rank_among(self, ranks: list[int]) -> int | None:
        """Return the one rank of a large deadlock that is alone in a collective, if its wait makes the cycle."""
        alone = [
            c.waiters[0] for c in self.collectives if len(c.waiters) == 1 and len(c.absent) >= tuning.LONE_RANK_MAJORITY
        ]
        alone = list(set(alone).intersection(ranks))
        if len(alone) != 1:
            return None
        rest = WaitGraph({**self.positions, alone[0]: replace(self.positions[alone[0]], wait=None)})
        return alone[0] if not rest.deadlocks() else None

    def held_up_by(self, ranks: list[int]) -> tuple[list[int], list[PendingCollective]]:
        """Return all who wait for `ranks`, directly or through others, and their collectives, nearest first."""
        seen, queue, collectives = set(ranks), list(ranks), dict[int, PendingCollective]()
        for rank in queue:
            for collective in self.missed_by.get(rank, ()):
                if id(collective) not in collectives:
                    collectives[id(collective)] = collective
                    queue += itertools.filterfalse(seen.__contains__, collective.waiters)
                    seen.update(collective.waiters)
        return queue[len(ranks) :], list(collectives.values())

    def describe_wait(self, collective: PendingCollective) -> str:
        """Return who waits for whom in a collective, as a phrase."""
        operation = collective.operation
        verb = format.ranks_do(collective.waiters, "waits", "wait")
        where = f" ({operation.location})" if operation.location else ""
        absent = f" for {format.ranks(collective.absent)}" if collective.absent and operation.peer is None else ""
        counts_pairs = self.positions[collective.waiters[0]].view.has_pair_counts
        return f"{verb}{absent} in {describe(operation, collective.group, counts_pairs)}{where}"

    def _waits_on_somebody(self, rank: int) -> bool:
        return any(
            collective.absent or not self._is_last_inside(rank, collective)
            for collective in self.collectives_of.get(rank, ())
        )

    def _is_last_inside(self, rank: int, collective: PendingCollective) -> bool:
        """Return whether the rank's peers have finished this operation, so that only it keeps itself there."""
        if collective.all_arrived:  # live, several that stay inside may be cut off, which their exporters would show
            return 2 * len(collective.waiters) <= collective.group.size
        if len(collective.waiters) > 1 or collective.operation.lane == Lane.ANY_SOURCE:
            return False
        others, channel = counterparts(rank, collective.operation, collective.group)
        seq = collective.operation.seq
        own, peers = self.positions[rank].view, [self.positions[other] for other in others if other != rank]
        return all(peer.has_finished(channel, seq) and _is_newer(own, peer.view) for peer in peers)

    def _find_absent(self, collective: PendingCollective) -> None:
        """Fill in the members that a collective lacks."""
        rank, operation, peers = collective.waiters[0], collective.operation, self.positions
        if operation.lane == Lane.ANY_SOURCE:
            collective.absent = self._possible_senders(rank, operation, collective.group)
            return
        members, channel = counterparts(rank, operation, collective.group)
        others, seq = set(members).difference([rank]), operation.seq
        if not peers[rank].view.has_process and self._has_a_member_finished(others, operation):
            collective.all_arrived = True
            return
        # A live rank has reached what it waits in. Files may give a wait and a position from different moments.
        outside = others.difference(collective.waiters) if peers[rank].view.has_process else others
        behind = [other for other in outside if other not in peers or peers[other].reached.get(channel, 0) < seq]
        absent = [other for other in behind if not self._takes_any_sender(other, operation)]
        frozen_inside = [other for other in self._frozen & others if not peers[other].has_finished(channel, seq)]
        collective.absent = sorted({*absent, *frozen_inside})

    def _has_a_member_finished(self, others: set[int], operation: Operation) -> bool:
        peers = (self.positions[other] for other in others if other in self.positions)
        return needs_everyone(operation.name) and any(p.has_finished(operation.channel, operation.seq) for p in peers)

    def _takes_any_sender(self, rank: int, operation: Operation) -> bool:
        """Return whether `operation` is a send, and `rank` has posted a receive from any source."""
        if rank not in self.positions or not operation.lane.startswith(Lane.SEND):
            return False
        return any(
            op.lane == Lane.ANY_SOURCE and op.group == operation.group and op.state == "pending"
            for op in self.positions[rank].view.frontier.recent
        )

    def _possible_senders(self, rank: int, operation: Operation, group: Group) -> list[int]:
        """Return the ranks that a receive from any source waits for: none if one has already sent."""
        others = [other for other in group.members if other != rank]
        sent = channel_key(operation.group, f"{Lane.SEND}{rank}")
        for other in others:
            received = self.positions[rank].reached.get(channel_key(operation.group, f"{Lane.RECEIVE}{other}"), 0)
            if other in self.positions and self.positions[other].reached.get(sent, 0) > received:
                return []
        alive = [other for other in others if other not in self.positions or not self.positions[other].view.ending]
        return alive or others

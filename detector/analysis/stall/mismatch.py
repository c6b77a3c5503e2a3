"""Detects a collective mismatch: ranks that issued different operations at the same sequence number."""

from collections import defaultdict
from dataclasses import dataclass
from operator import attrgetter

from stallwatch.protocol.batch import Group, Operation
from stallwatch.ring import IN_GRAPH, Lane
from stallwatch.text import format

from ...state.job import shortened
from .wait_graph import WaitGraph

_MAY_BE_UNEVEN = ("all_to_all", "all_to_all_single", "all_gather", "reduce_scatter")

_Calls = dict[int, Operation]

_form = attrgetter("name", "dtype", "size")  # calls of one form have one signature, and this is quicker to compare


@dataclass(frozen=True)
class Mismatch:
    """The ranks of a group that disagree about one operation. Each side has the ranks that made the same call."""

    group: Group
    sides: list[_Calls]  # the largest first

    @property
    def has_majority(self) -> bool:
        return len(self.sides[0]) > len(self.sides[1])

    @property
    def blamed(self) -> _Calls:
        """The calls of the minority by rank, or of all sides if none is the largest."""
        sides = self.sides[1:] if self.has_majority else self.sides
        return dict(sorted(item for side in sides for item in side.items()))

    @property
    def ranks(self) -> list[int]:
        return [rank for side in self.sides for rank in side]

    def headline(self) -> str:
        usual, odd = (next(iter(side.values())) for side in self.sides[:2])
        if not self.has_majority:
            return f"{format.ranks(self.ranks)} disagree about {usual.name if usual.name == odd.name else 'a call'}"
        called = format.ranks(self.blamed) + " called " + odd.name
        return (
            f"{called} with other tensors than its peers" if odd.name == usual.name else f"{called}, not {usual.name}"
        )

    def evidence(self) -> list[str]:
        calls = [call for side in self.sides for call in side.values()]
        lines = [f"The members of {self.group.title} disagree about operation #{calls[0].seq}:"]
        lines += shortened(f"{format.ranks(side)}: {_describe_call(next(iter(side.values())))}" for side in self.sides)
        if not self.has_majority:
            lines.append("No side has a majority, so either may be the wrong one.")
        if len({call.side_thread for call in calls}) > 1:
            lines.append("Two threads use this group, and their calls came in a different order on these ranks.")
        return lines


def _describe_call(call: Operation) -> str:
    payload = f" of {format.count(call.size, 'element')} of {call.dtype}" if call.dtype else ""
    step = f", after step {call.step}" if call.step else ""
    thread = ", from a second thread" if call.side_thread else ""
    return f"{call.name}{payload}{f' at {call.location}' if call.location else ''}{step}{thread}"


def find_mismatch(graph: WaitGraph) -> Mismatch | None:
    """Return the earliest mismatch, among the operations that a waiting rank has not finished."""
    groups = {collective.group.key: collective.group for collective in graph.collectives}
    if _all_agree(graph):
        return None
    by_operation: defaultdict[tuple[int, str, tuple[int, int] | None], _Calls] = defaultdict(dict)
    known = {
        r: (*p.view.state.frontier.recent, *(p.wait.operations if p.wait else ())) for r, p in graph.positions.items()
    }
    unfinished = {(c.seq, c.group) for rank in graph.collectives_of for c in known[rank] if c.state != "finished"}
    seqs = {seq for seq, _ in unfinished}
    for rank, own in known.items():
        for call in own:
            if call.seq in seqs and (call.seq, call.group) in unfinished and call.group in groups:
                if call.lane == Lane.COLLECTIVES:
                    by_operation[call.seq, call.group, None][rank] = call
                elif (peer := call.peer) is not None:
                    pair = (rank, peer) if call.lane.startswith(Lane.SEND) else (peer, rank)
                    by_operation[call.seq, call.group, pair][rank] = call
    varied = [item for item in by_operation.items() if len(set(map(_form, item[1].values()))) > 1]
    for (_, group, ends), calls in sorted(varied, key=lambda item: item[0][0]):
        is_awaited = any(rank in graph.collectives_of and call.state != "finished" for rank, call in calls.items())
        # Tags let sends and receives match out of order, so two sizes differ for sure only if both sides wait.
        if is_awaited and (ends is None or all(_waits_in(graph, rank, call) for rank, call in calls.items())):
            sides: defaultdict[tuple[object, ...], _Calls] = defaultdict(dict)
            for rank, call in sorted(calls.items()):
                sides[_signature(call)][rank] = call
            if len(sides) > 1:
                return Mismatch(groups[group], sorted(sides.values(), key=len, reverse=True))
    return None


def _all_agree(graph: WaitGraph) -> bool:
    """Return whether summaries show at a glance that no two ranks disagree, since one report stands for many ranks."""
    if not any(position.view.alike for position in graph.positions.values()):
        return False
    distinct = {id(position.view.alike or position): position for position in graph.positions.values()}
    forms: dict[object, object] = {}
    for position in distinct.values():
        rank = position.view.rank
        for call in (*position.view.state.frontier.recent, *(position.wait.operations if position.wait else ())):
            ends = (
                None
                if call.peer is None
                else (rank, call.peer)
                if call.lane.startswith(Lane.SEND)
                else (call.peer, rank)
            )
            is_compared = ends is not None or call.lane == Lane.COLLECTIVES
            if is_compared and forms.setdefault((call.seq, call.group, ends), _form(call)) != _form(call):
                return False
    return True


def _waits_in(graph: WaitGraph, rank: int, call: Operation) -> bool:
    wait = graph.positions[rank].wait
    return call.state == "finished" or bool(
        wait and any((op.channel, op.seq) == (call.channel, call.seq) for op in wait.operations)
    )


def _signature(call: Operation) -> tuple[object, ...]:
    """Return the parts of a call that must be equal on all ranks."""
    name = call.name.removesuffix(IN_GRAPH).replace("monitored_barrier", "barrier")
    return ("" if call.peer is not None else name, call.dtype, None if name in _MAY_BE_UNEVEN else call.size)

"""Groups the ranks of a stalled job by where they are and by their stacks."""

from collections import defaultdict

from msgspec.structs import replace

from stallwatch.protocol.batch import Stack
from stallwatch.protocol.charts import RankGroup, RankRole, StackGroup
from stallwatch.text import format

from ...analysis.stall import exit_status
from ...analysis.stall.wait_graph import WaitGraph
from ...state.rank_view import RankView

_GROUPS = 12
_THREADS = 4
_FRAMES = 30
INSIDE = {"loader": "in its data loader", "gc": "collecting garbage", "compile": "compiling"}


def position_of(graph: WaitGraph, rank: int) -> str:
    """Return where a rank is, in the same words for ranks at the same call in any group."""
    position = graph.positions.get(rank)
    if position is None:
        return "not seen"
    view = position.view
    if rank in graph.collectives_of and position.wait:
        operation = position.wait.operations[0]  # its own: ranks may enter one collective from different lines
        return f"in {operation.name}{_at(operation.location)}"
    if view.activity.stopped_seconds is not None:
        return f"stopped{_at(view.activity.location)}"
    if view.ending and not view.ending.cancelled:
        if raised := view.ending.raised:
            return f"raised {raised.type}{_at(raised.location)}"
        return "exited" if exit_status.is_clean(view.ending) else "died"
    return f"{INSIDE.get(view.activity.inside or '', 'outside collectives')}{_at(view.activity.location)}"


def _at(location: str | None) -> str:
    return f" at {location}" if location else ""


def draw_stacks(graph: WaitGraph, culprits: list[int]) -> list[StackGroup]:
    """Return the ranks grouped by role, position and stack, with the culprits first.

    Stacks are fetched from a few ranks only. A rank without one joins those in its position, if their stacks agree.
    """
    blamed = set(culprits)
    alike: defaultdict[tuple[RankRole, str], defaultdict[object, list[RankView]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for rank, position in sorted(graph.positions.items()):
        role: RankRole = "culprit" if rank in blamed else "waiting" if rank in graph.collectives_of else "other"
        alike[role, position_of(graph, rank)][_shape(position.view.stacks)].append(position.view)
    groups = []
    for (role, label), shapes in alike.items():
        if len(shapes) == 2 and () in shapes:
            without = shapes.pop(())
            next(iter(shapes.values())).extend(without)
        for views in shapes.values():
            rank_group = RankGroup(format.ranks([view.rank for view in views]), len(views), label, role)
            stacks = [replace(stack, frames=stack.frames[:_FRAMES]) for stack in relevant_stacks(views[0].stacks)]
            groups.append(StackGroup(rank_group, views[0].rank if stacks else None, stacks))
    return sorted(groups, key=lambda group: (group.party.role != "culprit", group.party.count))[:_GROUPS]


def relevant_stacks(stacks: list[Stack]) -> list[Stack]:
    """Return the stacks worth showing. A side thread's is only if it runs the user's code."""
    return [s for s in stacks if s.role != "thread" or any(frame.is_users for frame in s.frames)][:_THREADS]


def _shape(stacks: list[Stack]) -> object:
    """Return a value that is equal for equal stacks of the training thread."""
    return tuple((f.file, f.line) for stack in stacks if stack.role == "training" for f in stack.frames)

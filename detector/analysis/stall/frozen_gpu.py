"""Distinguishes a frozen GPU from those that wait for it, by the probe that each rank runs when its GPU stalls."""

from msgspec.structs import replace

from ...state.rank_view import RankView
from .wait_graph import WaitGraph


def frozen_gpus(views: list[RankView]) -> set[int]:
    """Return the ranks whose GPUs do not run the probe, if those are on one node and as many others do.

    Streams can share a hardware queue, as with CUDA_DEVICE_MAX_CONNECTIONS=1. Then a GPU that merely waits fails the
    probe too, and so do its peers on other nodes.
    """
    failing = [view for view in views if view.state.frontier.device_answers is False]
    answering = sum(view.state.frontier.device_answers is True for view in views) if failing else 0
    is_clear = len({view.node for view in failing}) == 1 and len(failing) <= answering
    return {view.rank for view in failing} if is_clear else set()


def with_frozen_gpus(graph: WaitGraph) -> WaitGraph | None:
    """Return the graph in which a rank with a frozen GPU holds up whatever it is inside, or None if there is none."""
    positions = graph.positions
    frozen = frozen_gpus([position.view for position in positions.values()])
    changed = {rank: replace(positions[rank], is_frozen=True) for rank in frozen}
    return WaitGraph({**positions, **changed}) if changed else None

"""The state of each node, for `top`, the explorer's overview and the metrics."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from stallwatch.incident import Incident
from stallwatch.protocol.overview import NodeRow, NodeState

from ..state.registry import JobRegistry


def faulty_nodes(incidents: Iterable[Incident]) -> set[str]:
    """Return the nodes whose hardware an open ticket or page blames."""
    blaming = (i for i in incidents if i.status == "open" and i.blames_hardware and i.severity != "info")
    return {node for incident in blaming for node in incident.nodes}


def unmonitored_nodes(registry: JobRegistry, now: float, silent_seconds: float) -> dict[str, bool]:
    """Return, for every node that has had an exporter, whether it is silent or has a blind spot."""
    is_blind: defaultdict[str, bool] = defaultdict(bool, dict.fromkeys(registry.exporters.missing_nodes, True))
    for state in registry.exporters.of_nodes:
        is_blind[state.node] |= bool(state.blind_spots) or now - state.reported_at > silent_seconds
    return is_blind


def reporting_nodes(registry: JobRegistry, now: float, silent_seconds: float) -> set[str]:
    """Return the nodes that have current device readings."""
    return {name for name, node in registry.hardware.nodes.items() if node.current_readings(now - silent_seconds)}


def node_rows(
    registry: JobRegistry,
    is_blind: dict[str, bool],
    faulty: Collection[str],
    out: Collection[str],
    reporting: Collection[str],
) -> list[NodeRow]:
    rows = []
    for name in sorted({*is_blind, *faulty, *out}):
        state: NodeState = (
            "evicted" if name in out else "faulty" if name in faulty else "blind" if is_blind[name] else "ok"
        )
        node = registry.hardware.nodes.get(name)
        rows.append(
            NodeRow(
                name,
                state,
                len(node.devices.gpus),
                len(node.ports),
                name in reporting,
                " ".join(uuid[:8] for uuid in node.gpus),
            )
            if node
            else NodeRow(name, state)
        )
    return rows

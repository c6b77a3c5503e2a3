"""Gives an owner the leader's view of the faults on its nodes.

Only the leader knows whether many nodes have the same fault, and what a node's earlier exporters have reported.
"""

from collections import defaultdict
from collections.abc import Callable

from ...evidence.capture import enough_nodes, node_record
from ...evidence.snapshot import FaultRecord, NodeRecord
from ...state.cluster import ClusterState
from ...state.hardware import DeviceFault, Hardware

_FOREIGN = "leader "  # begins the name of the exporter under which an owner keeps a node that does not report to it


def faulty_nodes_for(cluster: ClusterState, is_owners: Callable[[str], bool]) -> list[NodeRecord]:
    """Return the faulty nodes with an exporter that `is_owners`, and those that decide whether they are an outbreak."""
    nodes, by_node = cluster.hardware.nodes, defaultdict[str, list[DeviceFault]](list)
    for fault in cluster.faults:
        by_node[fault.node].append(fault)
    names = {name for name in by_node if any(map(is_owners, nodes[name].reports))}
    if not names:
        return []
    for outbreak in cluster.outbreaks:
        if not names.isdisjoint(members := {fault.node for fault in outbreak}):
            names |= members
    names.update(node.name for node in enough_nodes(cluster))
    return [node_record(node, by_node[name]) for name in sorted(names) for node in [nodes[name]]]


def _fault(node: str, record: FaultRecord, shift_seconds: float) -> DeviceFault:
    times = (record.began_at + shift_seconds, record.last_at + shift_seconds, record.known_at + shift_seconds)
    return DeviceFault(node, record.symptom, *times, record.times, record.is_event, record.from_start)


class FleetFaults:
    """Puts those records into an owner's hardware, in place of the faults that it has worked out itself."""

    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware
        self._foreign: set[str] = set()

    def replace(self, records: list[NodeRecord], shift_seconds: float) -> None:
        """`shift_seconds` turns a time of the leader into one of this detector."""
        hardware = self._hardware
        foreign = {record.name: record for record in records if not self._reports_here(record.name)}
        for name in self._foreign - foreign.keys():
            hardware.remove_exporter(_FOREIGN + name)
        self._foreign = set(foreign)
        for name, record in foreign.items():
            hardware.update(_FOREIGN + name, "", name, record.devices, (record.seen_at or 0.0) + shift_seconds)
        faults: dict[str, list[DeviceFault]] = {name: [] for name, node in hardware.troubled.items() if node.faults}
        faults |= {item.name: [_fault(item.name, own, shift_seconds) for own in item.faults] for item in records}
        for name, own in faults.items():
            hardware.set_faults(name, own)

    def _reports_here(self, name: str) -> bool:
        node = self._hardware.nodes.get(name)
        return node is not None and any(not exporter.startswith(_FOREIGN) for exporter in node.reports)

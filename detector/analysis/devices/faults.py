"""Makes findings of device faults, whether or not a job suffers from them."""

from collections import defaultdict
from dataclasses import dataclass

from stallwatch.devices.status import GpuStatus, Grade
from stallwatch.incident import FAULT_FAMILIES, Severity
from stallwatch.text import format

from ... import tuning
from ...state.cluster import ClusterState
from ...state.hardware import DeviceFault, NodeView
from ...state.job import JobState, shortened
from ...state.placement import placement_of
from ..finding import Finding
from . import describe

_AT_ONCE = ("link_down", "link_flap")  # other impairments may pass by themselves


@dataclass(frozen=True)
class NodeFinding:
    """A finding about devices, with what the incident tracker needs to open or keep its incident."""

    finding: Finding
    nodes: list[NodeView]
    job: JobState | None = None
    is_due: bool = True  # else it may keep an incident open, and opens none
    is_fatal: bool = False
    is_current: bool = True  # the fault is still being reported
    last_at: float = float("inf")  # when it last was


def find_device_faults(cluster: ClusterState) -> list[NodeFinding]:
    """Return a finding for each outbreak, for each node's other faults by family, and for idle GPUs."""
    found = [_finding(describe.ordered(outbreak), cluster) for outbreak in cluster.outbreaks]
    rest: defaultdict[tuple[str, str], list[DeviceFault]] = defaultdict(list)
    broken = {fault.node for fault in cluster.faults if fault.grade == Grade.FATAL}
    for fault in cluster.faults:
        if fault.cause in FAULT_FAMILIES and not cluster.outbreak_of(fault):
            is_aftermath = fault.node in broken and not fault.symptom.port
            rest[fault.node, "gpu" if is_aftermath else FAULT_FAMILIES[fault.cause]].append(fault)
    # A node that is part of an outbreak is not evicted for what comes with the outbreak.
    shared = {
        (e.node, FAULT_FAMILIES.get(e.cause)): e
        for outbreak in cluster.outbreaks
        for e in describe.ordered(outbreak)[::-1]
    }
    for place, faults in rest.items():
        faults = describe.ordered(faults)
        if faults[0].grade > (shared[place].grade if place in shared else Grade.NOTE):
            found.append(_finding(faults, cluster))
    return [*found, *_idle_unwatched(cluster)]


def _finding(faults: list[DeviceFault], cluster: ClusterState) -> NodeFinding:
    lead, outbreak = faults[0], cluster.outbreak_of(faults[0])
    worst = [fault for fault in faults if outbreak or fault.grade == lead.grade]
    nodes = [cluster.hardware.nodes[name] for name in dict.fromkeys(fault.node for fault in faults)]
    jobs = [
        job for job in cluster.jobs if any(not v.ending for fault in worst for v in cluster.ranks_on_node(job, fault))
    ]
    job = next((job for job in jobs if cluster.ranks_on_gpu(job, lead)), jobs[0] if len(jobs) == 1 else None)
    is_fatal = lead.grade == Grade.FATAL
    is_in_use = bool(jobs) or any(gpu.processes for node in nodes for gpu in node.devices.gpus)
    severity: Severity = "info" if lead.grade == Grade.WARNING and not (outbreak and lead.symptom.port) else "ticket"
    idle = "" if nodes[0].devices.from_files else "no job"
    users = f"used by {format.names([job.name for job in jobs], 2)}" if jobs else "in use" if is_in_use else idle
    finding = Finding(
        kind="device_fault",
        cause=lead.cause,
        owner="node",
        severity="page" if is_fatal and is_in_use and not outbreak else severity,
        headline="",
        impact=users,
        lasted_seconds=max(0.0, cluster.now - lead.began_at),
        culprits=describe.culprits(worst, cluster, job),
        lost_share=0.0,
    )
    may_pass = lead.grade == Grade.IMPAIRED and lead.cause not in _AT_ONCE and not outbreak
    has_lasted = not may_pass or lead.last_at - lead.began_at >= cluster.thresholds.impaired_seconds
    last_at = max(fault.last_at for fault in worst)
    return NodeFinding(
        describe.blame(finding, faults, cluster, "evict" if is_fatal else "none", None),
        nodes,
        job,
        is_due=has_lasted and any(map(cluster.is_settled, worst)),
        is_fatal=is_fatal,
        is_current=max(node.seen_at for node in nodes) - last_at <= tuning.CURRENT_FAULT_SECONDS,
        last_at=last_at,
    )


def unwatched_gpus(cluster: ClusterState) -> dict[NodeView, list[GpuStatus]]:
    """Return, by node, the GPUs that have processes and no monitored rank.

    Only a site's exporter can know, since `run` does not see the ranks of other jobs.
    """
    watched = set[str | None]().union(*(placement_of(job, cluster.hardware).watched for job in cluster.jobs))
    return {
        node: gpus
        for node in cluster.hardware.nodes.values()
        if node.has_site_exporter and not cluster.is_silent(node)
        if (gpus := [gpu for gpu in node.devices.gpus if gpu.processes and gpu.uuid and gpu.uuid not in watched])
    }


def _idle_unwatched(cluster: ClusterState) -> list[NodeFinding]:
    """Return a finding for each set of nodes whose GPU processes without hooks went idle together, long ago."""
    limit = cluster.thresholds.unwatched_idle_seconds
    idle_nodes = []
    if cluster.hardware.longest_rest < limit:
        return []
    for node, gpus in unwatched_gpus(cluster).items():
        worked = [gpu for gpu in gpus if gpu.resting_seconds is not None]
        quiet = [*(gpu.resting_seconds for gpu in worked), *(port.quiet_seconds for port in node.ports)]
        if worked and (seconds := min(value for value in quiet if value is not None)) >= limit / 2:
            idle_nodes.append((seconds, node, worked))
    # The nodes of one job stop together, and make one incident.
    idle_nodes.sort(key=lambda entry: -entry[0])
    found = []
    while idle_nodes and idle_nodes[0][0] >= limit:
        together = [entry for entry in idle_nodes if idle_nodes[0][0] - entry[0] <= cluster.thresholds.evidence_seconds]
        idle_nodes = idle_nodes[len(together) :]
        found.append(NodeFinding(_idle_finding(together), [node for _, node, _ in together]))
    return found


def _idle_finding(idle_nodes: list[tuple[float, NodeView, list[GpuStatus]]]) -> Finding:
    seconds, gpus = idle_nodes[0][0], [gpu for _, _, gpus in idle_nodes for gpu in gpus]
    evidence = shortened(
        f"{format.count(len(own), 'GPU')} of {node.name} went idle with their processes still there "
        f"({describe.vitals(own)}). No data crosses its NVLinks or RDMA ports."
        for _, node, own in idle_nodes
    )
    if any((gpu.utilisation or 0) >= 0.9 for gpu in gpus):
        evidence.append("Utilisation reads high, as it does while an NCCL kernel waits.")
    return Finding(
        kind="hang",
        cause="unknown",
        owner="unknown",
        severity="ticket",
        headline="GPU processes without hooks have stopped working",
        impact=f"{format.count(len(gpus), 'GPU')} at low power for {format.duration(seconds)}",
        lasted_seconds=seconds,
        evidence=evidence,
        blind_spots=["these processes have no hooks, so no rank can be named, and a pause looks the same"],
        next_steps=["Find their owner with nvidia-smi. To have the rank and cause named, use `stallwatch run`."],
        lost_share=0.0,
    )

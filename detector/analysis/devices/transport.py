"""Detects a job that does not use the RDMA ports or the NVLinks that it has."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

from stallwatch.devices import nccl_settings
from stallwatch.devices.nccl_settings import Conflict
from stallwatch.incident import Severity
from stallwatch.ring import WORLD_TITLE
from stallwatch.text import format

from ... import tuning
from ...state.cluster import ClusterState
from ...state.hardware import NodeView
from ...state.job import JobState, shortened
from ...state.placement import placement_of
from ...state.rank_view import RankView
from ..finding import Finding
from . import describe

_TENSOR_PARALLEL = re.compile(r"(?<![a-z])(tp|tensor[_ -]?(model[_ -]?)?parallel)(?![a-z])", re.IGNORECASE)
_OTHER_AXES = re.compile(
    r"(?<![a-z])(dp|cp|pp|ep|data|context|pipeline|expert|shard|replicate)(?![a-z])", re.IGNORECASE
)
_SLOW_RANKS = 32768
_KEPT_SECONDS = 1800.0


@dataclass(frozen=True)
class TrafficTotals:
    """The bytes so far, at one `time`, of one rank's collectives and of each kind of traffic on its node."""

    time: float
    payload: float
    ip: float
    ipoib: float
    rdma: float


class _GroupLayout(NamedTuple):
    basis: object  # while this is the same, the rest is likely to be
    found_at: float
    crossing: set[str]  # the channels that span nodes
    nvlink_unused: Finding | None


class TransportDetector:
    """Checks one job's NCCL settings, NCCL log and byte counts against its hardware.

    Traffic is summed from the job's first steps on, so a step of any length is counted whole.
    """

    def __init__(self, job: JobState) -> None:
        self._job = job
        self.first: dict[int, TrafficTotals] = {}  # by rank
        self._groups: _GroupLayout | None = None

    def detect(self, cluster: ClusterState) -> list[Finding]:
        """Return the job's misconfigurations."""
        groups = self._groups_in(cluster)
        found = [self._socket_fallback(cluster, groups.crossing), groups.nvlink_unused, self._interfaces()]
        return [finding for finding in (*found, None if found[0] else self._no_gpudirect()) if finding]

    def _groups_in(self, cluster: ClusterState) -> _GroupLayout:
        """Return how the job's groups lie on its nodes. In a huge job that takes seconds, so it is kept."""
        job, known = self._job, self._groups
        basis = (job.layout, cluster.hardware.layout, int(job.history.calls.step_counts.min()) > 0)
        is_kept = known and job.world_size > _SLOW_RANKS and cluster.now - known.found_at < _KEPT_SECONDS
        if not (known and is_kept and known.basis == basis):
            members: defaultdict[str, list[RankView]] = defaultdict(list)
            calls = job.history.calls
            for view in job.ranks.values():
                for channel in {item.channel for item in calls.last_calls(view.rank)}:
                    members[channel].append(view)
            crossing = {
                channel for channel, views in members.items() if any(view.node != views[0].node for view in views[1:])
            }
            known = self._groups = _GroupLayout(basis, cluster.now, crossing, self._nvlink_unused(cluster, members))
        return known

    def _spans_nodes(self) -> bool:
        views = self._job.ranks.values()
        nodes = (view.identity.node for view in views if view.identity.node is not None)
        first, logs = next(nodes, None), (view.fixed.nccl_log for view in views if view.fixed.nccl_log)
        return any(node != first for node in nodes) or any(
            log.nodes > 1 or log.socket_channels or log.rdma_channels for log in logs
        )

    def _socket_fallback(self, cluster: ClusterState, crossing: set[str]) -> Finding | None:
        """Return a finding if the job's traffic between nodes goes over TCP."""
        if not self._spans_nodes():
            return None
        conflicts: dict[str, Conflict] = {}
        has_ports, stand_in, are_ports_unknown = False, False, not self._job.has_devices
        previous, node_of = None, placement_of(self._job, cluster.hardware).node_of
        for view in self._job.ranks.values():
            node, log, settings = node_of.get(view.rank), view.fixed.nccl_log, view.fixed.nccl_settings
            is_like_previous, previous = previous == (node, view.node, log, settings), (node, view.node, log, settings)
            if is_like_previous and view.network is None:
                continue
            ports = [port for port in node.ports if port.is_active] if node else []
            conflict = nccl_settings.rdma_conflict(settings, ports)
            turned_off = nccl_settings.turns_rdma_off(settings)
            if log and log.network == "Socket" and (ports or are_ports_unknown or not turned_off):
                text = "NCCL logged that it uses sockets"
                if not ports and not are_ports_unknown:
                    text += ", and no active RDMA port is seen"
                elif not ports and turned_off:
                    text += f", as {turned_off} asks"
                conflict = Conflict(
                    "", f"{text}; {conflict.text}" if conflict else text, conflict.fix if conflict else ""
                )
            elif log and log.network:
                continue
            if node and ports and (measured := self._over_tcp(view, node, crossing)):
                conflict = Conflict(
                    "", f"{conflict.text}; {measured}" if conflict else measured, conflict.fix if conflict else ""
                )
            if conflict:
                conflicts.setdefault(node.name if node else view.node, conflict)
                has_ports |= bool(ports) or (are_ports_unknown and not turned_off)  # files seldom list them
                stand_in |= bool(node and node.devices.is_stand_in)
        if not conflicts:
            return None
        usual = "Give the job the RDMA devices (/dev/infiniband) and the verbs library, and use the nccl backend."
        finding = self._finding(
            "socket_fallback",
            "ticket" if has_ports else "info",
            "the job uses TCP between nodes, not RDMA" + (" (stand-in)" if stand_in else ""),
            [
                *shortened(f"On {name}, {conflict.text}." for name, conflict in conflicts.items()),
                *([describe.STAND_IN] if stand_in else []),
            ],
            list(dict.fromkeys(conflict.fix for conflict in conflicts.values() if conflict.fix)) or [usual],
        )
        return replace(finding, next_steps=[*finding.next_steps, "Run `stallwatch doctor` where the job runs."])

    def _over_tcp(self, view: RankView, node: NodeView, crossing: set[str]) -> str | None:
        """Return the byte counts, as a phrase, if they show that the `crossing` channels go over IP."""
        network, active = view.network, [port for port in node.ports if port.is_active]
        if network is None or not crossing or any(port.moved is None for port in active):
            return None
        payload: float = tuning.BYTES_PER_ELEMENT * sum(
            n for channel, n in self._job.history.calls.elements(view.rank).items() if channel in crossing
        )
        rdma = sum(port.moved or 0.0 for port in node.ports)
        now = TrafficTotals(min(view.seen_at, node.read_at), payload, network.ip_bytes, network.ipoib_bytes, rdma)
        first = self.first.setdefault(view.rank, now)
        if now.rdma < first.rdma or now.ip < first.ip:  # an exporter has restarted
            first = self.first[view.rank] = now
        payload, ip, ipoib = now.payload - first.payload, now.ip - first.ip, now.ipoib - first.ipoib
        rdma = max(0.0, now.rdma - first.rdma - tuning.IPOIB_OVERHEAD_MULTIPLE * ipoib)
        if (
            now.time - first.time < tuning.MIN_TRAFFIC_SECONDS
            or payload < tuning.MIN_TRAFFIC_BYTES
            or rdma > tuning.IDLE_RDMA_SHARE * payload
        ):
            return None
        # With too little IP traffic its bytes take a third way, such as NVLink between nodes.
        if ip < payload / 2 or (2 * ipoib > ip and not self._job.has_gpus):
            return None
        ports = format.count(len(active), "active RDMA port")
        return f"{ip / 1e6:,.0f} MB went over IP and {rdma / 1e6:,.0f} MB over {ports}"

    def _no_gpudirect(self) -> Finding | None:
        logs = {view.node: view.fixed.nccl_log for view in self._job.ranks.values() if view.fixed.nccl_log}
        nodes = sorted(node for node, log in logs.items() if log.has_gpudirect is False)
        if not nodes:
            return None
        evidence = [f"NCCL on {format.names(nodes)} logged network channels, and none with GDRDMA."]
        step = "Load nvidia-peermem or enable DMA-BUF, and give each GPU an adapter on its own PCIe switch."
        return self._finding("no_gpudirect", "info", "RDMA goes through host memory", evidence, [step])

    def _interfaces(self) -> Finding | None:
        """Return a finding if NCCL's settings match no network interface."""
        for view in self._job.ranks.values():
            interfaces = view.network.interfaces if view.network else ()
            if interfaces and (conflict := nccl_settings.interface_conflict(view.fixed.nccl_settings, interfaces)):
                severity: Severity = "ticket" if view.identity.gpu_model else "info"  # gloo ignores it
                evidence = [f"On {view.node}, {conflict.text}."]
                return self._finding(conflict.cause, severity, "NCCL has no interface to use", evidence, [conflict.fix])
        return None

    def _nvlink_unused(self, cluster: ClusterState, members: dict[str, list[RankView]]) -> Finding | None:
        """Return a finding if a setting turns NVLink off, or a group that needs it spans several domains."""
        job = self._job
        domains: dict[int, tuple[str, str]] = {}
        gpus: defaultdict[tuple[str, str], set[str | None]] = defaultdict(set)
        for view in job.ranks.values():
            node, gpu = cluster.hardware.locate(view)
            if node and gpu and gpu.nvlink_domain:
                domains[view.rank] = (node.name if gpu.nvlink_domain.startswith("@") else "", gpu.nvlink_domain)
                gpus[domains[view.rank]].add(gpu.uuid or gpu.pci_bus_id)
        previous = None
        for rank, domain in domains.items():
            if len(gpus[domain]) < 2 or (settings := job.ranks[rank].fixed.nccl_settings) == previous:
                continue
            if conflict := nccl_settings.nvlink_conflict(previous := settings):
                evidence = [f"On {job.ranks[rank].node}, {conflict.text}."]
                return self._finding(conflict.cause, "ticket", "the job does not use NVLink", evidence, [conflict.fix])
        spread = {
            channel: len({domains[view.rank] for view in views})
            for channel, views in members.items()
            if channel.endswith("/all") and all(view.rank in domains for view in views)
        }
        room = max(map(len, gpus.values()), default=0)
        leaving = [
            self._tensor_parallel_across_domains(channel, members[channel], spread, room)
            for channel, count in spread.items()
            if count > 1
        ]
        return max(filter(None, leaving), key=lambda finding: finding.urgency, default=None)

    def _tensor_parallel_across_domains(
        self, channel: str, views: list[RankView], spread: dict[str, int], room: int
    ) -> Finding | None:
        """Return a finding if this group, which spans NVLink domains, is tensor-parallel.

        Its name may say so, or many equal collectives in each step may suggest it. `spread` has each channel's number
        of domains, and `room` is the number of GPUs in the largest domain.
        """
        view = views[0]
        title = view.group_titles.get(channel.rpartition("/")[0], WORLD_TITLE)
        if _OTHER_AXES.search(title):
            return None
        counts: Counter[str] = Counter()
        for item in self._job.history.calls.last_calls(view.rank):
            counts[item.channel] = max(counts[item.channel], item.count)
        inside = max((count for other, count in counts.items() if spread.get(other) == 1), default=0)
        is_named = bool(_TENSOR_PARALLEL.search(title))
        could_fit = title != WORLD_TITLE and len(views) <= room
        if not is_named and not (could_fit and counts[channel] >= max(tuning.TENSOR_PARALLEL_CALLS, 2 * inside)):
            return None
        ranks, nodes = format.ranks([view.rank for view in views]), format.names(sorted({v.node for v in views}))
        evidence = [format.sentence(f"{ranks} form {title}, on {nodes}, across {spread[channel]} NVLink domains")]
        if not is_named:
            evidence.append(f"It looks tensor-parallel: it makes {counts[channel]} equal collectives in a step.")
        step = "Make tensor parallelism the innermost dimension, and no wider than one NVLink domain."
        headline = f"a {'tensor-parallel' if is_named else 'busy'} group leaves its NVLink domain"
        return self._finding("nvlink_unused", "ticket" if is_named else "info", headline, evidence, [step])

    def _finding(self, cause: str, severity: Severity, headline: str, evidence: list[str], steps: list[str]) -> Finding:
        return Finding(
            kind="misconfiguration",
            cause=cause,
            owner="job",
            severity=severity,
            headline=headline,
            impact=f"a job of {format.count(self._job.world_size, 'rank')}",
            lasted_seconds=0.0,
            evidence=evidence,
            next_steps=steps,
            lost_share=0.0,  # the job has no better past to compare with
        )

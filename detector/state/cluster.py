"""The devices and the jobs on them, at one moment."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property

from msgspec.structs import replace

from stallwatch.config.thresholds import Thresholds
from stallwatch.devices import nccl_settings
from stallwatch.devices.port_health import gigabits
from stallwatch.devices.status import GpuStatus, Grade, PortStatus, Symptom

from .. import tuning
from .hardware import DeviceFault, Hardware, NodeView, Rates
from .job import JobState
from .placement import placement_of
from .rank_view import RankView

_OLD_DAMAGE = ("ecc", "row_remap")  # when exporters find these as they start, they did not all happen at that moment
_USUAL_NODES = 32


class ClusterState:
    """The input of one tick's analysis. It caches what it derives, so make a new one for each tick."""

    def __init__(
        self,
        hardware: Hardware,
        jobs: Sequence[JobState],
        now: float,
        thresholds: Thresholds,
        has_all_nodes: bool = True,
    ) -> None:
        """Unless it `has_all_nodes`, the nodes' faults include those that only the whole fleet shows."""
        self._has_all_nodes = has_all_nodes
        self.hardware = hardware
        self.jobs = jobs
        self.now = now
        self.thresholds = thresholds

    @cached_property
    def faults(self) -> list[DeviceFault]:
        """All faults: those that the nodes report, and those that show when their ports are compared."""
        own = [fault for node in self.hardware.troubled.values() for fault in node.faults]
        known = {(fault.node, fault.symptom.port) for fault in own if fault.cause == "link_degraded"}
        compared = self.jobs if self.jobs and self._rates_differ() else ()
        slower = {(e.node, e.symptom.port): e for job in compared for e in self._slower_ports(job)}
        down = {(fault.node, fault.symptom.port) for fault in own if fault.cause == "link_down"}
        unlike = (fault for fault in self._ports_down_alone() if (fault.node, fault.symptom.port) not in down)
        return [*own, *(fault for place, fault in slower.items() if place not in known), *unlike]

    def is_settled(self, fault: DeviceFault) -> bool:
        """Return whether other nodes have had the time to report the same fault."""
        if self.hardware.nodes[fault.node].devices.from_files:
            return True
        return (
            len(self.hardware.with_devices) <= 1
            or self.now - fault.known_at >= self.thresholds.settle_seconds + tuning.SAMPLE_SKEW_SECONDS
        )

    def is_silent(self, node: NodeView) -> bool:
        return bool(node.reports) and self.now - node.seen_at > self.thresholds.silent_seconds

    def nodes_of(self, job: JobState) -> dict[NodeView, list[RankView]]:
        """Return the job's ranks by node. A rank on a node whose devices are unknown is left out."""
        return placement_of(job, self.hardware).by_node

    def gpus_of(self, job: JobState, ranks: Collection[int]) -> dict[int, GpuStatus]:
        """Return the GPUs that are read: those of `ranks`, and all others or, in a large job, a sample."""
        return placement_of(job, self.hardware).gpus(job, ranks)

    def ranks_on_node(self, job: JobState, fault: DeviceFault) -> list[RankView]:
        return self.nodes_of(job).get(self.hardware.nodes[fault.node], [])

    def ranks_on_gpu(self, job: JobState, fault: DeviceFault) -> list[RankView]:
        gpu = self.hardware.nodes[fault.node].gpu_of(fault.symptom)
        views = self.ranks_on_node(job, fault)
        if gpu is None and fault.symptom.gpu_uuid:  # only the kernel log knows this GPU
            return [view for view in views if view.identity.gpu_uuid == fault.symptom.gpu_uuid]
        return [view for view in views if gpu and self.hardware.locate(view)[1] is gpu]

    def ports_in_use(self, node: NodeView, views: Collection[RankView]) -> list[PortStatus]:
        """Return the node's ports that these ranks use.

        Those are the ports that NCCL has logged, or else that its settings allow. If some have carried traffic during
        the job, the idle ones are left out.
        """
        choices = {view.fixed.nccl_settings.get("NCCL_IB_HCA", "") for view in views}
        allowed = {
            p.name for choice in choices for p in nccl_settings.chosen_ports({"NCCL_IB_HCA": choice}, node.ports)
        }
        logged = {name for view in views if view.fixed.nccl_log for name in view.fixed.nccl_log.ports}
        ports = [port for port in node.ports if port.name in (logged or allowed)]
        age = max(view.report.age + self.now - view.seen_at for view in views)
        busy = [port for port in ports if port.quiet_seconds is not None and port.quiet_seconds <= age]
        return [port for port in ports if port in busy or port.moved is None] if busy else ports

    @cached_property
    def outbreaks(self) -> list[list[DeviceFault]]:
        """The groups of faults in which many nodes began to show one symptom at about the same time."""
        alike: defaultdict[object, list[DeviceFault]] = defaultdict(list)
        for fault in sorted(self.faults, key=lambda fault: fault.began_at):
            if fault.grade > Grade.NOTE and not (fault.from_start and (fault.is_event or fault.cause in _OLD_DAMAGE)):
                is_link_loss = fault.cause in ("link_down", "link_flap")
                alike["link" if is_link_loss else (fault.cause, fault.grade >= Grade.IMPAIRED)].append(fault)
        enough = max(2, min(self.thresholds.many_nodes, len(self.hardware.with_devices) // 2 + 1))
        return [burst for faults in alike.values() for burst in self._bursts(faults, enough)]

    def outbreak_of(self, fault: DeviceFault) -> list[DeviceFault] | None:
        return self._outbreak_by_id.get(id(fault))

    @cached_property
    def _outbreak_by_id(self) -> dict[int, list[DeviceFault]]:
        return {id(fault): outbreak for outbreak in self.outbreaks for fault in outbreak}

    def _bursts(self, faults: list[DeviceFault], enough: int) -> list[list[DeviceFault]]:
        """Return the bursts in `items`, which are sorted by onset, that span at least `enough` nodes."""
        bursts, start, window = [], 0, self.thresholds.together_seconds
        while start < len(faults):
            end = start
            while end < len(faults) and faults[end].began_at - faults[start].began_at <= window:
                end += 1
            if len({fault.node for fault in faults[start:end]}) < enough:
                start += 1
                continue
            while end < len(faults) and faults[end].began_at - faults[end - 1].began_at <= window:
                end += 1  # it is still spreading
            bursts.append(faults[start:end])
            start = end
        return bursts

    def _ports_down_alone(self) -> Iterator[DeviceFault]:
        """Yield a fault for each port that is down although the same port is up on nearly all other nodes.

        A reboot clears the counters that show that a port was once up, so its own exporter cannot know.
        """
        nodes = [
            node for node in self.hardware.troubled.values() if node.inactive_ports and not node.devices.from_files
        ]
        if not (nodes and self._has_all_nodes):
            return
        down = Counter((port.name, port.model, port.link_layer) for node in nodes for port in node.inactive_ports)
        up: Counter[tuple[str, str, str]] = Counter()
        for rates, count in self.hardware.rate_counts.items():
            up.update({port[:3]: count for port in rates})
        rare = {
            kind
            for kind, count in down.items()
            if up[kind] >= 2 and count <= max(1, up[kind] * tuning.RARE_PORT_DOWN_SHARE)
        }
        for node in nodes if rare else ():
            for port in node.inactive_ports:
                if (kind := (port.name, port.model, port.link_layer)) in rare:
                    detail = f"the same port is active on {up[kind]:,} other nodes"
                    symptom = Symptom(
                        "link_down", Grade.SERIOUS, "is down", detail, None, None, port.pci_bus_id, port.name
                    )
                    began_at = node.first_seen_at
                    yield DeviceFault(node.name, symptom, began_at, node.seen_at, began_at, from_start=True)

    def _rates_differ(self) -> bool:
        """Return whether any one port runs at different rates on different nodes."""
        rates = {port for ports in self.hardware.rate_counts for port in ports}
        return len(rates) > len({port[:-1] for port in rates})

    def _slower_ports(self, job: JobState) -> list[DeviceFault]:
        """Return a fault for each port that is slower than the same port on the job's other nodes.

        A link that came up slow has no better past that its exporter could compare it with.
        """
        by_rates: defaultdict[Rates, list[NodeView]] = defaultdict(list)
        for node in self.nodes_of(job):
            by_rates[node.rates].append(node)
        if len(by_rates) < 2:
            return []
        # Most nodes of a large job are alike. Enough of those to be a clear majority stand for the rest.
        *odd, usual_nodes = sorted(by_rates.values(), key=len)
        compared = {node for own in odd for node in own}
        compared.update(usual_nodes[: _USUAL_NODES + 3 * len(compared)])
        alike: defaultdict[object, list[tuple[NodeView, PortStatus, float]]] = defaultdict(list)
        for node, views in self.nodes_of(job).items():
            for port in self.ports_in_use(node, views) if node in compared else ():
                if port.is_active and port.rate:
                    alike[port.name, port.model, port.link_layer].append((node, port, port.rate))
        found = []
        for ports in alike.values():
            usual = sorted(rate for _, _, rate in ports)[len(ports) // 2]
            for node, port, rate in ports:
                if rate < usual:
                    detail = f"it runs at {gigabits(rate)}, and on the job's other nodes at {gigabits(usual)}"
                    symptom = Symptom("link_degraded", Grade.IMPAIRED, "runs below its rate", detail)
                    symptom = replace(symptom, pci_bus_id=port.pci_bus_id, port=port.name)
                    began_at = min(view.seen_at - view.report.age for view in self.nodes_of(job)[node])
                    found.append(DeviceFault(node.name, symptom, began_at, node.seen_at, began_at, from_start=True))
        return found

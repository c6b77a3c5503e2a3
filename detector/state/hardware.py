"""All that is known about the nodes' devices. Times are on the detector's clock."""

from collections import Counter
from dataclasses import dataclass, replace
from operator import attrgetter
from sys import intern

from stallwatch.devices.status import Devices, GpuStatus, Grade, PortStatus, Symptom
from stallwatch.incident import bare_uuid

from .. import tuning
from .last_heard import LastHeard
from .rank_view import RankView
from .sharing import shared

Rates = frozenset[tuple[str, str, str, float | None]]
"""The name, model, link layer and rate of each active port."""

_NOTABLE_REST_SECONDS = 1.0

_rate_of = attrgetter("name", "model", "link_layer", "rate")


@dataclass(frozen=True)
class DeviceFault:
    """A fault that an exporter reports, with its node and with its times on the detector's clock."""

    node: str
    symptom: Symptom
    began_at: float
    last_at: float
    known_at: float  # when the detector first received it
    times: int = 1
    is_event: bool = False  # it happened, like an Xid, and is not a state that is read again and again
    from_start: bool = False  # it was there at the exporter's first sample, so it may be far older

    @property
    def grade(self) -> Grade:
        return self.symptom.grade

    @property
    def cause(self) -> str:
        return self.symptom.cause

    @property
    def key(self) -> tuple[object, ...]:
        """What identifies the same fault in later reports, and in those of other exporters."""
        symptom = self.symptom
        return (symptom.cause, symptom.phrase, symptom.grade, symptom.gpu_uuid or symptom.device, symptom.pid)


@dataclass(slots=True)
class _ExporterDevices:
    """The latest readings and faults from one exporter of a node."""

    life: str
    devices: Devices
    began_at: float
    seen_at: float
    faults: list[DeviceFault]
    gpus: dict[str, GpuStatus]
    layout: int = -1  # `Hardware.layout` when its GPUs were last assigned to its node


def _by_uuid(gpus: list[GpuStatus]) -> dict[str, GpuStatus]:
    return {intern(bare_uuid(uuid)): gpu for gpu in gpus for uuid in (gpu.uuid, *gpu.slices) if uuid}


class NodeView:
    """The devices and faults of one node, merged from its exporters: the site's, and one for each `run`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.reports: dict[str, _ExporterDevices] = {}
        self.devices = Devices()
        self.gpus: dict[str, GpuStatus] = {}  # by bare UUID, of the card and of its slices
        self.rates: Rates = frozenset()
        self.inactive_ports: list[PortStatus] = []
        self.faults: list[DeviceFault] = []
        self.seen_at = float("-inf")
        self.read_at = float("-inf")  # of its readings. It is before `seen_at` while summaries leave them out
        self.first_seen_at = float("inf")
        self.has_site_exporter = False
        self._inherited: dict[object, DeviceFault] = {}  # of exporters that have gone: their restart repairs nothing

    @property
    def ports(self) -> list[PortStatus]:
        return self.devices.ports

    def update(self, exporter: str, life: str, devices: Devices, gpus: dict[str, GpuStatus], seen_at: float) -> None:
        """Replace what an exporter has reported. A fault that was already known keeps its onset."""
        for name, other in list(self.reports.items()):
            if other.life != life if name == exporter else seen_at - other.seen_at > tuning.REPLACED_EXPORTER_SECONDS:
                self.remove_exporter(name)
        known = {fault.key: fault for fault in self.faults}
        faults = []
        for sent in devices.faults:
            times = (seen_at - sent.age, seen_at - sent.last_age, seen_at)
            fault = DeviceFault(self.name, sent.symptom, *times, sent.times, sent.is_event, sent.from_start)
            if old := known.get(fault.key):
                first = min(old, fault, key=lambda candidate: candidate.began_at)
                fault = replace(
                    fault,
                    began_at=first.began_at,
                    known_at=old.known_at,
                    from_start=old.from_start and (fault.from_start or not fault.is_event),
                )
            faults.append(fault)
        # Keep a port's first loss of its link until its second has settled, or the verdict would have a gap.
        fresh = {
            e.symptom.port
            for e in faults
            if e.cause == "link_flap" and seen_at - e.known_at < tuning.REDISCOVERY_SECONDS
        }
        keys = {fault.key for fault in faults}
        faults += [
            e for e in known.values() if e.cause == "link_flap" and e.symptom.port in fresh and e.key not in keys
        ]
        began_at = self.reports[exporter].began_at if exporter in self.reports else seen_at
        report = self.reports[exporter] = _ExporterDevices(life, devices, began_at, seen_at, faults, gpus)
        self.first_seen_at, self.seen_at = min(self.first_seen_at, seen_at), max(self.seen_at, seen_at)
        self.read_at = max(self.read_at, seen_at)
        if self._inherited:
            self._inherited = {key: fault for key, fault in self._inherited.items() if not self._is_over(fault, report)}
        self._merge()

    def remove_exporter(self, exporter: str) -> None:
        """Drop an exporter's readings. Its fatal faults and dead ports stay until they are seen to be repaired."""
        for fault in self.reports.pop(exporter).faults:
            if fault.grade == Grade.FATAL or (fault.cause, fault.grade) == ("link_down", Grade.IMPAIRED):
                self._inherited[fault.key] = fault
        self._merge()

    def current_readings(self, since: float) -> list[Devices]:
        """Return the readings since `since`, of exporters that have had the time to find existing faults."""
        reports = self.reports.values()
        return [report.devices for report in reports if report.seen_at >= since and not report.devices.is_starting]

    def gpu_of(self, symptom: Symptom) -> GpuStatus | None:
        by_uuid = self.gpus.get(bare_uuid(symptom.gpu_uuid)) if symptom.gpu_uuid else None
        return by_uuid or (None if symptom.port else self.gpu_at(symptom.pci_bus_id))

    def gpu_at(self, address: str | None) -> GpuStatus | None:
        """Return the GPU at a PCI address. Only files need this: live, a GPU with no UUID has never answered."""
        if not (address and self.devices.from_files):
            return None
        return next((gpu for gpu in self.devices.gpus if gpu.pci_bus_id == address), None)

    def _is_over(self, fault: DeviceFault, report: _ExporterDevices) -> bool:
        """Return whether `report` shows that an inherited fault is repaired, or reports that fault itself."""
        devices, symptom = report.devices, fault.symptom
        gpus = [gpu for gpu in devices.gpus if symptom.gpu_uuid in (None, gpu.uuid)]
        if devices.boot != self.devices.boot or any(other.key == fault.key for other in report.faults):
            return True
        if fault.is_event:  # the energy counter of a GPU starts again when that is reset
            before = [self.gpu_of(symptom)] if symptom.device else self.devices.gpus
            joules = {gpu.uuid: gpu.joules for gpu in before if gpu and gpu.joules}
            return any(gpu.joules is not None and gpu.joules < joules.get(gpu.uuid, 0) for gpu in gpus)
        if report.seen_at - report.began_at < tuning.REDISCOVERY_SECONDS:
            return False
        if symptom.port:
            return any(port.name == symptom.port and port.is_active for port in devices.ports)
        return bool(gpus) and all(gpu.is_up for gpu in gpus)

    def _merge(self) -> None:
        reports = sorted(self.reports.values(), key=lambda report: (report.devices.is_site, -report.began_at))
        merged = self._inherited | {fault.key: fault for report in reports for fault in report.faults}
        self.faults, self.has_site_exporter = list(merged.values()), bool(reports) and reports[-1].devices.is_site
        if reports:
            # Always use the same exporter's readings, since each counts a port's traffic from its own start.
            self.devices = max(reversed(reports), key=lambda r: (bool(r.devices.ports), bool(r.devices.gpus))).devices
            self.inactive_ports = [port for port in self.ports if not port.is_active]
            rates = [_rate_of(port) for port in self.ports if port.is_active and port.rate]
            if len(rates) != len(self.rates) or not self.rates.issuperset(rates):
                self.rates = shared(frozenset(rates))
        for report in reports:
            self.gpus |= report.gpus


class Hardware:
    """All known nodes, by name, by exporter and by the UUIDs of their GPUs.

    What each tick asks of all nodes is kept up to date as they report, since a fleet has too many to go through.
    """

    def __init__(self) -> None:
        self.nodes: dict[str, NodeView] = {}
        self.layout = 0
        """A number that changes whenever `locate` may place a rank otherwise."""
        self.troubled: dict[str, NodeView] = {}  # those with a fault, or a port that is not active
        self.with_devices: set[str] = set()  # those with a GPU, a port or a fault
        self.heard = LastHeard()  # the `seen_at` of those with an exporter
        self.rate_counts: Counter[Rates] = Counter()  # of nodes
        self._rates: dict[str, Rates] = {}  # as counted, by node
        self._resting: dict[str, float] = {}  # by node: the longest `resting_seconds` of its GPUs, if notable
        self._unused: set[NodeView] = set()  # they may have neither an exporter nor a fault
        self._node_of_exporter: dict[str, NodeView] = {}
        self._node_of_gpu: dict[str, NodeView] = {}

    @property
    def longest_rest(self) -> float:
        """The longest `resting_seconds` of any GPU."""
        return max(self._resting.values(), default=0.0)

    def update(self, exporter: str, life: str, name: str, devices: Devices, seen_at: float) -> None:
        """Store an exporter's readings of the node `name`. `life` changes when the exporter restarts."""
        uuids = _by_uuid(devices.gpus)
        node = self.nodes.get(name)
        if not devices.is_site and not (node and node.has_site_exporter):
            # A `run` inside a pod knows only the pod's name. Its GPUs show which node that is.
            site_nodes = (home for uuid in uuids if (home := self._node_of_gpu.get(uuid)) and home.has_site_exporter)
            node = next(site_nodes, node)
        node = node or self.nodes.setdefault(name, NodeView(name))
        earlier = self._node_of_exporter.get(exporter, node)
        if earlier is not node and exporter in earlier.reports:
            earlier.reports[exporter].faults = []
            self.remove_exporter(exporter)
        self._node_of_exporter[exporter] = node
        before, was_site = node.reports.get(exporter), node.has_site_exporter
        node.update(exporter, life, devices, uuids, seen_at)
        is_alike = before and before.gpus.keys() == uuids.keys() and was_site == node.has_site_exporter
        self.layout += not is_alike
        if before is None or before.layout != self.layout:
            self._assign_gpus(uuids, node, devices.is_site)
        node.reports[exporter].layout = self.layout
        self.index(node)

    def hear_from(self, exporter: str, seen_at: float) -> None:
        """Note that an exporter has reported no fault, and the same devices as before."""
        if (node := self._node_of_exporter.get(exporter)) and (report := node.reports.get(exporter)):
            report.seen_at = seen_at
            if seen_at > node.seen_at:
                node.seen_at = seen_at
                self.heard.note(node.name, seen_at)

    def set_faults(self, name: str, faults: list[DeviceFault]) -> None:
        """Replace a node's faults until its next report."""
        node = self.nodes[name]
        node.faults = faults
        self.index(node)
        self._unused.add(node)

    def _assign_gpus(self, uuids: dict[str, GpuStatus], node: NodeView, is_site: bool) -> None:
        for uuid in uuids:
            home = self._node_of_gpu.get(uuid)
            if home is not node and (is_site or not (home and home.has_site_exporter)):
                self._node_of_gpu[uuid] = node
                self.layout += 1

    def index(self, node: NodeView) -> None:
        """Bring what is kept of all nodes up to date with a change of this one."""
        name, gpus = node.name, node.devices.gpus
        if node.reports:
            self.heard.note(name, node.seen_at)
        else:
            self.heard.forget(name)
        if node.faults or node.inactive_ports:
            self.troubled[name] = node
        else:
            self.troubled.pop(name, None)
        (self.with_devices.add if node.gpus or node.ports or node.faults else self.with_devices.discard)(name)
        if (counted := self._rates.get(name)) is not node.rates:
            self._rates[name] = node.rates
            self.rate_counts[node.rates] += 1
            self.rate_counts -= Counter([] if counted is None else [counted])
        if (rest := max([gpu.resting_seconds or 0.0 for gpu in gpus], default=0.0)) >= _NOTABLE_REST_SECONDS:
            self._resting[name] = rest
        else:
            self._resting.pop(name, None)

    def remove_exporter(self, exporter: str) -> None:
        node = self._node_of_exporter.pop(exporter, None)
        if node and exporter in node.reports:
            node.remove_exporter(exporter)
            self.layout += 1
            self.index(node)
            self._unused.add(node)

    def forget_unused(self) -> None:
        """Drop the nodes that have neither an exporter nor a fault."""
        unused, self._unused = self._unused, set()
        for node in (node for node in unused if not (node.reports or node.faults)):
            del self.nodes[node.name]
            self._resting.pop(node.name, None)
            self.rate_counts -= Counter([self._rates.pop(node.name)])
            self.troubled.pop(node.name, None)
            self.with_devices.discard(node.name)
            self.layout += 1
            for uuid in node.gpus:
                if self._node_of_gpu.get(uuid) is node:
                    del self._node_of_gpu[uuid]

    def node_name_of_gpu(self, gpu_uuid: str) -> str | None:
        """Return the name of the node that has this GPU, if an exporter still reports that node."""
        node = self._node_of_gpu.get(bare_uuid(gpu_uuid))
        return node.name if node and node.reports else None

    def of_exporter(self, exporter: str) -> NodeView | None:
        return self._node_of_exporter.get(exporter)

    def locate(self, view: RankView) -> tuple[NodeView | None, GpuStatus | None]:
        """Return a rank's node and GPU, as far as they are known.

        The GPU is matched by UUID, since CUDA and NVML number GPUs differently. A rank that a node's own exporter
        reports is on that node, whatever GPU it names.
        """
        uuid, named = bare_uuid(view.identity.gpu_uuid or ""), self.nodes.get(view.node)
        is_there = named and named.reports and (uuid in named.gpus or view.exporter == named.name)
        node = named if is_there else self._node_of_gpu.get(uuid, named)
        return node, (node.gpus.get(uuid) or node.gpu_at(view.identity.pci_bus_id)) if node else None

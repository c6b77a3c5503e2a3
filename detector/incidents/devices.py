"""Opens and resolves incidents about devices. A fault that a job's verdict already names gets no second incident."""

from collections.abc import Sequence

from msgspec.structs import replace

from stallwatch.devices.status import GpuStatus
from stallwatch.incident import Culprit, bare_uuid
from stallwatch.text import format

from .. import tuning
from ..analysis.devices.faults import NodeFinding
from ..state.attempt import Attempt
from ..state.cluster import ClusterState
from .tracked import UNWATCHED, FaultScope, TrackedIncident, fault_scopes_of
from .tracker import IncidentTracker

_STAYS_OPEN = "; this stays open until the device is seen healthy, or is dismissed"


def update_device_incidents(
    tracker: IncidentTracker, found: list[NodeFinding], attempts: Sequence[Attempt], cluster: ClusterState
) -> None:
    """Bring the incidents about devices in line with this tick's findings."""
    about_devices = [(tracked, scopes) for tracked in tracker.all() if (scopes := tracked.fault_scopes)]
    for item in found:
        finding = item.finding
        scopes = fault_scopes_of(finding.cause, finding.culprits) or frozenset(
            (node.name, UNWATCHED) for node in item.nodes
        )
        related = [tracked for tracked, theirs in about_devices if theirs & scopes and _covers(tracked, item)]
        still_open = sorted(
            (tracked for tracked in related if tracked.is_open), key=lambda tracked: tracked.attempt is None
        )
        tracked = still_open[0] if still_open else _incident_to_open(tracker, item, related, cluster.now)
        if tracked is None:
            continue
        for other in still_open[1:]:
            if other.attempt is None and other.incident.kind == finding.kind:
                tracker.merge(other, tracked, cluster.now)
            elif other.attempt is None:
                other.found_at = cluster.now
        if tracked.attempt is not None:
            continue
        is_jobs_verdict = tracked.incident.kind != finding.kind or (finding.kind == "hang" and tracked.incident.job)
        if is_jobs_verdict and tracked.awaits_its_job(cluster.now):
            continue
        is_outdated = item.is_fatal and (finding.action == "evict") != (tracked.incident.action == "evict")
        if is_jobs_verdict and tracked.job_has_ended and not is_outdated:
            if finding.urgency:
                tracked.found_at = cluster.now  # the job's verdict stays until the repair
                # This lets a later `run` on the node report the incident.
                tracked.exporters |= {name for node in item.nodes for name in node.reports}
        elif not is_jobs_verdict or item.is_fatal or (item.is_current and item.is_due and finding.urgency):
            _record(tracker, tracked, item, next((a for a in attempts if a.job is item.job), None), cluster.now)
    for tracked, scopes in about_devices:
        if tracked.is_open and tracked.attempt is None:
            _resolve_if_healed(tracker, tracked, scopes, cluster)


def _covers(tracked: TrackedIncident, item: NodeFinding) -> bool:
    """Return whether the incident covers this fault. One about a slow link does not cover a broken GPU."""
    incident = tracked.incident
    is_same = incident.cause == item.finding.cause or incident.kind == "device_fault"
    return is_same or not item.is_fatal or incident.action == "evict"


def _incident_to_open(
    tracker: IncidentTracker, item: NodeFinding, resolved: list[TrackedIncident], now: float
) -> TrackedIncident | None:
    """Return a resolved incident to reopen, a new one, or None if the fault is too new or already reported."""
    is_reported = (
        not item.is_fatal and not item.is_current and any(tracked.found_at >= item.last_at for tracked in resolved)
    )
    if is_reported or not item.is_due:
        return None
    finding = item.finding
    for tracked in reversed(resolved):
        incident = tracked.incident
        if (incident.kind, incident.cause, incident.severity) == (finding.kind, finding.cause, finding.severity):
            tracked.occurrences += 1
            return tracked
    return tracker.create(finding, None, (finding.kind, ""), now)


def _record(
    tracker: IncidentTracker, tracked: TrackedIncident, item: NodeFinding, attempt: Attempt | None, now: float
) -> None:
    """Make the finding the incident's verdict. `attempt` is the job on the device, if there is one."""
    tracked.found_at, tracked.seeks_attempt = now, False
    tracked.exporters |= {name for node in item.nodes for name in node.reports} | (
        attempt.exporters if attempt else set()
    )
    times = [f"This has happened {tracked.occurrences} times."] if tracked.occurrences > 1 else []
    subject = format.names([node.name for node in item.nodes], 2)
    new = tracked.with_verdict(item.finding, subject, item.finding.impact, [*times, *tracked.notes], [])
    if attempt:
        new = replace(new, job=attempt.job.name, name=attempt.job.display_name, labels=attempt.job.labels)
    elif tracked.incident.job and tracked.incident.cause == new.cause:
        # The job has gone, but which of its ranks used the GPU is still worth knowing.
        ranks = {culprit.gpu_uuid: culprit.rank for culprit in tracked.incident.culprits}
        new = replace(new, culprits=[replace(culprit, rank=ranks.get(culprit.gpu_uuid)) for culprit in new.culprits])
    tracker.revise(tracked, new, now)


def _resolve_if_healed(
    tracker: IncidentTracker, tracked: TrackedIncident, scopes: frozenset[FaultScope], cluster: ClusterState
) -> None:
    """Resolve an incident whose fault is no longer reported, provided that the device is being read."""
    incident, nodes = tracked.incident, cluster.hardware.nodes
    if tracked.blames_device:
        places = incident.culprits
    else:  # an incident about idle GPUs lists exporters, and that of a `run` is not a node
        places = [Culprit(node=name) for name, _ in scopes if name in nodes or not name.startswith("run-")]
    reasons = (_why_unseen(place, incident.cause, cluster) for place in places if place.node)
    if reason := next(filter(None, reasons), None):
        tracked.unseen_at = cluster.now
    elif cluster.now - max(tracked.found_at, tracked.unseen_at) > tuning.DEVICE_CLEAR_SECONDS:
        tracker.resolve(tracked, cluster.now)
    spots = [spot for spot in incident.blind_spots if spot != incident.unconfirmed]
    has_waited = cluster.now >= tracked.found_at  # a restarted detector first gives its exporters time to report
    unconfirmed = f"{reason}{_STAYS_OPEN}" if reason and has_waited else None
    spots += filter(None, [unconfirmed])
    tracker.revise(tracked, replace(tracked.incident, blind_spots=spots, unconfirmed=unconfirmed), cluster.now)


def _why_unseen(culprit: Culprit, cause: str, cluster: ClusterState) -> str | None:
    """Return why the culprit's device cannot be confirmed healthy, or None if it is being read."""
    node = cluster.hardware.nodes.get(culprit.node or "")
    readings = node.current_readings(cluster.now - cluster.thresholds.silent_seconds) if node else []
    if not readings:
        return f"no report from the exporter of {culprit.node}"
    if culprit.port:
        ports = (port for devices in readings for port in devices.ports)
        is_seen = any(port.is_active and culprit.port in (port.name, port.pci_bus_id) for port in ports)
        return None if is_seen else f"port {culprit.port} of {culprit.node} is not seen active"
    gpus = [gpu for devices in readings for gpu in devices.gpus]
    if culprit.gpu_uuid:  # a replacement card counts too, by its PCI address
        is_seen = any(gpu.is_up and _is_in_place_of(gpu, culprit) for gpu in gpus)
    else:
        is_seen = all(gpu.is_up for gpu in gpus) and bool(gpus or cause != "ecc")
    return None if is_seen else f"the GPU of {culprit.node} is not read"


def _is_in_place_of(gpu: GpuStatus, culprit: Culprit) -> bool:
    uuids = {bare_uuid(uuid) for uuid in (gpu.uuid, *gpu.slices) if uuid}
    return bare_uuid(culprit.gpu_uuid or "") in uuids or bool(gpu.pci_bus_id and gpu.pci_bus_id == culprit.pci_bus_id)

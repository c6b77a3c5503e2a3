"""Which jobs the detector monitors, and what it cannot see."""

from stallwatch.protocol.batch import run_of
from stallwatch.protocol.overview import Status
from stallwatch.protocol.replies import RunStatus

from ..analysis.devices.faults import unwatched_gpus
from ..incidents.tracker import IncidentTracker
from ..jobs.outline import job_blind_spots, job_status
from ..pipeline import Pipeline


def monitoring_status(pipeline: Pipeline, now: float, run: str | None = None) -> Status:
    """Return the jobs and the blind spots of the whole fleet, or of one `run`."""
    registry, silent_seconds = pipeline.registry, pipeline.thresholds.silent_seconds
    jobs, spots = [], registry.exporters.blind_spots(now, silent_seconds, run)
    if not (registry.exporters or registry.exporters.missing_nodes) and run is None:
        spots.append("no exporter reports to this detector")
    for attempt in registry.all_attempts:
        if attempt.job.ranks and (run is None or run in map(run_of, attempt.exporters)):
            jobs.append(job_status(attempt, now, silent_seconds))
            own = [*job_blind_spots(attempt, registry.hardware, now, silent_seconds), pipeline.error_of(attempt)]
            spots += [f"{attempt.job.name}: {spot}" for spot in own if spot]
    if run is None:
        for node, gpus in unwatched_gpus(pipeline.cluster_state(now)).items():
            indices = ", ".join(str(gpu.index) for gpu in gpus)
            spots.append(f"{node.name}: the processes on GPU {indices} have no hooks, so their ranks are not monitored")
    return Status(jobs, [*spots, *filter(None, [pipeline.error_of(None)])])


def stalls_of(tracker: IncidentTracker, exporter: str) -> RunStatus:
    """Return the incidents that hold up this exporter's jobs now, and whether one of those is in a restart loop."""
    stalls = [
        (tracked.incident, tracked.attempt)
        for tracked in tracker.open()
        if tracked.attempt and tracked.topic == "stall" and exporter in tracked.attempt.exporters
    ]
    views = (view for _, attempt in stalls for view in attempt.job.ranks.values())
    return RunStatus(
        stopped=[incident.id for incident, attempt in stalls if not attempt.is_over],
        is_looping=any(attempt.is_looping for _, attempt in stalls),
        stopped_rings=[view.ring for view in views if view.exporter == exporter],
    )

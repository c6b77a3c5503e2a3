"""Which jobs the detector monitors, and what it cannot see."""

from stallwatch.protocol.batch import run_of
from stallwatch.protocol.overview import JobStatus, Status
from stallwatch.protocol.replies import RunStatus
from stallwatch.text import format

from ..analysis.devices.faults import unwatched_gpus
from ..incidents.tracker import IncidentTracker
from ..pipeline import Pipeline
from ..state.placement import placement_of
from ..state.registry import Attempt

_START_UP_SECONDS = 10.0  # for all the ranks of a new job to be reported


def monitoring_status(pipeline: Pipeline, now: float, run: str | None = None) -> Status:
    """Return the jobs and the blind spots of the whole fleet, or of one `run`."""
    registry, silent_seconds = pipeline.registry, pipeline.thresholds.silent_seconds
    jobs, spots = [], registry.blind_spots(now, silent_seconds, run)
    if not (registry.exporters or registry.missing_nodes) and run is None:
        spots.append("no exporter reports to this detector")
    for attempt in registry.attempts:
        if attempt.job.ranks and (run is None or run in map(run_of, attempt.exporters)):
            jobs.append(_job_status(attempt, now, silent_seconds))
            spots += [f"{attempt.job.name}: {spot}" for spot in _blind_spots_of(attempt, pipeline, now)]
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


def _job_status(attempt: Attempt, now: float, silent_seconds: float) -> JobStatus:
    job, views = attempt.job, attempt.job.ranks.values()
    watched = job.world_size - len(job.unseen_ranks(now, silent_seconds))
    step = max(view.report.activity.step for view in job.leading_views())
    living = (view for view in views if view.gone_at is None and view.fixed.recording)
    is_seen = any(not job.is_silent(view, now, silent_seconds) for view in living)
    unchecked = sum(bool(view.fixed.numerics and view.fixed.numerics.is_off) for view in views)
    return JobStatus(
        job.name,
        job.world_size,
        watched,
        step,
        "ended" if attempt.is_over else "running" if is_seen else "blind",
        unchecked,
    )


def _blind_spots_of(attempt: Attempt, pipeline: Pipeline, now: float) -> list[str]:
    job, spots = attempt.job, []
    is_starting = len(job.ranks) < job.world_size and now - attempt.began_at < _START_UP_SECONDS
    if not (is_starting or attempt.is_over):
        spots += job.blind_spots(now, pipeline.thresholds.silent_seconds)
        if unread := placement_of(job, pipeline.registry.hardware).unread:
            spots.append(f"no GPU is read for {format.ranks(unread)}")
    return [*spots, *filter(None, [pipeline.error_of(attempt)])]

"""What the API, `top` and the explorer show of one job, whichever detector analyses it."""

import heapq

import numpy as np

from stallwatch.config.thresholds import Thresholds
from stallwatch.protocol.overview import JobPhase, JobRow, JobStatus, LateRank
from stallwatch.text import format

from ..analysis.slow.peer_groups import peer_groups_of
from ..state.attempt import Attempt
from ..state.hardware import Hardware
from ..state.job import JobState
from ..state.placement import placement_of
from ..state.remote import RemoteAttempt

_SLOWEST_RANKS = 3
_RECENT_STEPS = 16
_NOTABLE_RATIO = 0.02  # of a step
_START_UP_SECONDS = 10.0  # for all the ranks of a new job to be reported


def job_status(attempt: Attempt, now: float, silent_seconds: float) -> JobStatus:
    if isinstance(attempt, RemoteAttempt):
        return attempt.outline.status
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


def job_blind_spots(attempt: Attempt, hardware: Hardware, now: float, silent_seconds: float) -> list[str]:
    if isinstance(attempt, RemoteAttempt):
        return attempt.outline.blind_spots
    job = attempt.job
    if attempt.is_over or (len(job.ranks) < job.world_size and now - attempt.began_at < _START_UP_SECONDS):
        return []
    unread = placement_of(job, hardware).unread
    return job.blind_spots(now, silent_seconds) + ([f"no GPU is read for {format.ranks(unread)}"] if unread else [])


def unseen_count(attempt: Attempt, now: float, silent_seconds: float) -> int:
    if isinstance(attempt, RemoteAttempt):
        return attempt.job.world_size - attempt.outline.status.watched_ranks
    return len(attempt.job.unseen_ranks(now, silent_seconds))


def replica_counts(attempt: Attempt) -> tuple[int, int]:
    """Return how often the job's replicas were compared, and how many ranks differ."""
    if isinstance(attempt, RemoteAttempt):
        return attempt.outline.comparisons, attempt.outline.odd_replicas
    return attempt.job.replicas.compared, len(attempt.job.replicas.odd_ranks)


def job_row(attempt: Attempt, run_id: str, now: float, thresholds: Thresholds) -> JobRow:
    if isinstance(attempt, RemoteAttempt):
        return attempt.outline.row
    job, views = attempt.job, attempt.job.leading_views()
    watched = job.world_size - len(job.unseen_ranks(now, thresholds.silent_seconds))
    idle = min(view.activity.idle_seconds for view in views)
    step_seconds = job.history.usual_step_seconds
    states: dict[JobPhase, bool] = {
        "ended": attempt.is_over,
        "stalled": attempt.failure is not None,
        "blind": watched < job.world_size,
        "starting": all(view.activity.starting_up for view in views),
    }
    is_still = idle > max(thresholds.stuck_seconds, thresholds.gap_multiple * job.normal_gap())
    state = next((name for name, holds in states.items() if holds), "stalled" if is_still else "running")
    slowest = _slowest_ranks(job, step_seconds) if step_seconds and state == "running" else []
    step = max(view.report.activity.step for view in views)
    sizes, user = (job.world_size, watched), job.labels.get("user", "")
    return JobRow(job.name, user, state, *sizes, step, step_seconds, idle, slowest, job.display_name, run_id)


def _slowest_ranks(job: JobState, step_seconds: float) -> list[LateRank]:
    """Return the few ranks whose recent compute time is furthest above the median of their peers."""
    if (recent := job.history.recent()) is None:
        return []
    compute = recent.select(slice(-_RECENT_STEPS, None)).own
    with np.errstate(invalid="ignore"):
        means = np.nansum(compute, axis=0) / np.isfinite(compute).sum(axis=0)
    late: list[tuple[float, int]] = []
    for peers in peer_groups_of(job).members:
        ranks = np.array(peers)[np.isfinite(means[peers])]
        if len(ranks):
            excess = means[ranks] - np.quantile(means[ranks], 0.5, method="lower")
            is_notable = excess > _NOTABLE_RATIO * step_seconds
            late += zip(excess[is_notable].tolist(), ranks[is_notable].tolist(), strict=True)
    return [LateRank(rank, job.ranks[rank].node, seconds) for seconds, rank in heapq.nlargest(_SLOWEST_RANKS, late)]

"""Describes an attempt to the leader, and makes the leader's copy of it."""

from msgspec.structs import replace

from stallwatch.protocol.batch import RankReport

from ...jobs.outline import job_blind_spots, job_row, job_status, replica_counts
from ...pipeline import Pipeline
from ...remediation.cluster_view_builder import job_summary
from ...state.attempt import Attempt
from ...state.job import JobState
from ...state.rank_view import RankView
from ...state.remote import JobOutline, RemoteAttempt
from ...state.sharing import shared_identity, shared_texts
from .messages import JobDigest


def digest_of(attempt: Attempt, pipeline: Pipeline, run_id: str, with_ranks: bool, now: float) -> JobDigest:
    hardware, thresholds = pipeline.registry.hardware, pipeline.thresholds
    spots = [*job_blind_spots(attempt, hardware, now, thresholds.silent_seconds), pipeline.error_of(attempt)]
    outline = JobOutline(
        job_status(attempt, now, thresholds.silent_seconds),
        job_row(attempt, run_id, now, thresholds),
        list(filter(None, spots)),
        *replica_counts(attempt),
        attempt.has_compared_replicas,
        attempt.has_steps,
    )
    summary = job_summary(attempt, hardware, now, thresholds)
    ranks = [(view.exporter, _place_of(view.report)) for view in attempt.job.ranks.values()] if with_ranks else None
    return JobDigest(
        attempt.launch, now - attempt.began_at, attempt.failure, attempt.is_looping, outline, summary, ranks
    )


def _place_of(report: RankReport) -> RankReport:
    """Return the parts of a report that say which devices the rank uses."""
    return RankReport(
        report.ring,
        report.identity,
        report.age,
        ending=report.ending,
        recording=report.recording,
        nccl_settings=report.nccl_settings,
        nccl_log=report.nccl_log,
    )


def remote_attempt(digest: JobDigest, owner: str, now: float) -> RemoteAttempt:
    """Return the copy of an attempt whose digest has its ranks."""
    job = JobState(digest.summary.name, digest.summary.world_size)
    attempt = RemoteAttempt(digest.launch, job, now - digest.age, owner=owner, reported=digest.outline)
    update_remote(attempt, digest, now)
    return attempt


def update_remote(attempt: RemoteAttempt, digest: JobDigest, now: float) -> None:
    attempt.reported, attempt.failure, attempt.is_looping = digest.outline, digest.failure, digest.is_looping
    if digest.ranks is None:
        return
    job, attempt.exporters = attempt.job, {exporter for exporter, _ in digest.ranks}
    for rank in list(job.ranks):
        job.remove_view(rank)
    for exporter, sent in digest.ranks:
        identity, settings = shared_identity(sent.identity), shared_texts(sent.nccl_settings)
        view = RankView(replace(sent, identity=identity, nccl_settings=settings), now)
        view.exporter = exporter
        job.add_view(view)

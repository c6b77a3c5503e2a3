"""Finds a live job's wrong numbers, and the GPU fault behind them if there is one."""

from dataclasses import replace

from stallwatch.devices.status import Grade
from stallwatch.incident import FAULT_FAMILIES
from stallwatch.protocol.numerics import Numerics
from stallwatch.text import format

from ...state.cluster import ClusterState
from ...state.job import JobState
from ...state.replicas import ReplicaDifference
from ..devices import describe
from ..finding import Finding
from .divergence import describe_divergence, first_difference, statement, suspects_of
from .first_nan import describe_first_nan
from .origin import NanOrigin, find_origin


def numerics_of(job: JobState) -> dict[int, Numerics]:
    return {rank: numerics for rank, view in job.ranks.items() if (numerics := view.state.numerics)}


def is_spoiled(job: JobState) -> bool:
    """Return whether the job's present state is known to be useless, so that it cannot be saved."""
    has_no_majority = any(not found.has_majority and suspects_of(found) for found in job.replicas.differences.values())
    return has_no_majority or any(item.is_faulty for item in numerics_of(job).values())


def find_corruption(job: JobState, cluster: ClusterState) -> Finding | None:
    """Return one finding for the job's wrong numbers. Replicas that differ and the NaNs that follow are one."""
    views, now = job.unsteady_views(), cluster.now
    difference, finding = first_difference(job), None
    if any((item := view.state.numerics) and (item.is_faulty or item.self_test == "failed") for view in views):
        reports = numerics_of(job)
        origin = find_origin(reports, job.world_size)
        if origin and not _awaits_ranks(origin, job, cluster):
            finding = describe_first_nan(origin, reports, job, now)
            finding = _after_difference(finding, difference, job, now) if difference else finding
        finding = finding or _find_wrong_answer(reports, job)
    if difference and not finding:
        finding = describe_divergence(difference, job, now)
    return finding and describe.with_addresses(_explained(finding, job, cluster), job, cluster)


def _awaits_ranks(origin: NanOrigin, job: JobState, cluster: ClusterState) -> bool:
    """Return whether a report is still due from a rank that may have had a NaN earlier."""
    if job.is_reconnecting and not job.is_closed:
        return bool(origin.unchecked)
    views = (job.ranks.get(rank) for rank in origin.unchecked)
    is_due = any(
        view and view.gone_at is None and view.report.numerics and not view.report.numerics.is_off for view in views
    )
    return is_due and not job.is_closed and origin.first.age < cluster.thresholds.silent_seconds


def _after_difference(finding: Finding, difference: ReplicaDifference, job: JobState, now: float) -> Finding:
    """Return the verdict on NaNs with the replica that was wrong before them as its culprit."""
    assert finding.first_step is not None
    if difference.equal_step >= finding.first_step:  # the NaNs made them differ
        return finding
    earlier = describe_divergence(difference, job, now)
    evidence = [line for line in finding.evidence if line != finding.lost_work]
    return replace(
        earlier,
        cause=finding.cause,
        headline=f"{earlier.headline}, and NaNs followed in step {finding.first_step:,}",
        impact=finding.impact,
        lasted_seconds=finding.lasted_seconds,
        lost_share=finding.lost_share,
        culprits=earlier.culprits if difference.has_majority else finding.culprits or earlier.culprits,
        evidence=[statement(difference), *evidence, earlier.lost_work or ""],
    )


def _find_wrong_answer(reports: dict[int, Numerics], job: JobState) -> Finding | None:
    """Return a finding if a few ranks fail the self-test that most pass. If all fail, they are not monitored."""
    failed = sorted(rank for rank, item in reports.items() if item.self_test == "failed")
    if not failed or 2 * (len(reports) - len(failed)) <= job.world_size:
        return None
    return Finding(
        kind="corruption",
        cause="unknown",
        owner="unknown",
        severity="page",
        headline=format.ranks_do(failed, "computes wrongly", "compute wrongly"),
        impact="its gradients reach all ranks",
        lasted_seconds=0.0,
        culprits=[job.culprit(rank) for rank in failed],
        evidence=[
            f"The norm or the checksum of a known tensor came out wrong on {format.ranks(failed)}, and not on others."
        ],
        next_steps=["Start the job again without that GPU, and test it: dcgmi diag -r 3"],
        lost_share=0.0,
    )


def _explained(finding: Finding, job: JobState, cluster: ClusterState) -> Finding:
    """Return the finding with a fault as its cause that a suspect's GPU has asserted at about that time."""
    if finding.owner == "job" or not finding.ranks:
        return finding
    onset, window = cluster.now - finding.lasted_seconds, cluster.thresholds.evidence_seconds
    if finding.cause == "replica_divergence" and (difference := first_difference(job)):
        latest = difference.found_at + window
    else:
        latest = onset + window
    faults = describe.ordered(
        fault
        for fault in cluster.faults
        if FAULT_FAMILIES.get(fault.cause) == "gpu" and fault.grade >= Grade.SERIOUS and cluster.is_settled(fault)
        if not fault.from_start and fault.last_at >= onset - window and fault.began_at <= latest
        if fault.is_event or fault.grade == Grade.FATAL
        if finding.ranks & {view.rank for view in cluster.ranks_on_gpu(job, fault)}
    )
    if not faults:
        return finding
    named = replace(finding, culprits=describe.culprits(faults, cluster, job))
    action = "evict" if describe.is_reason_to_evict(faults[0]) else finding.action
    subject = format.ranks_do(named.ranks, "computes wrongly: ", "compute wrongly: ")
    blamed = describe.blame(named, faults, cluster, action, onset, subject)
    return replace(blamed, next_steps=[*finding.next_steps[:1], *blamed.next_steps])

"""Finds the device behind a hang or a crash."""

import re
from dataclasses import replace

from msgspec.structs import replace as replace_fields

from stallwatch.devices import xids
from stallwatch.devices.status import Grade
from stallwatch.text import format

from ...state.cluster import ClusterState
from ...state.hardware import DeviceFault
from ...state.job import JobState, shortened
from ...state.rank_view import RankView
from .. import advice
from ..finding import Finding
from . import describe, links
from .partition import find_partition

_DEVICE_ERROR = re.compile(r"CUDA|CUBLAS|CUDNN|NVLink|\bECC\b", re.IGNORECASE)
_MAY_BE_THE_DEVICE = ("unknown", "process_died")
_REPORTED_BY_CUDA = ("ecc", "nvlink", "gpu_lost", "gpu_setup")
_NOTHING_RUNS = ("gpu_lost", "driver_hung")  # no job goes on with these, so their age does not matter


def fatal_faults(job: JobState, cluster: ClusterState) -> list[DeviceFault]:
    """Return the fatal faults on the GPUs or nodes of the job's ranks."""
    return [fault for fault in cluster.faults if fault.grade == Grade.FATAL and affected_ranks(fault, job, cluster)]


def explain_stall(finding: Finding, job: JobState, cluster: ClusterState) -> Finding:
    """Return the hang or crash with the GPU or network fault that explains it, if there is one."""
    ended = [view.ended_at for view in job.ended_views() if view.ended_at is not None and finding.while_ending]
    onset = min([cluster.now, *ended]) - (finding.lasted_seconds if finding.kind == "hang" else 0.0)
    is_unexplained = _is_unexplained(finding, job)
    faults = [fault for fault in cluster.faults if cluster.is_settled(fault) or finding.while_ending]
    if found := describe.ordered(
        fault for fault in faults if _fits(fault, finding, job, cluster, onset, is_unexplained)
    ):
        return _by_gpu(finding, found, job, cluster, onset)
    is_communicating = any(view.frontier.wait or view.frontier.failed for view in job.ranks.values())
    if (
        is_unexplained
        and (is_communicating or not job.has_processes)
        and (explained := _by_network(finding, job, cluster, faults, onset))
    ):
        return explained
    finding = _with_kernel_lines(finding, job, cluster, onset)
    return describe.with_coverage(finding, job, cluster) if finding.cause in _MAY_BE_THE_DEVICE else finding


def _is_unexplained(finding: Finding, job: JobState) -> bool:
    """Return whether no rank's own state explains it: any blamed ranks are inside an operation like the rest."""
    views = (job.ranks.get(rank) for rank in finding.ranks)
    return finding.cause == "unknown" and all(view and view.frontier.wait for view in views)


def affected_ranks(fault: DeviceFault, job: JobState, cluster: ClusterState) -> list[RankView]:
    """Return the ranks on the faulty GPU, or on its node if the fault affects all GPUs there."""
    if fault.symptom.port:
        return []
    is_whole_node = not fault.symptom.device or fault.cause == "driver_hung"
    if is_whole_node:
        return cluster.ranks_on_node(job, fault)
    views = cluster.ranks_on_gpu(job, fault)
    if not job.has_devices and not views:  # a log may give a rank's host and not its GPU
        return [view for view in cluster.ranks_on_node(job, fault) if cluster.hardware.locate(view)[1] is None]
    return views


def _may_be_the_device(finding: Finding, job: JobState) -> bool:
    """Return whether a device's fault could produce the cause that the ranks show."""
    raised = [view.ending.raised for rank in finding.ranks if (view := job.ranks.get(rank)) and view.ending]
    is_device_error = finding.cause == "exception" and any(r and _DEVICE_ERROR.search(r.message) for r in raised)
    return is_device_error or finding.cause in (*_REPORTED_BY_CUDA, *_MAY_BE_THE_DEVICE)


def _fits(
    fault: DeviceFault, finding: Finding, job: JobState, cluster: ClusterState, onset: float, is_unexplained: bool
) -> bool:
    """Return whether this fault, by its grade, time and place, can have caused the stall."""
    affected = {view.rank for view in affected_ranks(fault, job, cluster)}
    if fault.grade < Grade.SERIOUS or not affected:
        return False
    may_be = _may_be_the_device(finding, job)
    is_of_unknown_age = fault.from_start and (job.has_durations or not fault.is_event)
    happened_at = float("-inf") if is_of_unknown_age else fault.last_at if fault.is_event else fault.began_at
    is_fresh = happened_at >= onset - cluster.thresholds.evidence_seconds
    if not job.has_durations:  # nothing shows that it came just before, so it explains only what is unexplained
        is_of_the_time = is_fresh if fault.is_event else fault.grade == Grade.FATAL
        return is_of_the_time and may_be and ((is_unexplained and not finding.ranks) or bool(affected & finding.ranks))
    if fault.grade == Grade.FATAL:
        # A job that went on for long after a fault, and then stalled in its own code, has a second problem.
        can_stall_it = is_fresh or may_be or fault.cause in _NOTHING_RUNS
    else:
        can_stall_it = is_fresh and may_be if fault.cause == "nvlink" else is_fresh and fault.is_event
    # A GPU that fails takes down its NVLink neighbours, and one of those may be the first to die.
    neighbours = {view.rank for view in cluster.ranks_on_node(job, fault)} if may_be and is_fresh else affected
    return can_stall_it and (is_unexplained or bool(neighbours & finding.ranks))


def _by_gpu(finding: Finding, found: list[DeviceFault], job: JobState, cluster: ClusterState, onset: float) -> Finding:
    """Return the finding with the gravest of the faults `found` as its cause, and their GPUs as its culprits."""
    found = [fault for fault in found if fault.grade == found[0].grade]
    places = {(fault.node, fault.symptom.device) for fault in found}
    related = [fault for fault in cluster.faults if (fault.node, fault.symptom.device) in places and fault not in found]
    culprits = describe.culprits(found, cluster, job, finding.culprits)
    if all(culprit.rank is None for culprit in culprits):  # the fault is the whole node's
        affected = {view.rank: fault.node for fault in found for view in affected_ranks(fault, job, cluster)}
        named = [replace_fields(c, node=affected[c.rank]) for c in finding.culprits if c.rank in affected]
        if not job.has_devices:
            named = [replace_fields(culprits[0], rank=c.rank, node=c.node, location=c.location) for c in named]
        culprits = named or culprits
    ranks = [culprit.rank for culprit in culprits if culprit.rank is not None]
    verbs = ("blocks the job", "block the job") if finding.kind == "hang" else ("failed", "failed")
    subject = f"{format.ranks_do(ranks, *verbs)}: " if ranks else ""
    if not job.has_devices and finding.kind == "hang" and (rest := finding.ranks.difference(ranks)):
        # Their hosts' logs may simply be missing.
        culprits += [culprit for culprit in finding.culprits if culprit.rank in rest]
        line = f"The files show no device fault for {format.ranks(rest)}, which the job also waits for."
        finding = replace(finding, evidence=[*finding.evidence, line])
    finding = replace(_proven(finding), culprits=culprits)
    action = "evict" if describe.is_reason_to_evict(found[0]) else finding.action
    return describe.blame(finding, [*found, *describe.ordered(related)], cluster, action, onset, subject)


def _proven(finding: Finding) -> Finding:
    """Return a hang as a page. Once its cause is known, there is no reason to wait."""
    if finding.kind != "hang":
        return finding
    return replace(finding, severity="page", action=finding.action if finding.while_ending else "restart")


def _by_network(
    finding: Finding, job: JobState, cluster: ClusterState, faults: list[DeviceFault], onset: float
) -> Finding | None:
    """Return the finding with a port, a partition or NCCL's logged errors as its cause, or None."""
    paged = _proven(finding)
    suspects = links.suspects(finding, job, cluster, faults, onset)
    if suspects and suspects[0].grade > Grade.NOTE:
        return links.blame(paged, suspects, job, cluster, "evict", onset)
    if partition := find_partition(paged, job, cluster):
        return partition
    if suspects and not finding.rests_on_silence:  # the peers of a lost node retransmit
        return links.blame(paged, suspects, job, cluster, "evict", onset)
    errors = [
        f"NCCL on {view.node} logged {error.text}."
        for view in job.ranks.values()
        if view.fixed.nccl_log
        for error in view.fixed.nccl_log.errors
        if view.seen_at - error.age >= onset - cluster.thresholds.evidence_seconds
    ]
    if not errors or not job.has_devices:  # for files, the errors' signatures say more
        return None
    if finding.rests_on_silence:
        return describe.with_coverage(replace(paged, evidence=[*finding.evidence, *shortened(errors)]), job, cluster)
    note = "The node that logs such an error may be the victim, and no port shows a fault, so no node is blamed."
    logged = replace(paged, culprits=[], evidence=[*shortened(errors), note, *finding.evidence])
    if not job.unseen_ranks(cluster.now, cluster.thresholds.silent_seconds):  # else the peer may simply be dead
        logged = replace(logged, cause="link_errors", owner="infrastructure", headline="RDMA transfers fail")
    return describe.with_coverage(logged, job, cluster)


def _with_kernel_lines(finding: Finding, job: JobState, cluster: ClusterState, onset: float) -> Finding:
    """Add what the kernel log shows about the job's own faults: a kill for memory, or an application's Xid."""
    for fault in cluster.faults:
        if fault.last_at < onset - cluster.thresholds.evidence_seconds:
            continue
        if fault.cause == "out_of_memory" and finding.cause == "process_died":
            for view in cluster.ranks_on_node(job, fault):
                if view.rank in finding.ranks and view.fixed.pid == fault.symptom.pid:
                    finding = replace(
                        finding,
                        cause="out_of_memory",
                        owner="job",
                        headline=f"rank {view.rank} was killed for lack of memory",
                        evidence=[*finding.evidence, f"The kernel logged {fault.symptom.detail}."],
                        next_steps=[*advice.next_steps("out_of_memory"), *finding.next_steps[1:]],
                    )
        elif fault.cause == xids.APPLICATION and finding.ranks & {v.rank for v in cluster.ranks_on_gpu(job, fault)}:
            line = f"{describe.statement(fault)}. The application caused that, not a fault of the GPU."
            finding = replace(finding, evidence=[*finding.evidence, line])
    return finding

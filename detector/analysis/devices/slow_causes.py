"""Finds the device behind slowness. A software cause rules it out, because a GPU that lacks work clocks down too."""

import statistics
from dataclasses import replace

from stallwatch.devices.status import Grade
from stallwatch.incident import THROTTLES
from stallwatch.text import format

from ... import tuning
from ...state.cluster import ClusterState
from ...state.hardware import DeviceFault
from ...state.job import JobState
from ..finding import Finding
from . import describe, links

# `user_code` is no explanation here: on CPUs a slow rank's sampled line is named, which shows only where time goes.
_UNEXPLAINED = ("unknown", "user_code")
_GPU_LINKS = ("pcie", "nvlink")


def explain_slowness(finding: Finding, job: JobState, cluster: ClusterState, onset: float) -> Finding:
    """Return the finding with the device fault that explains it, if there is one."""
    if finding.kind == "imbalance" or finding.cause not in _UNEXPLAINED:
        return finding
    explained = None
    if finding.severity != "info":
        step_seconds = job.history.calls.longest_last_step()
        latest = onset + max(tuning.FAULT_AFTER_ONSET_SECONDS, tuning.FAULT_AFTER_ONSET_STEPS * step_seconds)
        # A fault that began later did not start the slowness.
        faults = [e for e in cluster.faults if cluster.is_settled(e) and (e.from_start or e.began_at <= latest)]
        explain = {"straggler": _straggler, "slowdown": _slowdown}.get(finding.kind, _slow_network)
        explained = explain(finding, job, cluster, faults, onset)
    return explained or (describe.with_coverage(finding, job, cluster) if finding.cause == "unknown" else finding)


def _on_gpus(
    job: JobState, cluster: ClusterState, faults: list[DeviceFault], causes: tuple[str, ...]
) -> list[tuple[DeviceFault, set[int]]]:
    """Return the impairments with one of `causes` on the job's GPUs, each with the ranks on its GPU."""
    found = describe.ordered(fault for fault in faults if fault.cause in causes and fault.grade == Grade.IMPAIRED)
    return [(fault, ranks) for fault in found if (ranks := {view.rank for view in cluster.ranks_on_gpu(job, fault)})]


def _straggler(
    finding: Finding, job: JobState, cluster: ClusterState, faults: list[DeviceFault], onset: float
) -> Finding | None:
    """Return the finding with a throttle or a bad link of the straggler's GPU, or a low clock, as its cause."""
    others = job.ranks.keys() - finding.ranks
    for causes in (THROTTLES, _GPU_LINKS):
        on_gpus = _on_gpus(job, cluster, faults, causes)
        found = [fault for fault, ranks in on_gpus if ranks & finding.ranks]
        likewise = {
            rank for fault, ranks in on_gpus if found and fault.cause == found[0].cause for rank in ranks & others
        }
        if found and 2 * len(likewise) <= len(others):  # else most ranks keep up with the same fault
            culprits = describe.culprits(found, cluster, job, finding.culprits)
            ranks = {culprit.rank for culprit in culprits if culprit.rank in finding.ranks}
            rest = (
                [f"No fault is seen on the GPUs of {format.ranks(finding.ranks - ranks)}."]
                if finding.ranks - ranks
                else []
            )
            lines = [*_beside_peers(finding.ranks & ranks, job, cluster), *finding.evidence, *rest]
            subject = f"{format.ranks_do(finding.ranks & ranks, 'is', 'are')} slow: "
            finding = replace(finding, culprits=[c for c in culprits if c.rank in ranks], evidence=lines)
            return describe.blame(finding, found, cluster, "checkpoint_and_evict", onset, subject)
    return _low_clock(finding, job, cluster)


def _beside_peers(ranks: frozenset[int], job: JobState, cluster: ClusterState) -> list[str]:
    """Return a line that compares the readings of these ranks' GPUs with the others', if there are any."""
    gpus = cluster.gpus_of(job, ranks)
    own, peers = (
        describe.vitals([gpu for rank, gpu in gpus.items() if (rank in ranks) == side]) for side in (True, False)
    )
    return [f"Its GPU: {own}." + (f" Its peers' GPUs: {peers}." if peers else "")] if own else []


def _low_clock(finding: Finding, job: JobState, cluster: ClusterState) -> Finding | None:
    """Return the finding with the cause `low_clock`, if the slow ranks' GPUs clock low without a throttle."""
    gpus = cluster.gpus_of(job, finding.ranks)
    clocks = {rank: gpu.sm_hertz for rank, gpu in gpus.items() if gpu.sm_hertz and not gpu.is_idle}
    peers = [clocks[rank] for rank in clocks.keys() - finding.ranks]
    limit = statistics.median(peers) * (1 - cluster.thresholds.low_clock_ratio) if peers else 0.0
    is_throttled = any(ranks & finding.ranks for _, ranks in _on_gpus(job, cluster, cluster.faults, THROTTLES))
    if is_throttled or not all(clocks.get(rank, limit) < limit for rank in finding.ranks):
        return None
    note = "The GPU reports no fault. A GPU that lacks work also clocks down."
    return replace(
        finding,
        cause="low_clock",
        owner="unknown",
        headline=f"{format.ranks_do(finding.ranks, 'is', 'are')} slow: its GPU runs at a low clock",
        evidence=[*_beside_peers(finding.ranks, job, cluster), note, *finding.evidence],
        next_steps=["Compare its power limit and clock settings with its peers': nvidia-smi -q -d CLOCK,POWER"],
    )


def _slowdown(
    finding: Finding, job: JobState, cluster: ClusterState, faults: list[DeviceFault], onset: float
) -> Finding | None:
    """Return the finding with a throttle as its cause: of most GPUs, or of a few inside a CUDA graph."""
    on_gpus = _on_gpus(job, cluster, faults, THROTTLES)
    throttled = {rank for _, ranks in on_gpus for rank in ranks}
    if 2 * len(throttled) <= job.world_size:
        # Timing cannot single out one of the `involved` ranks, as in a CUDA graph. A new throttle can.
        culprits = [job.ranks[rank].culprit(None) for rank in sorted(throttled & finding.involved)]
        narrowed = replace(finding, kind="straggler", culprits=culprits)
        recent = [fault for fault in faults if not fault.from_start]
        explained = _straggler(narrowed, job, cluster, recent, onset) if culprits else None
        return explained if explained and explained.cause in THROTTLES else None
    found = [fault for fault, _ in on_gpus]
    finding = replace(finding, culprits=describe.culprits(found, cluster, job))
    return describe.blame(finding, found, cluster, "none", onset, "every rank is slow: ")


def _slow_network(
    finding: Finding, job: JobState, cluster: ClusterState, faults: list[DeviceFault], onset: float
) -> Finding | None:
    """Return the finding with a bad GPU link or port as its cause."""
    ports = links.suspects(finding, job, cluster, faults, onset)
    found = [fault for fault, ranks in _on_gpus(job, cluster, faults, _GPU_LINKS) if ranks & finding.involved]
    if found and not (ports and ports[0].grade > Grade.NOTE):
        finding = replace(finding, culprits=describe.culprits(found, cluster, job))
        return describe.blame(finding, found, cluster, "checkpoint_and_evict", onset, "transfers are slow: ")
    return links.blame(finding, ports, job, cluster, "checkpoint_and_evict", onset) if ports else None

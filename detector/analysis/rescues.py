"""What a job's ranks must do in a rescue, and the verdict on a job that has saved because it was told to end."""

from stallwatch.incident import FAULT_FAMILIES
from stallwatch.ring import Verb

from ..state.cluster import ClusterState
from ..state.job import JobState
from . import checkpoints
from .devices.stall_causes import affected_ranks, fatal_faults
from .finding import Finding

_HEADLINES = {
    "time_limit": "it has reached its time limit",
    "preempted": "it was preempted",
    "cancelled": "it was told to end (SIGTERM)",
}


def rescue_verbs(stall: Finding, job: JobState, cluster: ClusterState) -> dict[int, int]:
    """Return the order for each rank that is not a plain survivor."""
    blames_gpu = FAULT_FAMILIES.get(stall.cause) == "gpu" or stall.cause == "gpu_hang"
    verbs = dict.fromkeys(stall.ranks, Verb.WITHHOLD if blames_gpu else Verb.RESCUE_AS_CULPRIT)
    faulty = [view for fault in fatal_faults(job, cluster) for view in affected_ranks(fault, job, cluster)]
    faulty += [view for view in job.ranks.values() if view.fixed.gpu_error]
    return verbs | {view.rank: Verb.WITHHOLD for view in faulty}


def find_stop(job: JobState) -> Finding | None:
    """Return a finding if the job, which can be saved, has ended because of SIGTERM."""
    if not checkpoints.was_told_to_end(job):
        return None
    causes = {view.saver.stop_cause for view in job.ranks.values() if view.saver}
    cause = next((cause for cause in _HEADLINES if cause in causes), "cancelled")
    lost_work, is_saved = checkpoints.lost_work(job), checkpoints.rescued_step(job) is not None
    return Finding(
        kind="stopped",
        cause=cause,
        owner="job",
        severity="info",
        headline=_HEADLINES[cause],
        impact="it was saved first" if is_saved else "it could not be saved",
        lasted_seconds=0.0,
        evidence=[lost_work],
        next_steps=["Start it again, unless the scheduler does. It resumes from its last checkpoint."],
        lost_share=0.0,
        lost_work=lost_work,
        while_ending=True,
    )

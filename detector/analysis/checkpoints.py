"""Whether a job's checkpoints fail, and how much work a restart would lose."""

from stallwatch.protocol.batch import CheckpointStatus
from stallwatch.ring import RescueStage, Stage
from stallwatch.text import format

from .. import tuning
from ..state.job import JobState
from ..state.rank_view import RankView
from .finding import Finding

_SAME_MOMENT_SECONDS = 0.1  # a signal can end a loader's worker, and so the script, before the rank has noted it


def step_of(job: JobState) -> int:
    """Return the job's step as its checkpoints count it, or without those, since the start of this attempt."""
    counted = [saver.step for saver in _savers(job)]
    known = [step for step in counted if step is not None]
    return min(known) if known else min((view.state.activity.step for view in job.ranks.values()), default=0)


def can_save(job: JobState) -> bool:
    """Return whether every rank can be asked to save a checkpoint."""
    return bool(job.ranks) and all(view.saver for view in job.ranks.values())


def was_told_to_end(job: JobState) -> bool:
    """Return whether ranks have ended after saving at SIGTERM, or after all of them had got that signal."""
    ended = job.ended_views()
    has_saved = any(view.saver and view.saver.stage == Stage.STOPPED for view in ended)
    return has_saved or (bool(ended) and all(map(_was_signalled_first, job.ranks.values())))


def _was_signalled_first(view: RankView) -> bool:
    age = view.saver.signalled_age if view.saver else None
    return age is not None and (view.ending is None or age >= view.ending.age - _SAME_MOMENT_SECONDS)


def rescue_seconds(job: JobState) -> float:
    """Return how long a rescue has kept the job's ranks alive."""
    return max((saver.rescue_seconds for saver in _savers(job)), default=0.0)


def rescued_step(job: JobState) -> int | None:
    """Return the step that was saved after the job failed or was told to end, or None."""
    return saver.saved_step if (saver := _last_save(job)) else None


def lost_work(job: JobState) -> str:
    """Return the sentences that say what is saved, and how much work a restart would lose."""
    if saver := _last_save(job):
        if saver.stage == Stage.STOPPED:
            return f"Saved at step {saver.saved_step:,}. No step will be redone."
        sources = saver.rescued_from and f" from {saver.rescued_from}"
        return (
            f"Saved at step {saver.saved_step:,}{sources}. {format.count(saver.redone_steps, 'step')} will be redone."
        )
    # A rank whose rescue is off is the reason for the failure that the others report.
    savers = sorted(_savers(job), key=lambda saver: saver.rescue != RescueStage.OFF)
    problem = next((saver.rescue_problem for saver in savers if saver.rescue_problem), "")
    return (problem and f"It cannot be rescued: {problem.rstrip('.')}. ") + _since_last_checkpoint(job)


def _savers(job: JobState) -> list[CheckpointStatus]:
    return [saver for view in job.distinct_views() if (saver := view.saver)]


def _last_save(job: JobState) -> CheckpointStatus | None:
    saved = (saver for saver in _savers(job) if saver.stage == Stage.STOPPED or saver.rescue == RescueStage.SAVED)
    return max((saver for saver in saved if saver.saved_step), key=lambda saver: saver.saved_step or 0, default=None)


def _since_last_checkpoint(job: JobState) -> str:
    # A rank that has stalled may not have heard that the last save is complete.
    view = max(job.distinct_views(), key=lambda view: (view.saver.saved_step or 0) if view.saver else -1)
    saver, step = view.saver, step_of(job)
    idle = view.report.ending.age if view.report.ending else 0.0
    if saver and saver.saved_step is not None and saver.saved_age is not None:
        steps = format.count(max(step - saver.saved_step, 0), "step")
        took = format.duration(max(saver.saved_age - idle, 0.0))
        return f"Its last complete checkpoint is at step {saver.saved_step:,}: {steps} and {took} would be lost."
    ran = f"{format.count(step, 'step')} and {format.duration(max(view.report.age - idle, 0.0))}"
    return f"No checkpoint of this attempt is known: up to {ran} would be lost."


def _awaits_verdict_on_nans(view: RankView) -> bool:
    numerics = view.report.numerics
    return bool(
        numerics and numerics.spoiled and numerics.first and numerics.first.age < tuning.CORRUPTION_CLEAR_SECONDS
    )


def find_failed_save(job: JobState, is_corruption_known: bool) -> Finding | None:
    """Return a finding if any rank reports that a checkpoint could not be saved, unless another verdict says why."""
    statuses = (view.saver for view in job.unsteady_views())
    if not (failed := next((status for status in statuses if status and status.problem), None)):
        return None
    problem, has_diverged = failed.problem, failed.has_diverged
    if has_diverged and (is_corruption_known or any(map(_awaits_verdict_on_nans, job.unsteady_views()))):
        return None
    return Finding(
        kind="misconfiguration",
        cause="checkpoint_failed",
        owner="job" if has_diverged else "unknown",
        severity="page",
        headline="its state is spoiled, so it is not saved" if has_diverged else "its checkpoint was not saved",
        impact="the job goes on",
        lasted_seconds=0.0,
        evidence=[format.sentence(problem), lost_work(job)],
        next_steps=[
            "Stop the job, fix the cause of the divergence, and resume from the last checkpoint."
            if has_diverged
            else "Make room in the checkpoint's directory, or fix what the error names. The next save tries again."
        ],
        lost_share=0.0,
    )

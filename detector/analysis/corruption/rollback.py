"""Which checkpoint a job with wrong numbers must go back to."""

from ...state.job import JobState


def last_sound_step(job: JobState, step: int) -> int | None:
    """Return the newest known checkpoint that was taken before `step` began."""
    savers = [view.saver for view in job.ranks.values() if view.saver]
    known = [saved for saver in savers for saved in saver.saved_steps]
    known = known or [saver.saved_step for saver in savers if saver.saved_step is not None]
    return max((saved for saved in known if saved <= step), default=None)


def last_checkpoint(job: JobState, step: int) -> str:
    if (saved := last_sound_step(job, step)) is None:
        return "No checkpoint from before the fault is known."
    return f"The last checkpoint from before the fault is at step {saved:,}."


def step_to_resume(job: JobState, step: int) -> str:
    """Return the next step for a job whose state is spoiled."""
    if (saved := last_sound_step(job, step)) is None:
        is_absolute = any(view.saver and view.saver.counts_from_start for view in job.ranks.values())
        where = f"of step {step:,} or earlier" if is_absolute else f"from before step {step:,} of this attempt"
        return f"Stop the job, and resume it from a checkpoint {where}."
    savers = (view.saver for view in job.ranks.values())
    has_newer = any(saver and (saver.saved_step or 0) > saved for saver in savers)
    return f"Stop the job, and resume it from the checkpoint at step {saved:,}." + (
        " Move the newer ones away first." if has_newer else ""
    )

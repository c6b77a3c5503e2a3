"""Tells whether a job's nodes may still be reconnecting, so that a rank without reports may be healthy."""

from .. import tuning
from .job import JobState


class Reconnection:
    """Begins when a job is first heard, or is heard again after it or the detector was silent.

    It lasts while more of the job's ranks are heard than before, so an exporter that comes and goes cannot prolong it.
    """

    def __init__(self) -> None:
        self._updated_at = self._until = float("-inf")
        self._most_heard = 0

    def update(self, job: JobState, now: float, silent_seconds: float) -> None:
        """Set the job's `is_reconnecting`. Call it at each tick."""
        was_paused = now - self._updated_at > tuning.RECONNECT_SECONDS
        if was_paused or now - job.progress.seen_at > silent_seconds:
            self._until, self._most_heard = now + tuning.RECONNECT_SECONDS, 0
        self._updated_at = now
        if (
            now < self._until
            and (heard := len(job.ranks) - len(job.silent_ranks(now, silent_seconds))) > self._most_heard
        ):
            self._until, self._most_heard = now + tuning.RECONNECT_SECONDS, heard
        job.is_reconnecting = now < self._until

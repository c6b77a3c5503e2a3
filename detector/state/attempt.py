"""One start of a job."""

from dataclasses import dataclass, field
from typing import Literal

from .job import JobState
from .reconnection import Reconnection

Launch = tuple[str, str]
"""A job's name and its rendezvous port. Two jobs may share both, so it does not identify an attempt."""

Rendezvous = tuple[str, ...]
"""Where a rank met its peers: a host or, for a loopback address, the rank's own exporter and host name."""


@dataclass(eq=False)
class Attempt:
    """One start of a job. A restart is a new attempt."""

    launch: Launch
    job: JobState
    began_at: float
    exporters: set[str] = field(default_factory=set)
    failure: Literal["hung", "failed"] | None = None  # it will not go on by itself
    failed_at: float = 0.0  # when `failure` was last set
    is_looping: bool = False  # it has failed at the same step as too many attempts before it
    rendezvous: Rendezvous = ()  # that of its first rank
    followed_at: float | None = None  # when a later attempt of the same launch first reported
    reconnection: Reconnection = field(default_factory=Reconnection)
    was_found_running: bool | None = None  # it began well before this detector's first tick on it

    @property
    def is_over(self) -> bool:
        """The processes of all its known ranks are gone."""
        return all(view.gone_at is not None for view in self.job.ranks.values())

    @property
    def has_steps(self) -> bool:
        return bool(self.job.history.version)

    @property
    def has_compared_replicas(self) -> bool:
        return self.job.replicas.has_compared_all

    def update_reconnection(self, now: float, silent_seconds: float) -> None:
        """Set the job's `is_reconnecting`. Call it at each tick."""
        job = self.job
        if self.was_found_running is None:
            self.was_found_running = now - self.began_at > silent_seconds
        # A new job's ranks come one by one because they start, and an ended rank has nothing more to report.
        missing = job.world_size - len(job.ranks) if self.was_found_running else 0
        unheard = missing + sum(not job.ranks[rank].ending for rank in job.silent_ranks(now, silent_seconds))
        job.is_reconnecting = self.reconnection.update(unheard, now, silent_seconds, job.is_silence_explained)

    def close_if_settled(self, now: float, settle_seconds: float) -> None:
        """Close the job once all its ranks have been gone for so long that no further report is expected."""
        if self.is_over and not self.job.awaits_late_endings:
            last_end = max((view.gone_at or now for view in self.job.ranks.values()), default=float("-inf"))
            self.job.is_closed |= now - last_end > 2 * settle_seconds

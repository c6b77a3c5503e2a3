"""Decides which detector owns each job. All attempts with one name have the same owner, which so sees restart loops."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Final

from ... import tuning
from ...runs.accountant import SavedRun
from ...state.attempt import Attempt

LEADER: Final = ""
"""Stands for the leader among the names of owners."""

KEPT_JOBS: Final = 8
"""A detector with no more jobs gives none away. They cost it little, and a job that moves loses its step history."""

_JOB_RANKS = 32  # what a job costs whatever its size
_UNEVEN_MULTIPLE = 1.25
_MOVES_AT_ONCE = 32
_PINNED_SECONDS = 60.0
_ARRIVING_SECONDS = 15.0  # until a job's owner has reported it


@dataclass(slots=True)
class OwnedJob:
    """The attempts with one name."""

    owner: str
    ranks: int  # of those that run now
    used_at: float
    pinned_until: float = float("-inf")  # only the leader can have all its reports
    exporters: set[str] = field(default_factory=set)  # of the attempts that another detector has yet to retire
    open_runs: dict[str, SavedRun] = field(default_factory=dict)  # as another detector has last reported them

    @property
    def load(self) -> int:
        return _JOB_RANKS + self.ranks


class JobOwnership:
    """Call `recount` about once a second."""

    def __init__(self, kept_jobs: int = KEPT_JOBS) -> None:
        self._kept_jobs = kept_jobs
        self.jobs: dict[str, OwnedJob] = {}  # by name, the oldest first
        self._loads: Counter[str] = Counter()
        self._counts: Counter[str] = Counter()

    def assign(self, name: str, ranks: int, owners: Collection[str], now: float) -> OwnedJob:
        """Return the job with this name. A new one goes to one of `owners`, or to the leader."""
        if (job := self.jobs.get(name)) is None:
            job = self.jobs[name] = OwnedJob(self._choose(owners), ranks, now)
            self._count(job, 1)
        return job

    def pin(self, job: OwnedJob, now: float) -> None:
        job.pinned_until = now + _PINNED_SECONDS

    def _choose(self, owners: Collection[str]) -> str:
        if self._counts[LEADER] < self._kept_jobs:
            return LEADER
        return min(owners, key=self._loads.__getitem__, default=LEADER)

    def give(self, job: OwnedJob, owner: str, now: float) -> None:
        self._count(job, -1)
        job.owner, job.used_at = owner, now
        self._count(job, 1)

    def has_jobs(self, owner: str) -> bool:
        return self._counts[owner] > 0

    def give_away(self, lost: str, running: Collection[str], owners: Collection[str], now: float) -> set[str]:
        """Give a lost detector's `running` and new jobs to `owners`, and return their names. Forget its others."""
        moved = set()
        for name, job in list(self.jobs.items()):
            if job.owner == lost and (name in running or now - job.used_at < _ARRIVING_SECONDS):
                self.give(job, self._choose(owners), now)
                moved.add(name)
            elif job.owner == lost:
                del self.jobs[name]
        return moved

    def recount(self, attempts: Iterable[Attempt], now: float) -> None:
        """Count the owners' loads anew from the attempts that run, and forget the names that no restart will have."""
        ranks: Counter[str] = Counter()
        for attempt in attempts:
            ranks[attempt.job.name] += attempt.job.world_size
        self._loads, self._counts = Counter(), Counter()
        for name, job in list(self.jobs.items()):
            if name in ranks:
                job.ranks, job.used_at = ranks[name], now
            if now - job.used_at < _ARRIVING_SECONDS:
                self._count(job, 1)
            elif now - job.used_at > tuning.RESTART_MEMORY_SECONDS:
                del self.jobs[name]

    def even_out(self, owners: Collection[str], can_move: Collection[str], now: float) -> set[str]:
        """Give some of the jobs that `can_move` to the least loaded of `owners`, and return their names."""
        moved: set[str] = set()
        for name, job in reversed(self.jobs.items()):
            if name in can_move and now > job.pinned_until and self._counts[job.owner] > self._kept_jobs:
                target = min(owners, key=self._loads.__getitem__)
                if job.owner not in owners or self._is_uneven(job.owner, target, job.load):
                    self.give(job, target, now)
                    moved.add(name)
                    if len(moved) == _MOVES_AT_ONCE:
                        break
        return moved

    def is_uneven(self, owners: Collection[str]) -> bool:
        """Return whether `even_out` may have something to do."""
        least = min(owners, key=self._loads.__getitem__)
        crowded = (owner for owner, count in self._counts.items() if count > self._kept_jobs)
        return any(owner not in owners or self._is_uneven(owner, least, _JOB_RANKS) for owner in crowded)

    def _is_uneven(self, source: str, target: str, load: int) -> bool:
        return self._loads[source] - load >= _UNEVEN_MULTIPLE * (self._loads[target] + load)

    def _count(self, job: OwnedJob, sign: int) -> None:
        self._loads[job.owner] += sign * job.load
        self._counts[job.owner] += sign

"""Decides whether an attempt belongs to a known run. A job's name alone cannot, since later jobs use it again."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from stallwatch.protocol.batch import SchedulerIdentity, run_of

from .. import tuning
from ..state.attempt import Attempt
from ..state.job import JobState
from .state import LastAttempt, RunState

_SAME_START_SECONDS = 600.0  # by which the first ranks that two detectors hear of one attempt may differ


@dataclass(frozen=True)
class AttemptFacts:
    """What an attempt is compared by. Times are on the detector's clock."""

    job: str
    name: str
    is_named: bool  # by a person or a launcher, and not after its rendezvous address or its Slurm allocation
    user: str
    ranks: int
    began_at: float
    last: LastAttempt

    @classmethod
    def of(cls, attempt: Attempt) -> "AttemptFacts":
        job = attempt.job
        seat = next(iter(job.ranks.values())).identity.seat or SchedulerIdentity()
        keys = {f"run {run_of(name)}" for name in attempt.exporters if name.startswith("run-")}
        if seat.slurm_job or seat.namespace:
            keys.add(f"slurm {seat.slurm_job}" if seat.slurm_job else f"pods {seat.namespace} {job.name}")
        last = LastAttempt(attempt.launch[1], sorted(keys), restart_counts(job), seat.slurm_restarts, began=0.0)
        is_address = job.name.endswith(f":{attempt.launch[1]}") or "/" in job.name
        is_named = job.name == job.display_name or not (is_address or job.name == seat.slurm_job)
        user = job.labels.get("user", "")
        return cls(job.name, job.display_name, is_named, user, job.world_size, attempt.began_at, last)


class KnownRun(NamedTuple):
    """A run that an attempt may continue. Times are on the detector's clock."""

    job: str
    name: str
    user: str
    ranks: int
    began_at: float  # its last attempt
    started_at: float
    updated_at: float
    is_over: bool
    last: LastAttempt

    @classmethod
    def of(cls, state: RunState, started_at: float) -> "KnownRun":
        times = (started_at + state.last.began, started_at, started_at + state.until)
        return cls(state.job, state.name, state.user, state.ranks, *times, state.is_over, state.last)


def restart_counts(job: JobState) -> list[int]:
    """Return the restart counts of the scheduler, of `run` and of the launcher.

    Each is the sum of its different values, since torchrun counts a restart only on the nodes whose own ranks failed.
    """
    texts = {seat.restarts for view in job.ranks.values() if (seat := view.identity.seat)}
    columns = itertools.zip_longest(*(text.split(".")[:3] for text in texts), fillvalue="")
    return [sum(int(count[:9]) for count in set(column) if count.isascii() and count.isdecimal()) for column in columns]


def run_of_same_attempt(new: AttemptFacts, runs: Mapping[str, KnownRun]) -> str | None:
    """Return the run whose last attempt this is. Another detector has watched it, or it was long silent."""
    distances = {
        name: abs(new.began_at - run.began_at)
        for name, run in runs.items()
        if (new.job, new.name, new.user, new.ranks) == (run.job, run.name, run.user, run.ranks)
        if new.last.launch == run.last.launch and new.last.restarts <= run.last.restarts
        if new.began_at < run.updated_at and (_has_same_owner(new, run) or not (new.last.keys or run.last.keys))
    }
    nearest = min(distances, key=distances.__getitem__, default=None)
    return nearest if nearest and distances[nearest] < _SAME_START_SECONDS else None


def is_related(new: AttemptFacts, run: KnownRun) -> bool:
    """Return whether the run is of the attempt's job or owner. No other can be its run."""
    return run.user == new.user and (run.job == new.job or _has_same_owner(new, run))


def restarted_run(new: AttemptFacts, runs: Mapping[str, KnownRun]) -> str | None:
    """Return the run that this attempt restarts. Only the latest of its job or its owner can be that."""
    related = {
        name: run.began_at
        for name, run in runs.items()
        if is_related(new, run) and run.began_at < new.began_at and (run.name == new.name or run.is_over)
    }
    latest = max(related, key=related.__getitem__, default=None)
    return latest if latest and _is_restart(new, runs[latest]) else None


def _is_restart(new: AttemptFacts, run: KnownRun) -> bool:
    """Return whether this attempt follows the run's last one. The next job of a sweep does not."""
    mine, theirs, gap = new.last, run.last, new.began_at - run.updated_at
    has_same_owner, is_same_job = _has_same_owner(new, run), new.job == run.job
    if new.name != run.name:
        return False
    if has_same_owner and mine.requeues > theirs.requeues:  # it may have waited in the queue for days
        return True
    if theirs.ended_cleanly or gap > tuning.RESTART_MEMORY_SECONDS:
        return False
    if mine.restarts > theirs.restarts:  # a launcher says so, and the job's address may have changed
        return has_same_owner or (is_same_job and not (mine.keys or theirs.keys))
    if has_same_owner and any(key.startswith("pods ") for key in mine.keys):
        return is_same_job
    # A run that is not over may be another detector's, and still be running.
    may_be_anothers = not run.is_over and bool(theirs.keys) and not has_same_owner
    return is_same_job and new.is_named and gap < tuning.CRASH_OPEN_SECONDS and not may_be_anothers


def _has_same_owner(new: AttemptFacts, run: KnownRun) -> bool:
    return not set(new.last.keys).isdisjoint(run.last.keys)

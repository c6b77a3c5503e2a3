"""Sorts reports into jobs and attempts, and knows which exporters have fallen silent."""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Literal

from stallwatch import wording
from stallwatch.messages import Batch, RankReport, run_of

from .analysis import Hardware, JobState

_RETIRED_RINGS = 200_000
_FORGET_EXPORTER_SECONDS = 86400.0
_FORGET_RUN_SECONDS = 60.0  # once it has no job: a scheduler may end a `run` before its last batch

JOBS_EXPORTER = "run-j"
"""How the name of an exporter begins if it has only a job's token. Its silence says nothing about its node."""

Launch = tuple[str, str]
"""A job's name and its rendezvous port."""


@dataclass(eq=False)
class Attempt:
    launch: Launch
    job: JobState
    began_at: float
    exporters: set[str] = field(default_factory=set)
    trouble: Literal["hung", "failed"] | None = None  # it will not go on by itself
    is_looping: bool = False

    @property
    def is_over(self) -> bool:
        return all(view.gone_at is not None for view in self.job.ranks.values())


@dataclass
class ExporterState:
    node: str
    life: str
    number: int
    heard_at: float
    blind_spots: list[str]


class Fleet:
    def __init__(self) -> None:
        self.attempts: list[Attempt] = []
        self.exporters: dict[str, ExporterState] = {}
        self.hardware = Hardware()
        self._current: dict[Launch, Attempt] = {}
        self._by_ring: dict[str, tuple[Attempt, int]] = {}
        self._retired: OrderedDict[str, None] = OrderedDict()

    def take(self, batch: Batch, taken_at: float, now: float) -> None:
        known = self.exporters.get(batch.exporter)
        if known and known.life == batch.life and batch.number <= known.number:
            return  # sent again, or overtaken by a newer one
        spots = [*batch.blind_spots, *(batch.devices.blind_spots if batch.devices else ())]
        self.exporters[batch.exporter] = ExporterState(batch.node, batch.life, batch.number, now, spots)
        if batch.devices is not None:
            self.hardware.take(batch.exporter, batch.life, batch.node, batch.devices, taken_at)
        for report in sorted(batch.ranks, key=lambda report: -report.age):
            if report.ring not in self._retired:
                attempt = self._attempt_of(report, taken_at)
                attempt.exporters.add(batch.exporter)
                attempt.job.update(report, taken_at).exporter = batch.exporter
                if batch.was_suspended:
                    attempt.job.resumed_at = max(attempt.job.resumed_at, taken_at)
        if batch.last:
            del self.exporters[batch.exporter]
            for attempt in self.attempts:
                attempt.job.is_closed |= attempt.exporters == {batch.exporter} and attempt.is_over

    def knows(self, report: RankReport) -> bool:
        return (report.identity.job, report.identity.launch) in self._current or report.ring in self._retired

    @property
    def exporters_of_nodes(self) -> list[ExporterState]:
        return [state for name, state in self.exporters.items() if not name.startswith(JOBS_EXPORTER)]

    def retire(self, attempt: Attempt) -> None:
        self.attempts.remove(attempt)
        if self._current.get(attempt.launch) is attempt:
            del self._current[attempt.launch]
        for view in attempt.job.ranks.values():
            self._by_ring.pop(view.report.ring, None)
            if attempt.job.is_closed:  # else it was only silent, and may be heard from again
                self._retired[view.report.ring] = None
        while len(self._retired) > _RETIRED_RINGS:
            self._retired.popitem(last=False)

    def forget_old_exporters(self, now: float) -> None:
        silences = {name: now - state.heard_at for name, state in self.exporters.items()}
        silences = {name: seconds for name, seconds in silences.items() if seconds > _FORGET_RUN_SECONDS}
        in_use = {name for attempt in self.attempts for name in attempt.exporters} if silences else set()
        for name, seconds in silences.items():
            if seconds > _FORGET_EXPORTER_SECONDS or (name.startswith("run-") and name not in in_use):
                del self.exporters[name]
                self.hardware.lose(name)
        self.hardware.forget_old(now)

    def blind_spots(self, now: float, silent_seconds: float, only: str | None = None) -> list[str]:
        spots = []
        for name, state in self.exporters.items():
            if only in (None, run_of(name)):
                if now - state.heard_at > silent_seconds:
                    spots.append(
                        f"the exporter of {state.node} has been silent for {wording.duration(now - state.heard_at)}"
                    )
                spots += [f"{state.node}: {spot}" for spot in state.blind_spots]
        return list(dict.fromkeys(spots))

    def _attempt_of(self, report: RankReport, taken_at: float) -> Attempt:
        identity = report.identity
        launch = (identity.job, identity.launch)
        if report.ring in self._by_ring:
            attempt, rank = self._by_ring[report.ring]
            if (attempt.launch, attempt.job.world_size, rank) == (launch, identity.world_size, identity.rank):
                return attempt
            del attempt.job.ranks[rank]  # it has read its job's name again, at its first collective
        previous = self._current.get(launch)
        if previous is None or not _may_join(previous, report):
            self._current[launch] = Attempt(launch, JobState(identity.job, identity.world_size), taken_at - report.age)
            self.attempts.append(self._current[launch])
            if previous:
                self._supersede(previous, self._current[launch], identity.rank)
        self._by_ring[report.ring] = (self._current[launch], identity.rank)
        return self._current[launch]

    def _supersede(self, old: Attempt, new: Attempt, first_rank: int) -> None:
        """A rank that the old attempt never had may have come just before the one that showed it to be over."""
        old.job.is_closed = True
        for rank, view in list(old.job.ranks.items()):
            is_new = view.ending is None and view.activity.starting_up and view.seen_at - view.report.age > old.began_at
            has_no_past = all(seq <= 1 for seq in view.frontier.reached.values())
            if is_new and has_no_past and rank != first_rank and old.job.world_size == new.job.world_size:
                new.job.ranks[rank] = old.job.ranks.pop(rank)
                new.exporters |= old.exporters
                self._by_ring[view.report.ring] = (new, rank)


def _may_join(attempt: Attempt, report: RankReport) -> bool:
    job = attempt.job
    return not job.is_closed and job.world_size == report.identity.world_size and report.identity.rank not in job.ranks

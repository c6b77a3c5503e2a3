"""Sorts reports into jobs and attempts."""

import itertools
from collections import OrderedDict
from collections.abc import Container, Iterable, Sequence

from stallwatch.protocol.batch import Batch, RankReport, SteadyRanks
from stallwatch.protocol.steady import fixed_reports, whole_reports

from .attempt import Attempt, Launch, Rendezvous
from .exporters import ExporterRegistry, ExporterState
from .hardware import Hardware
from .job import JobState
from .rank_view import RankView, SteadyGroup

_DELAY_SECONDS = 2.0  # by which a batch's way to the detector may make a rank seem younger
_RETIRED_RINGS = 200_000


class JobRegistry:
    """All the attempts, exporters and devices that the detector knows. It assigns each rank's reports to an attempt."""

    def __init__(self) -> None:
        self._attempts: list[Attempt] = []
        self._remote: dict[Launch, list[Attempt]] = {}
        self._all: list[Attempt] | None = None
        self._hardware = Hardware()
        self._exporters = ExporterRegistry(self._hardware)
        self._by_launch: dict[Launch, list[Attempt]] = {}  # oldest first
        self._by_ring: dict[str, tuple[Attempt, int]] = {}
        self._retired: OrderedDict[str, None] = OrderedDict()

    @property
    def attempts(self) -> Sequence[Attempt]:
        """The current attempts that this detector analyses, oldest first."""
        return self._attempts

    @property
    def all_attempts(self) -> Sequence[Attempt]:
        """Those, and the remote ones. It is the same object for as long as they are the same."""
        if self._all is None:
            self._all = [*self._attempts, *itertools.chain.from_iterable(self._remote.values())]
        return self._all

    def add_remote(self, attempt: Attempt) -> None:
        """Add an attempt that another detector analyses. Of its ranks, only their places and ends are known."""
        self._remote.setdefault(attempt.launch, []).append(attempt)
        self._all = None

    def remove_remote(self, attempt: Attempt) -> None:
        _remove_attempt(self._remote, attempt)
        self._all = None
        self._exporters.ask_for_whole_batches(attempt.exporters)

    @property
    def exporters(self) -> ExporterRegistry:
        return self._exporters

    @property
    def hardware(self) -> Hardware:
        return self._hardware

    def close_all(self) -> None:
        """Mark every job as closed, because no more reports will come."""
        for attempt in self._attempts:
            attempt.job.is_closed = True

    def ingest(self, batch: Batch, taken_at: float, now: float) -> None:
        """Take in a batch whose readings were made at `taken_at`."""
        known = self._exporters.get(batch.exporter)
        if known and known.life == batch.life and batch.number <= known.number:
            return  # sent again, or overtaken by a newer one
        state = self._exporters.update(batch, taken_at, now)
        for report in sorted(batch.ranks, key=lambda report: -report.age):
            if attempt := self._ingest_report(report, batch, taken_at):
                state.loose.append((attempt, attempt.job.ranks[report.identity.rank]))
        for ranks in batch.steady:
            if found := _group_of(ranks, known) or self._new_group(ranks, batch, taken_at):
                attempt, group = found
                attempt.job.update_steady(group, ranks, taken_at)
                _note_suspension(attempt, batch, taken_at)
                state.steady.append(found)
        if batch.last:
            for attempt in self._attempts:
                attempt.job.is_closed |= attempt.exporters == {batch.exporter} and attempt.is_over

    def _ingest_report(self, report: RankReport, batch: Batch, taken_at: float) -> Attempt | None:
        if report.ring in self._retired:
            return None
        if (attempt := self._attempt_of(report, batch.exporter, taken_at)) is None:
            self.retire_rings([report.ring])
            return None
        attempt.exporters.add(batch.exporter)
        attempt.job.update(report, taken_at, batch.exporter)
        _note_suspension(attempt, batch, taken_at)
        return attempt

    def _new_group(self, ranks: SteadyRanks, batch: Batch, taken_at: float) -> tuple[Attempt, SteadyGroup] | None:
        """Take in the whole reports of steady ranks, and return their group if they are all of one attempt."""
        reports = whole_reports(fixed_reports(ranks.fixed)[0], ranks.moving) or []
        attempts = {self._ingest_report(report, batch, taken_at) for report in reports}
        if len(attempts) > 1:
            self._exporters.ask_for_whole_batches([batch.exporter])
        if len(attempts) != 1 or (attempt := attempts.pop()) is None:
            return None
        views = [view for item in reports if (view := attempt.job.ranks.get(item.identity.rank))]
        is_whole = [view.ring for view in views] == [item.ring for item in reports] and len(set(views)) == len(views)
        return (attempt, SteadyGroup(ranks.fixed, views)) if is_whole else None

    def knows(self, report: RankReport) -> bool:
        """Return whether the report belongs to a known launch, or to a rank whose attempt has been retired."""
        launch = (report.identity.job, report.identity.launch)
        return launch in self._by_launch or launch in self._remote or report.ring in self._retired

    def retire(self, attempt: Attempt) -> None:
        """Drop an attempt. Late reports of the ranks that have ended will be ignored."""
        self._attempts.remove(attempt)
        _remove_attempt(self._by_launch, attempt)
        self._all = None
        self._exporters.ask_for_whole_batches(attempt.exporters)
        for view in attempt.job.ranks.values():
            self._by_ring.pop(view.ring, None)
            if view.group:
                view.group.end()
        if attempt.job.is_closed:  # else it was only silent, and may report again
            self.retire_rings(view.ring for view in attempt.job.ended_views())

    def retire_rings(self, rings: Iterable[str]) -> None:
        """Ignore further reports of these ranks, whose attempt is over."""
        self._retired.update(dict.fromkeys(rings))
        while len(self._retired) > _RETIRED_RINGS:
            self._retired.popitem(last=False)

    def is_retired(self, ring: str) -> bool:
        return ring in self._retired

    def remove_renamed(self, rings: Iterable[str], jobs: Container[str] | None = None) -> None:
        """Remove the ranks that now report under another name from their attempts. With `jobs`, only from those."""
        for ring in rings:
            if (known := self._by_ring.get(ring)) and (jobs is None or known[0].job.name in jobs):
                self._remove_view(*self._by_ring.pop(ring))

    def _remove_view(self, attempt: Attempt, rank: int) -> RankView:
        view = attempt.job.remove_view(rank)
        self._exporters.ask_for_whole_batches([view.exporter])
        return view

    def close_replaced(self, now: float, silent_seconds: float) -> None:
        """Close each attempt that a later one has followed, once none of its ranks still reports."""
        for attempt in self._attempts:
            if (followed_at := attempt.followed_at) is not None and not attempt.job.awaits_late_endings:
                living = [view.seen_at for view in attempt.job.ranks.values() if view.gone_at is None]
                last_report_at = max(living, default=float("-inf"))
                if last_report_at > followed_at + silent_seconds and not _is_ending(attempt):
                    attempt.followed_at = None  # the later one is another job with the same name
                attempt.job.is_closed |= last_report_at <= followed_at and now - last_report_at > silent_seconds

    def _attempt_of(self, report: RankReport, exporter: str, taken_at: float) -> Attempt | None:
        """Return the attempt that a report belongs to, which may be a new one. None if it is over and was replaced."""
        identity = report.identity
        launch = (identity.job, identity.launch)
        if report.ring in self._by_ring:
            attempt, rank = self._by_ring[report.ring]
            if (attempt.launch, attempt.job.world_size, rank) == (launch, identity.world_size, identity.rank):
                return attempt
            self.remove_renamed([report.ring])  # it has read its job's name again, at its first collective
        rendezvous, earlier = _rendezvous_of(report, exporter), self._by_launch.setdefault(launch, [])
        # A detector that has just taken a job over can hear of its restart before it hears of the last attempt's end.
        later = [item for item in earlier if report.had_gone_before(taken_at - item.began_at + _DELAY_SECONDS)]
        if any(item.rendezvous == rendezvous for item in later):
            fitting = (item for item in reversed(earlier) if item not in later and _could_have(item, report))
            found = next((item for item in fitting if identity.rank not in item.job.ranks), None)
            if found is None:
                return None
        elif (found := self._attempt_with_room([i for i in earlier if i not in later], report, rendezvous)) is None:
            found = Attempt(
                launch, JobState(identity.job, identity.world_size), taken_at - report.age, rendezvous=rendezvous
            )
            for old in earlier:
                self._mark_followed(old, found, identity.rank, taken_at)
            earlier.append(found)
            self._attempts.append(found)
            self._all = None
        self._by_ring[report.ring] = (found, identity.rank)
        return found

    def _attempt_with_room(self, attempts: list[Attempt], report: RankReport, rendezvous: Rendezvous) -> Attempt | None:
        """Return the attempt that a new rank belongs to, if it has begun.

        The ranks of one job may spell their rendezvous differently. So a rank with another rendezvous joins too, and is
        removed again if it turns out to be another job's.
        """
        rank = report.identity.rank
        candidates = [
            attempt
            for attempt in reversed(attempts)
            if _could_have(attempt, report)
            if attempt.followed_at is None or not _is_ending(attempt)
        ]
        for attempt in sorted(candidates, key=lambda attempt: attempt.rendezvous != rendezvous):
            existing = attempt.job.ranks.get(rank)
            if (
                existing
                and attempt.rendezvous == rendezvous
                and (other := _rendezvous_of(existing.fixed, existing.exporter)) != rendezvous
            ):
                self._remove_ranks(attempt, other)
            if rank not in attempt.job.ranks:
                return attempt
        return None

    def _remove_ranks(self, attempt: Attempt, rendezvous: Rendezvous) -> None:
        """Remove the ranks with this rendezvous, which are another job's. Their next reports are assigned anew."""
        if _is_ending(attempt):
            return  # a restart, whose ranks may be spread differently
        for rank, view in list(attempt.job.ranks.items()):
            if _rendezvous_of(view.report, view.exporter) == rendezvous:
                del self._by_ring[self._remove_view(attempt, rank).ring]
        attempt.exporters = {view.exporter for view in attempt.job.ranks.values()}

    def _mark_followed(self, old: Attempt, new: Attempt, first_rank: int, now: float) -> None:
        """Mark `old` as followed by `new`, and give `new` its ranks that came early and filled gaps in `old`."""
        old.followed_at = now
        existing = old.job.ranks.get(first_rank)
        if existing is None or old.job.world_size != new.job.world_size:
            return
        if not _is_ending(old) and _rendezvous_of(existing.report, existing.exporter) != new.rendezvous:
            if old.rendezvous != new.rendezvous:
                self._remove_ranks(old, new.rendezvous)
            return
        for rank, view in list(old.job.ranks.items()):
            if rank != first_rank and _has_just_begun(view, old):
                new.job.add_view(self._remove_view(old, rank))
                new.exporters.add(view.exporter)
                self._by_ring[view.ring] = (new, rank)


def _remove_attempt(by_launch: dict[Launch, list[Attempt]], attempt: Attempt) -> None:
    by_launch[attempt.launch].remove(attempt)
    if not by_launch[attempt.launch]:
        del by_launch[attempt.launch]


def _group_of(ranks: SteadyRanks, known: ExporterState | None) -> tuple[Attempt, SteadyGroup] | None:
    """Return the group in the exporter's last batch that these ranks continue."""
    for found in known.steady if known else ():
        if found[1].fixed == ranks.fixed and not found[1].has_ended:
            return found
    return None


def _note_suspension(attempt: Attempt, batch: Batch, taken_at: float) -> None:
    if batch.was_suspended:
        attempt.job.resumed_at = max(attempt.job.resumed_at, taken_at)


def _rendezvous_of(report: RankReport, exporter: str) -> Rendezvous:
    identity = report.identity
    return (identity.rendezvous,) if identity.rendezvous else (exporter, identity.seat.host if identity.seat else "")


def _could_have(attempt: Attempt, report: RankReport) -> bool:
    return attempt.job.world_size == report.identity.world_size and not attempt.job.is_closed


def _is_ending(attempt: Attempt) -> bool:
    return bool(attempt.job.ended_views())


def _has_just_begun(view: RankView, attempt: Attempt) -> bool:
    is_new = view.ending is None and view.activity.starting_up and view.seen_at - view.report.age > attempt.began_at
    return is_new and all(seq <= 1 for seq in view.frontier.reached.values())

"""All that is known about one attempt of one job. Times are on the detector's clock."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import TypeVar

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from stallwatch.incident import Culprit
from stallwatch.protocol.batch import Activity, RankReport, SteadyRanks
from stallwatch.protocol.fields import Count, Rank
from stallwatch.protocol.numerics import Fingerprint
from stallwatch.protocol.steady import is_steady
from stallwatch.protocol.step_blocks import as_blocks
from stallwatch.text import format

from .. import tuning
from .alike_reports import AlikeReports, DeferredReports
from .file_origin import FileOrigin
from .history import StepHistory
from .progress import JobProgress
from .rank_view import RankView, SteadyGroup
from .replicas import ReplicaComparison
from .sharing import shared_identity
from .summary import AGE_STEP_SECONDS
from .transfers import Integers

_MAX_SURVIVED = 1024
_MAX_LISTED = 4

_Item = TypeVar("_Item")


class PeersRecord(Struct, frozen=True):
    """The peer groups of a job whose snapshot does not have the calls of all ranks. Exports hold this."""

    members: list[list[Rank]]
    stages: list[Count | None]  # of each group
    replaying: list[Rank]


class JobState:
    """The ranks and the step history of one attempt. `origin` is given only for a job that is known from files.

    Most ranks of most jobs are steady, as `steady.is_steady` defines it. The others are indexed as their reports
    arrive, so that a tick's work follows their number and not the job's size.
    """

    def __init__(self, name: str, world_size: int, origin: FileOrigin | None = None) -> None:
        self.name = name
        self.origin = origin
        self.world_size = world_size
        self._ranks: dict[int, RankView] = {}
        self.ranks: Mapping[int, RankView] = self._ranks
        self.history = StepHistory(world_size)
        self.progress = JobProgress()
        self.replicas = ReplicaComparison()
        self.survived_pauses: dict[str | None, float] = {}  # by location: the longest quiet pause that ended by itself
        self.resumed_at = float("-inf")
        self.start_up_seconds = 0.0
        self.is_closed = False  # no more reports will come
        self.is_silence_explained = False
        """A detector or the bus has just failed, so that a node's silence says nothing about the node."""
        self.is_reconnecting = False
        """An outage is ending, and some ranks that are not heard may be about to report again."""
        self.restored_peers: PeersRecord | None = None
        self.layout = 0
        """A number that changes with its ranks, their identities and exporters, and whether they are recording."""
        self._places = itertools.count()
        self._awaited_since = np.full(world_size, np.inf)  # by rank: its last report, unless it has none or is gone
        self._idle_seconds = np.zeros(world_size)  # by rank, unless it is steady
        self._paused_at = np.full(world_size, np.inf)  # by rank: its last progress, if it waits
        self._deferred = DeferredReports(world_size)
        self._ended: dict[int, RankView] = {}
        self._unhooked: set[int] = set()  # they run, and are not recording
        self._unsteady: dict[int, RankView] = {}
        self._unsteady_in_order: list[RankView] | None = None
        self._noted_spots: list[str] | None = None  # the lines about what the ranks say is not monitored

    @property
    def has_processes(self) -> bool:
        """Hooks and exporters watch the ranks' processes.

        So their activity, stack samples, steps, checkpoints and exits are known, and so is any gap in their reports.
        """
        return self.origin is None

    @property
    def has_durations(self) -> bool:
        """How long the job ran and its ranks waited is known, and how far apart their events and faults were."""
        return self.origin is None

    @property
    def has_devices(self) -> bool:
        """Exporters list the GPUs and ports under the ranks, so it means something if a port or a GPU is absent."""
        return self.origin is None

    @property
    def is_final(self) -> bool:
        """This state is all that is analysed: no tick came before it, and none will follow. So no limit is awaited."""
        return self.origin is not None

    @property
    def awaits_late_endings(self) -> bool:
        """Ranks have ended during an outage, and the first to fail may be on a node that has yet to report again."""
        return self.is_reconnecting and bool(self._ended)

    @property
    def display_name(self) -> str:
        """The job as people know it."""
        first = next(iter(self.ranks.values()), None)
        return (first and first.identity.name) or self.name

    def culprit(self, rank: int) -> Culprit:
        """Return a rank as a culprit, with its node and GPU if it has a report."""
        view = self.ranks.get(rank)
        return view.culprit(None) if view and view.is_numbered else Culprit(rank=rank)

    def add_view(self, view: RankView) -> RankView:
        """Add a rank that is not in a steady group, and return it."""
        self._ranks[view.rank], view.place, self._noted_spots = view, next(self._places), None
        self.layout += 1
        self._index([view], view.rank, view.seen_at, view.report)
        return view

    def remove_view(self, rank: int) -> RankView:
        view = self._ranks.pop(rank)
        if view.group:
            view.group.end()
        view.stop_deferring()
        self._unsteady.pop(rank, None)
        self._ended.pop(rank, None)
        self._unhooked.discard(rank)
        self.layout += 1
        self._idle_seconds[rank], self._paused_at[rank] = 0.0, np.inf
        self._awaited_since[rank], self._unsteady_in_order, self._noted_spots = np.inf, None, None
        return view

    def update(self, report: RankReport, seen_at: float, exporter: str = "") -> RankView:
        """Take in a rank's report, and return that rank's view."""
        rank, activity = report.identity.rank, report.activity
        view = self._ranks.get(rank) or self.add_view(RankView(report, seen_at, self.origin))
        before = view.activity
        if report.ending is None and before.quiet_seconds > tuning.NOTABLE_PAUSE_SECONDS:
            self._record_recovery(before, activity)
        if report.blind_spots != view.fixed.blind_spots:
            self._noted_spots = None
        if report.identity != view.identity or (exporter, report.recording) != (view.exporter, view.fixed.recording):
            view.identity, view.exporter = shared_identity(report.identity), exporter
            self.layout += 1
        view.update(report, seen_at)
        self._index([view], rank, seen_at, report)
        self.progress.update(report, seen_at)
        self.add_fingerprints(view, report.fingerprints)
        if activity.starting_up:
            self.start_up_seconds = max(self.start_up_seconds, report.age)
        for block in as_blocks(report.steps) if report.steps else report.runs:
            self.history.add_block(rank, block, seen_at)
        if activity.stopped_seconds is None and before.stopped_seconds is not None and self._was_suspended(view):
            self.resumed_at = seen_at
        return view

    def update_alike(self, report: RankReport, reports: AlikeReports, ranks: Integers, places: Integers) -> None:
        """Take in a summary's report that stands for all of `ranks`, which are at `places` in `reports`.

        From one steady report to the next, nothing needs noting about a rank. So its view gets that when it is read.
        """
        is_calm = is_steady(report) and report.activity.quiet_seconds <= tuning.NOTABLE_PAUSE_SECONDS
        is_deferred = self._deferred.is_allowed[ranks] & is_calm
        self._deferred.put(reports, ranks[is_deferred], places[is_deferred])
        self._awaited_since[ranks[is_deferred]] = reports.times[places[is_deferred]]
        if not is_deferred.all():
            self._update_views(reports, ranks[~is_deferred], places[~is_deferred], is_calm)
        lead = self._ranks.get(-1 if self.progress.lead is None else self.progress.lead)
        of_lead = replace(report, identity=lead.identity) if lead and lead.alike is reports.report else report
        self.progress.update(of_lead, reports.times.item(places[0]))
        if report.activity.starting_up:
            self.start_up_seconds = max(self.start_up_seconds, report.age)

    def _update_views(self, reports: AlikeReports, ranks: Integers, places: Integers, is_calm: bool) -> None:
        """Give these ranks' views a summary's report at once. If that `is_calm`, their next ones may be deferred."""
        report, activity, has_resumed = reports.report, reports.report.activity, False
        views = list(map(self._ranks.__getitem__, ranks.tolist()))
        for view, positions, seen_at in zip(views, *reports.own_parts(places), strict=True):
            before = view.update_alike(report, positions, seen_at)
            if before.quiet_seconds > tuning.NOTABLE_PAUSE_SECONDS and report.ending is None:
                self._record_recovery(before, activity, AGE_STEP_SECONDS)
            if before.stopped_seconds is not None and activity.stopped_seconds is None:
                has_resumed = has_resumed or self._was_suspended(view)
            if is_calm and not view.stacks:
                view.start_deferring(self._deferred)
        self.resumed_at = views[0].seen_at if has_resumed else self.resumed_at
        self._index(views, ranks, reports.times[places], report)

    def add_fingerprints(self, view: RankView, fingerprints: Iterable[Fingerprint]) -> None:
        for fingerprint in fingerprints:
            # Replicas that are full of NaNs agree again, and that is no recovery.
            if not ((numerics := view.state.numerics) and numerics.may_be_spoiled_at(fingerprint.step)):
                self.replicas.add(view.rank, fingerprint, view.seen_at)

    def update_steady(self, group: SteadyGroup, ranks: SteadyRanks, seen_at: float) -> None:
        """Take in the next reports of a group of this job's ranks."""
        group.update(ranks, seen_at)
        self._awaited_since[group.indices] = seen_at
        if self.progress.hear_from(group.ranks, seen_at):
            for report in group.catch_up():
                self.progress.update(report, seen_at)
        for rank, fingerprints in ranks.fingerprints.items():
            for fingerprint in fingerprints if rank in group.ranks else ():
                self.replicas.add(rank, fingerprint, seen_at)
        for table in ranks.tables:
            if group.ranks.issuperset(table.ranks):
                self.history.add_table(table, seen_at)

    def _index(
        self, views: Sequence[RankView], ranks: int | Integers, seen_at: float | NDArray[np.float64], report: RankReport
    ) -> None:
        """Record what a tick asks of all ranks. `report` is the latest of each of `views`.

        A single view comes with plain numbers, which are several times as quick as arrays.
        """
        listed = [ranks] if isinstance(ranks, int) else ranks.tolist()
        ending, idle, has_more = report.ending, views[0].activity.idle_seconds, not is_steady(report)
        self._awaited_since[ranks] = np.inf if ending and ending.gone_age is not None else seen_at
        self._idle_seconds[ranks] = idle if has_more else 0.0
        self._paused_at[ranks] = seen_at - idle if report.frontier.wait and not ending else np.inf
        if not (report.recording or ending):
            self._unhooked.update(listed)
        elif self._unhooked:
            self._unhooked.difference_update(listed)
        count = len(self._unsteady)
        for index, belongs in ((self._unsteady, has_more), (self._ended, ending is not None)):
            if belongs:
                index.update((view.rank, view) for view in views)  # the view's own number takes no more memory
            elif index:
                for rank in listed:
                    index.pop(rank, None)
        if count != len(self._unsteady):
            self._unsteady_in_order = None

    def _record_recovery(self, before: Activity, after: Activity, error_seconds: float = 0.0) -> None:
        """Remember a long pause that has ended by itself, so that the same pause is no hang next time."""
        has_ended = after.quiet_seconds + error_seconds < before.quiet_seconds
        was_paused = before.stopped_seconds is None
        has_room = len(self.survived_pauses) < _MAX_SURVIVED
        if was_paused and has_room and has_ended and not before.starting_up:
            self.survived_pauses[before.location] = max(
                self.survived_pauses.get(before.location, 0.0), before.quiet_seconds
            )

    def _was_suspended(self, first_to_resume: RankView) -> bool:
        """Return whether all other ranks are still stopped, as when a scheduler has suspended the job.

        The time of a suspension does not count as waiting.
        """
        others = (view for view in self.ranks.values() if view is not first_to_resume and not view.ending)
        return all(view.activity.stopped_seconds is not None for view in others)

    @property
    def labels(self) -> dict[str, str]:
        return next(iter(self.ranks.values())).identity.labels

    @property
    def has_gpus(self) -> bool:
        identities = (view.identity for view in self.ranks.values())
        return any(item.gpu_uuid or item.gpu_model or item.pci_bus_id for item in identities)

    def normal_gap(self) -> float:
        """Return the longest pause of an ordinary step, or until steps are known, the longest of the start-up."""
        guesses = (view.activity.start_up_gap for view in self.ranks.values())
        return self.history.normal_gap() or max(guesses, default=0.0)

    def unsteady_views(self) -> Sequence[RankView]:
        """Return the ranks that have paused, ended or anything else to report, in the order of `ranks`."""
        if self._unsteady_in_order is None:
            self._unsteady_in_order = _in_order(self._unsteady.values())
        return self._unsteady_in_order

    def leading_views(self) -> Collection[RankView]:
        """Return enough ranks to tell how far the job has come. Steady groups move together, so one stands for all."""
        grouped = next((view for view in self.ranks.values() if view.group or view.alike), None)
        lead = self.ranks.get(-1 if self.progress.lead is None else self.progress.lead)
        distinct = {id(view.alike or view): view for view in self.unsteady_views()}
        return [*distinct.values(), grouped, lead or grouped] if grouped else self.ranks.values()

    def distinct_views(self) -> Collection[RankView]:
        """Return all ranks, but only one of those for which the same report has stood in a summary."""
        return {id(view.alike or view): view for view in self.ranks.values()}.values()

    def is_silent(self, view: RankView, now: float, silent_seconds: float) -> bool:
        """Return whether a rank's reports have ceased although its process is not known to be gone."""
        return now - view.seen_at > silent_seconds and view.gone_at is None

    def silent_ranks(self, now: float, silent_seconds: float) -> list[int]:
        if now - self._awaited_since.min() <= silent_seconds:
            return []
        silent: list[int] = np.flatnonzero(now - self._awaited_since > silent_seconds).tolist()
        return silent

    def silent_views(self, now: float, silent_seconds: float) -> list[RankView]:
        return _in_order(map(self._ranks.__getitem__, self.silent_ranks(now, silent_seconds)))

    def ended_views(self) -> list[RankView]:
        return _in_order(self._ended.values())

    def longest_idle(self) -> float:
        """Return the longest pause of any rank. One that is too short to make a rank unsteady may be missed."""
        return float(self._idle_seconds.max()) if self._unsteady else 0.0

    def paused_at(self) -> float | None:
        """Return when the first of the ranks that wait now made its last progress, or None if none waits."""
        first = float(self._paused_at.min()) if self._unsteady else np.inf
        return first if first < np.inf else None

    def missing_ranks(self) -> set[int]:
        """Return the ranks that have never been reported."""
        return set() if len(self.ranks) == self.world_size else set(range(self.world_size)) - self.ranks.keys()

    def unseen_ranks(self, now: float, silent_seconds: float) -> set[int]:
        """Return the ranks whose present state is not known: those that are missing, silent or not recording."""
        return self.missing_ranks().union(self._unhooked, self.silent_ranks(now, silent_seconds))

    def blind_spots(self, now: float, silent_seconds: float) -> list[str]:
        """Return a line for each part of the job that is not monitored."""
        if self.origin:
            return self.origin.blind_spots
        silent: defaultdict[str, list[RankView]] = defaultdict(list)
        for view in map(self._ranks.__getitem__, self.silent_ranks(now, silent_seconds)):
            silent[view.node].append(view)

        def line_of(node: str) -> str:
            seconds, ranks = now - max(view.seen_at for view in silent[node]), [view.rank for view in silent[node]]
            unseen = format.ranks_do(ranks, "is", "are")
            return f"no report from the exporter of {node} for {format.duration(seconds)}: {unseen} not monitored"

        spots = shortened_from(sorted(silent), line_of)
        if missing := self.missing_ranks():
            spots.append(f"no exporter has reported {format.ranks(missing)}")
        if self._noted_spots is None:
            noted: defaultdict[str, list[int]] = defaultdict(list)
            for view in self.ranks.values():
                for spot in view.fixed.blind_spots:
                    noted[spot].append(view.rank)
            self._noted_spots = shortened(f"{format.ranks(ranks)}: {spot}" for spot, ranks in noted.items())
        return spots + self._noted_spots


def _in_order(views: Iterable[RankView]) -> list[RankView]:
    return sorted(views, key=attrgetter("place"))


def shortened(lines: Iterable[str], most: int = _MAX_LISTED) -> list[str]:
    """Return the first `most` lines and a count of the rest. A single line more is kept, as the count takes one too."""
    return shortened_from(list(lines), str, most)


def shortened_from(items: Sequence[_Item], line_of: Callable[[_Item], str], most: int = _MAX_LISTED) -> list[str]:
    """Do what `shortened` does, and make only the lines that are kept."""
    if len(items) <= most + 1:
        return list(map(line_of, items))
    return [*map(line_of, items[:most]), f"... and {len(items) - most} more like these"]

"""What is known about one rank. Times are on the detector's clock."""

from collections import Counter
from collections.abc import Sequence
from sys import intern
from typing import Any, Final, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from stallwatch.incident import Culprit
from stallwatch.protocol import steady
from stallwatch.protocol.batch import Activity, CheckpointStatus, Frontier, Network, RankReport, Stack, SteadyRanks
from stallwatch.protocol.fields import Count, Text
from stallwatch.protocol.numerics import Numerics

from .alike_reports import DeferredReports
from .file_origin import FileOrigin
from .sharing import shared_frontier, shared_texts

_MANY_RANKS = 4096
# One of each for all ranks that come in summaries. Nothing changes them.
_NO_FRONTIER = Frontier()
_EMPTY: Final[list[Any]] = []
_NUMERICS = {is_off: Numerics(is_off=is_off) for is_off in (False, True)}
_IN_SUMMARIES: Final[dict[str, Any]] = {
    "frontier": _NO_FRONTIER, "activity": Activity(), "saver": None, "network": None, "stacks": [],
    "memory_growth": [],
}  # fmt: skip


class _SampleLimits(NamedTuple):
    """How many of a rank's reports have their stack samples kept."""

    least: int
    most: int
    seconds: float  # what `most` reports span at the shortest interval between batches


_SAMPLES = _SampleLimits(40, 240, 120.0)
_SAMPLES_OF_MANY = _SampleLimits(16, 48, 48.0)  # each report costs a job of 16,384 ranks 2 MB

_NOT_KEPT: Final[dict[str, Any]] = {
    "steps": [], "runs": [], "samples": {}, "packed_samples": b"", "fingerprints": [], "progress": None,
}  # fmt: skip

_pack, _decode_samples = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(dict[Text, Count]).decode

_decode_reached = msgspec.msgpack.Decoder(dict[str, int]).decode

_Samples = tuple[float, bytes, bool]
"""When they were reported, the packed samples, and whether those are of all steady ranks on the node."""


class RankView:
    """The latest report of one rank, and what is remembered from its earlier ones.

    While the rank is in a `SteadyGroup`, its reports are decoded only when `report`, `frontier`, `activity` or
    `advanced_at` is read. Code that goes over all ranks at each tick must keep to the other attributes. Likewise, a
    rank that came in a summary gets a `report` and a `frontier` of its own only when they are read. While it
    stays steady there, its reports wait in `DeferredReports` until any part of them is read, `seen_at` included.
    """

    __slots__ = (
        "_activity",
        "_advanced_at",
        "_alike",
        "_deferred",
        "_frontier",
        "_has_own_frontier",
        "_has_own_report",
        "_network",
        "_packed_reached",
        "_sample_limits",
        "_samples",
        "_seen_at",
        "_started_at",
        "_unpacked_reached",
        "ending",
        "exporter",
        "fixed",
        "group",
        "group_titles",
        "has_process",
        "identity",
        "in_phase_at",
        "is_numbered",
        "place",
        "rank",
        "ring",
        "stacks",
        "stacks_at",
    )

    def __init__(
        self, report: RankReport, seen_at: float, origin: FileOrigin | None = None, activity: Activity | None = None
    ) -> None:
        """`activity` is the last before the rank ended, if that is not the report's."""
        self.fixed = report
        """A report in which only the `steady.MovingPart` may be out of date."""
        # Copies of what is read most, since in a large job each further object is a miss in the CPU's cache.
        self.identity, self.ring, self.rank = report.identity, report.ring, report.identity.rank
        self._frontier, self._activity, self.ending = report.frontier, activity or report.activity, report.ending
        self.has_process = origin is None
        """As `JobState.has_processes`."""
        self.is_numbered = origin is None or origin.unnumbered != self.rank
        self._seen_at = seen_at
        self.group: SteadyGroup | None = None
        self._alike: RankReport | None = None
        self._deferred: DeferredReports | None = None
        self._has_own_report, self._network = True, report.network
        self._has_own_frontier, self._packed_reached, self._unpacked_reached = True, b"", b""
        self._started_at = 0.0  # of its process: summaries do not have its own age
        self.place = 0  # among its job's ranks, in the order in which they came
        self.in_phase_at = float("-inf")  # when it was last seen within the limit of a declared phase
        self._advanced_at = dict.fromkeys(report.frontier.reached, seen_at - self._activity.idle_seconds)
        self.exporter = ""
        self.stacks: list[Stack] = []
        self.stacks_at = 0.0
        self._sample_limits = _SAMPLES if self.identity.world_size <= _MANY_RANKS else _SAMPLES_OF_MANY
        self._samples: list[_Samples] = []  # packed, to a fifth of their size
        self.group_titles: dict[str, str] = {}

    @property
    def seen_at(self) -> float:
        if self._deferred:
            self._catch_up(self._deferred)
        return self._seen_at

    @property
    def alike(self) -> RankReport | None:
        """The report that has stood for it, if it last came in a summary."""
        if self._deferred:
            self._catch_up(self._deferred)
        return self._alike

    @property
    def report(self) -> RankReport:
        """The latest report, without its steps, samples, fingerprints and progress."""
        if self.group:
            self.group.catch_up()
        elif (alike := self.alike) and not self._has_own_report:
            self._make_own_report(alike)
        return self.fixed

    @property
    def frontier(self) -> Frontier:
        if self.group:
            self.group.catch_up()
        elif (alike := self.alike) and not self._has_own_frontier:
            self._make_own_frontier(alike)
        return self._frontier

    @property
    def state(self) -> RankReport:
        """The latest report, or one that stands for it in a summary. That has another's identity and no positions."""
        return self.alike or self.report

    @property
    def saver(self) -> CheckpointStatus | None:
        return (self.alike or self.report).saver

    @property
    def reached(self) -> dict[str, int]:
        """Its `frontier.reached`. Those of a summary are not kept once decoded, since all ranks' may be read."""
        if self.alike and self._packed_reached != self._unpacked_reached:
            return _decode_reached(self._packed_reached)
        return (self._frontier if self._alike else self.frontier).reached

    @property
    def packed_reached(self) -> bytes:
        """Its positions as its last summary had them."""
        return self._packed_reached if self.alike else b""

    @property
    def network(self) -> Network | None:
        if self._alike:
            return self._network
        return (self.report if self.fixed.network else self.fixed).network

    @network.setter
    def network(self, network: Network) -> None:
        """Set what a summary has of its node's network."""
        self._network, self._has_own_report = network, False

    @property
    def activity(self) -> Activity:
        """What it does, or last did before it ended."""
        if self.group:
            self.group.catch_up()
        elif self._deferred:
            self._catch_up(self._deferred)
        return self._activity

    @property
    def advanced_at(self) -> dict[str, float]:
        """By channel, when the rank was first known to be at its present position, or for a steady rank, last seen."""
        _ = self.frontier
        return self._advanced_at

    @property
    def has_durations(self) -> bool:
        """As `JobState.has_durations`."""
        return self.has_process

    @property
    def has_pair_counts(self) -> bool:
        """The numbers of its sends and receives are real counts, which mean the same at both ends."""
        return self.has_process

    @property
    def title(self) -> str:
        """How a sentence about this rank begins."""
        return f"Rank {self.rank}" if self.is_numbered else "A process"

    @property
    def node(self) -> str:
        return self.identity.node or "an unknown node"

    @property
    def ended_at(self) -> float | None:
        """When the rank failed or began to exit, or None."""
        return self.seen_at - self.ending.age if self.ending else None

    @property
    def gone_at(self) -> float | None:
        """When its process was gone, which can be well after `ended_at`, or None."""
        return self.seen_at - self.ending.gone_age if self.ending and self.ending.gone_age is not None else None

    def update(self, report: RankReport, seen_at: float) -> None:
        """Take in a whole report that has the view's `identity`. The rank leaves its steady group, which ends that."""
        if self.group:
            self.group.end()
        self.stop_deferring()
        self._alike = None
        is_of_many = self.identity.world_size > _MANY_RANKS and bool(report.frontier.groups)
        frontier = shared_frontier(report.frontier, self._frontier) if is_of_many else report.frontier
        settings = report.nccl_settings and shared_texts(report.nccl_settings)
        titles = report.group_titles and shared_texts(report.group_titles)
        self.ring = self.ring if report.ring == self.ring else report.ring
        same: dict[str, Any] = {"ring": self.ring, "identity": self.identity, "nccl_settings": settings}
        # Free the report's steps and samples at once: while they are in the CPU's cache, that costs far less.
        self._set(replace(report, frontier=frontier, group_titles=titles, **same, **_NOT_KEPT), seen_at)
        self.ending = report.ending
        if report.stacks:
            self.stacks, self.stacks_at = report.stacks, seen_at
        self._follow(report, seen_at)
        if samples := report.packed_samples or report.samples:
            self.add_samples(samples, seen_at)
        self.group_titles = titles or self.group_titles

    def update_alike(self, report: RankReport, reached: bytes, seen_at: float) -> Activity:
        """Take in a summary's report and the rank's own positions, after `pack`. Return its activity until now."""
        if self._deferred:
            self.stop_deferring()
        before = self._activity
        self._alike, self._packed_reached, self._has_own_frontier, self._seen_at = report, reached, False, seen_at
        self.ending, self._has_own_report = report.ending, False
        if report.ending is None:
            self._activity = report.activity
        if self.stacks or report.activity.phase:
            self._follow(report, seen_at)
        if report.asked_to_stop or report.gpu_error or report.comm_error:  # these last, and are read from `fixed`
            self._make_own_report(report)
        return before

    def start_deferring(self, deferred: DeferredReports) -> None:
        """Take its next reports from `deferred`, which gets them for as long as they are steady."""
        self._deferred, deferred.is_allowed[self.rank] = deferred, True

    def stop_deferring(self) -> None:
        if deferred := self._deferred:
            self._catch_up(deferred)
            self._deferred, deferred.is_allowed[self.rank] = None, False

    def _catch_up(self, deferred: DeferredReports) -> None:
        if latest := deferred.take(self.rank):
            self._alike, self._packed_reached, self._seen_at = latest
            self._activity, self._has_own_report, self._has_own_frontier = latest[0].activity, False, False

    def pack(self) -> None:
        """Keep the latest report as a summary would have it, and drop what summaries do not keep up to date."""
        if self.group:
            self.group.end()
        report = self.report
        self._started_at, self._samples, self._advanced_at = self.seen_at - report.age, [], {}
        numerics = report.numerics and _NUMERICS[report.numerics.is_off]
        self.fixed = replace(report, numerics=numerics, blind_spots=report.blind_spots or _EMPTY, **_IN_SUMMARIES)
        self._frontier, self._network, self.stacks = _NO_FRONTIER, report.network, self.stacks or _EMPTY
        self._unpacked_reached, frontier = b"", report.frontier
        without = replace(frontier, reached={})
        self.update_alike(replace(report, frontier=without), _pack(frontier.reached), self.seen_at)

    def _make_own_frontier(self, alike: RankReport) -> None:
        reached = self._frontier.reached
        if self._packed_reached != self._unpacked_reached:
            reached = {intern(channel): seq for channel, seq in _decode_reached(self._packed_reached).items()}
            self._note_advance(reached, self.seen_at)
        self._unpacked_reached, self._has_own_frontier = self._packed_reached, True
        self._frontier = replace(alike.frontier, reached=reached)

    def _make_own_report(self, alike: RankReport) -> None:
        own = self.fixed
        self.fixed = replace(
            alike,
            ring=own.ring,
            identity=own.identity,
            age=max(0.0, self.seen_at - self._started_at),
            pid=own.pid,
            frontier=self.frontier,
            blind_spots=own.blind_spots,
            nccl_settings=own.nccl_settings,
            nccl_log=own.nccl_log,
            network=self._network,
        )
        self._has_own_report = True

    def _follow(self, report: RankReport, seen_at: float) -> None:
        """Note that the rank is in a declared phase, and drop its stacks if it has moved since they were taken."""
        activity = report.activity
        if activity.phase and activity.phase.age <= activity.phase.timeout_seconds:
            self.in_phase_at = seen_at
        if self.stacks and report.ending is None and seen_at - activity.idle_seconds > self.stacks_at:
            self.stacks = []

    def _note_advance(self, reached: dict[str, int], seen_at: float) -> None:
        advanced_at, earlier = self._advanced_at, self._frontier.reached
        if reached != earlier:
            for channel, count in reached.items():
                if earlier.get(channel) != count:
                    advanced_at[channel] = seen_at
            if len(advanced_at) > len(reached):
                self._advanced_at = {channel: time for channel, time in advanced_at.items() if channel in reached}

    def _set(self, report: RankReport, seen_at: float) -> None:
        self._note_advance(report.frontier.reached, seen_at)
        self.fixed = replace(report, progress=None) if report.progress else report
        self._seen_at, self._frontier = seen_at, report.frontier
        if report.ending is None:
            self._activity = report.activity

    @property
    def samples(self) -> list[tuple[float, dict[str, int]]]:
        """The time of each kept report, and how often the rank was sampled at each line of code in it."""
        return [(entry[0], found) for entry in self._samples if (found := self._unpacked(entry))]

    def add_samples(self, samples: dict[str, int] | bytes, seen_at: float) -> None:
        self._keep((seen_at, samples if isinstance(samples, bytes) else _pack(samples), False))

    def _keep(self, entry: _Samples) -> None:
        kept, (least, most, seconds) = self._samples, self._sample_limits
        kept.append(entry)
        while len(kept) > most or (len(kept) > least and entry[0] - kept[0][0] >= seconds):
            del kept[0]

    def samples_since(self, time: float) -> Counter[str]:
        """Return how often the rank was sampled at each line of code since `time`."""
        total: Counter[str] = Counter()
        for entry in self._samples:
            if entry[0] > time:
                total.update(self._unpacked(entry))
        return total

    def _unpacked(self, entry: _Samples) -> dict[str, int]:
        _, packed, is_of_node = entry
        try:
            return steady.samples_of(self.rank, packed) if is_of_node else _decode_samples(packed)
        except (msgspec.MsgspecError, UnicodeError):  # an exporter packed them, and nothing has checked them yet
            return {}

    def culprit(self, location: str | None) -> Culprit:
        identity = self.identity
        rank = identity.rank if self.is_numbered else None
        return Culprit(rank, identity.node, identity.gpu_uuid, identity.pci_bus_id, location=location)


class SteadyGroup:
    """The ranks of one job on one node, for as long as their batches have the same `SteadyRanks.fixed`."""

    __slots__ = ("_moving", "fixed", "indices", "ranks", "views")

    def __init__(self, fixed: bytes, views: Sequence[RankView]) -> None:
        """The `views` have just been given the whole reports that `fixed` belongs to."""
        self.fixed, self.views = fixed, views
        self.ranks = frozenset(view.rank for view in views)
        self.indices = np.array([view.rank for view in views])
        self._moving = b""  # that the views have yet to be given
        for view in views:
            view.group = self

    @property
    def has_ended(self) -> bool:
        return not self.views

    def update(self, ranks: SteadyRanks, seen_at: float) -> None:
        self._moving, entry = ranks.moving, (seen_at, ranks.samples, True)
        for view in self.views:
            view._seen_at = seen_at
            if entry[1]:
                view._keep(entry)

    def catch_up(self) -> Sequence[RankReport]:
        """Give the views their latest reports, and return those if they are new. Damaged ones are passed over."""
        if not self._moving:
            return ()
        moving, self._moving = self._moving, b""
        reports = steady.whole_reports([view.fixed for view in self.views], moving) or ()
        for view, report in zip(self.views, reports, strict=False):
            view._set(report, view.seen_at)
        return reports

    def end(self) -> None:
        self.catch_up()
        for view in self.views:
            view.group = None
        self.views = ()

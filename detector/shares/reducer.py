"""Decides which batches the leader needs whole, and reduces the others to parts of a summary."""

import contextlib
import itertools
import zlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import replace

from stallwatch.devices.status import Devices
from stallwatch.protocol.batch import BATCH_LIMIT_BYTES, BATCH_SECONDS, Batch, RankReport, StepTable
from stallwatch.protocol.steady import fixed_reports, whole_reports
from stallwatch.protocol.step_blocks import as_blocks, as_table
from stallwatch.protocol.tokens import Principal

from .. import tuning
from ..evidence.charts.traces import Trace
from ..state.patterns import RankPatterns
from ..state.summary import JobPart, NodeBrief
from .alike import AlikeFinder
from .messages import NodeRoute, OwnedBatch, Summary, SummaryReply, WholeBatch
from .steps import StepJoiner, UsualCalls

_READINGS_SECONDS = 60.0  # between two briefs with the readings of healthy devices
_WHOLE_SECONDS = 900.0  # between two whole batches, at which the leader checks its limits again
_FORGET_SECONDS = 60.0
_MAX_WHOLE_RANKS = 1024  # in one summary, since the leader does nothing else while it takes that in

_of_gpu = attrgetter("uuid", "pci_bus_id", "is_up", "limit_watts", "processes", "nvlink_domain", "nics", "slices")
_of_port = attrgetter("name", "model", "link_layer", "is_active", "rate")
_of_rank = attrgetter("ring", "identity", "pid", "blind_spots", "recording", "nccl_settings", "nccl_log")


class ReceivedBatch(NamedTuple):
    """A batch whose sender may report it."""

    batch: Batch
    body: bytes
    principal: Principal
    taken_at: float


class _Fixed(NamedTuple):
    reports: list[RankReport]
    size: int  # in bytes


@dataclass(slots=True)
class _Node:
    """What the leader knows of one exporter."""

    heard_at: float
    based_on: int | None = None  # the number of its last whole batch
    lasting: object = None  # what that batch has said, and briefs do not
    titles: dict[str, dict[str, str]] = field(default_factory=dict)  # of its groups, by ring
    whole_at: float = 0.0  # when the next whole batch is due
    devices: object = None  # all of them but their readings
    readings_at: float = 0.0  # when those are next due
    calls: defaultdict[int, UsualCalls] = field(default_factory=lambda: defaultdict(UsualCalls))
    fixed: dict[bytes, _Fixed] = field(default_factory=dict)  # its last steady ranks, decoded
    trace: Trace | None = None
    has_sent_trace: bool = False
    job: Hashable = None
    rings: object = None  # the ranks of its last whole batch, and their jobs
    route: NodeRoute | None = None  # that the leader has given for those


@dataclass
class _Part:
    steps: StepJoiner
    alike: AlikeFinder = field(default_factory=AlikeFinder)
    nodes: list[NodeBrief] = field(default_factory=list)
    members: int = 0


class Reducer:
    """Makes the summaries of one share. It holds nothing that the next batches do not have again.

    The leader gets a whole batch of each node first, and again whenever the node's ranks change. After that it gets
    briefs of the nodes that run one job of more than `most_whole_ranks`, and in a large fleet of those that are idle.
    Of a node whose jobs all have other owners, it gets briefs without ranks.
    """

    def __init__(self, name: str, most_whole_ranks: int = tuning.MAX_RANKS_ALL_SEARCHED) -> None:
        self._name, self._most_whole_ranks = name, most_whole_ranks
        self._nodes: dict[str, _Node] = {}
        self._patterns: dict[Hashable, RankPatterns] = {}  # by job
        self._detailed: frozenset[str] = frozenset()
        self._is_fleet_large = False
        self._pruned_at = float("-inf")

    @property
    def nodes(self) -> int:
        """How many exporters have reported lately."""
        return len(self._nodes)

    def summarise(self, batches: Iterable[ReceivedBatch], now: float) -> tuple[Summary, list[ReceivedBatch]]:
        """Return a summary of at most one batch from each exporter, and the batches that must wait for the next."""
        self._prune(now)
        whole: list[WholeBatch] = []
        parts: dict[Hashable, _Part] = {}
        left, room = [], _MAX_WHOLE_RANKS
        for received in batches:
            batch = received.batch
            node = self._nodes.get(batch.exporter) or self._nodes.setdefault(batch.exporter, _Node(now))
            if room <= 0 and node.based_on is None:
                left.append(received)
                continue
            node.heard_at, fixed = now, _decode_fixed(batch, node)
            if node.route and (fixed is None or _rings(received, fixed) != node.rings):
                node.route = node.based_on = None
            if node.route and node.route.has_all_ranks:
                batch = replace(batch, ranks=[], steady=[], answers=[])
            reports = None if fixed is None else self._reports(batch, node)
            node.job = _job_of(reports[0]) if reports else None
            if reports is not None:
                _add_readings(node, received)
            if reports is not None and self._can_be_brief(received, reports, node):
                if node.job not in parts:
                    size = reports[0].identity.world_size if reports else 1
                    parts[node.job] = _Part(StepJoiner(self._patterns.setdefault(node.job, RankPatterns(size))))
                _add_brief(parts[node.job], received._replace(batch=batch), reports, node, now)
            elif room <= 0 and batch.exporter not in self._detailed:
                left.append(received)
            else:
                whole.append(self._whole(received, reports, node, now))
                node.rings = None if fixed is None else _rings(received, fixed)
                room -= 1 + len(batch.ranks) + sum(map(len, fixed or ()))
        joined = [JobPart(part.nodes, part.alike.found(), part.steps.columns()) for part in parts.values()]
        return Summary(self._name, whole, joined), left

    def pass_on_whole(self, batches: Iterable[ReceivedBatch], now: float) -> Summary:
        """Return a summary for which nothing in the batches is looked at."""
        whole = []
        for received in batches:
            node = self._nodes[received.batch.exporter] = _Node(now)
            whole.append(self._whole(received, None, node, now))
        return Summary(self._name, whole, [])

    def take_reply(self, summary: Summary, reply: SummaryReply) -> None:
        self._detailed, self._is_fleet_large = reply.detailed, reply.usual.batch_seconds > BATCH_SECONDS
        for whole in summary.whole:
            self._nodes[whole.exporter].route = reply.routes.get(whole.exporter)
        for node in filter(None, map(self._nodes.get, (*reply.unknown, *reply.refusals))):
            node.based_on = node.route = None

    def for_owners(self, received: ReceivedBatch, now: float) -> list[OwnedBatch]:
        """Return a batch that the leader has taken in, for each other detector that needs it."""
        node = self._nodes.get(received.batch.exporter)
        routes = node.route.owners if node and node.route else ()
        return [OwnedBatch(received.principal, received.body, now - received.taken_at, route) for route in routes]

    def note_lost_owner(self, exporter: str) -> None:
        """Note that an owner has not taken a batch, so that the leader is asked again who is to get it."""
        if node := self._nodes.get(exporter):
            node.based_on = None

    def note_loss(self, summary: Summary) -> None:
        """Note that the leader may not have got a summary. Its exporters will send their batches again."""
        for brief in (brief for part in summary.parts for brief in part.nodes):
            node = self._nodes[brief.exporter]
            node.devices = None
            node.calls.clear()
        for whole in summary.whole:  # its route may be for other ranks
            self._nodes[whole.exporter].route = None

    def _reports(self, batch: Batch, node: _Node) -> list[RankReport] | None:
        """Return the batch's reports by rank, or None unless a brief could stand for them."""
        if len(batch.steady) > 1 or batch.devices is None or not batch.devices.is_site:
            return None
        reports = list(batch.ranks)
        for ranks in batch.steady:
            fixed = node.fixed[ranks.fixed].reports
            if not self._is_large(fixed[0]) or (steady := whole_reports(fixed, ranks.moving)) is None:
                return None
            reports += steady
        if not reports:
            return reports if self._is_fleet_large or node.route else None
        jobs, by_rank = set(map(_job_of, reports)), {report.identity.rank: report for report in reports}
        if len(jobs) > 1 or len(by_rank) < len(reports) or not self._is_large(reports[0]):
            return None
        return [by_rank[rank] for rank in sorted(by_rank)]

    def _is_large(self, report: RankReport) -> bool:
        return report.identity.world_size > self._most_whole_ranks

    def _can_be_brief(self, received: ReceivedBatch, reports: list[RankReport], node: _Node) -> bool:
        batch = received.batch
        if node.based_on is None or batch.number <= node.based_on or received.taken_at >= node.whole_at:
            return False
        if batch.exporter in self._detailed or batch.last or batch.was_suspended:
            return False
        if any(
            item.stacks or (item.group_titles and item.group_titles != node.titles.get(item.ring)) for item in reports
        ):
            return False
        return node.lasting == _lasting(received, reports)

    def _whole(self, received: ReceivedBatch, reports: list[RankReport] | None, node: _Node, now: float) -> WholeBatch:
        batch, readings = received.batch, None
        if reports is None:
            node.based_on = node.trace = node.lasting = None
        else:
            node.whole_at = _next_due(received, _WHOLE_SECONDS)
            node.devices, node.readings_at = _layout(batch.devices), _next_due(received, _READINGS_SECONDS)
            node.based_on, node.lasting = batch.number, _lasting(received, reports)
            node.titles = {item.ring: item.group_titles or node.titles.get(item.ring, {}) for item in reports}
            node.calls.clear()
        is_detailed = batch.exporter in self._detailed
        if is_detailed and node.trace and not node.has_sent_trace:
            readings = node.trace.packed(now)
        node.has_sent_trace, is_summarised = is_detailed, reports is not None and not is_detailed
        delay = now - received.taken_at
        return WholeBatch(batch.exporter, received.principal, received.body, delay, is_summarised, readings)

    def _prune(self, now: float) -> None:
        if now - self._pruned_at > _FORGET_SECONDS / 4:
            self._pruned_at = now
            self._nodes = {name: node for name, node in self._nodes.items() if now - node.heard_at < _FORGET_SECONDS}
            jobs = {node.job for node in self._nodes.values()}
            self._patterns = {job: patterns for job, patterns in self._patterns.items() if job in jobs}


def _next_due(received: ReceivedBatch, interval: float) -> float:
    """Return when the batch's node is next due for something that it sends once in each `interval`.

    Each node has a fixed place in the interval. Counted from the last time, all nodes of a job would be due together,
    since its start makes them all send whole batches.
    """
    place = interval * zlib.crc32(received.batch.exporter.encode()) / 2**32
    return received.taken_at + interval - (received.taken_at - place) % interval


def _decode_fixed(batch: Batch, node: _Node) -> list[list[RankReport]] | None:
    """Return the fixed parts of the steady ranks, or None if they are invalid. Keep them for the next batch."""
    known, node.fixed, room = node.fixed, {}, BATCH_LIMIT_BYTES
    for ranks in batch.steady:
        try:
            fixed = node.fixed[ranks.fixed] = known.get(ranks.fixed) or _Fixed(*fixed_reports(ranks.fixed, room))
        except ValueError:
            return None
        if (room := room - fixed.size) <= 0:
            return None
    return [node.fixed[ranks.fixed].reports for ranks in batch.steady]


def _rings(received: ReceivedBatch, fixed: list[list[RankReport]]) -> object:
    """Return what the leader's route rests on."""
    reports = itertools.chain(received.batch.ranks, *fixed)
    return received.principal, Counter((report.ring, _job_of(report)) for report in reports)


def _job_of(report: RankReport) -> Hashable:
    """Return what the ranks of one part have in common. The leader decides which attempt each belongs to."""
    identity, labels = report.identity, report.identity.labels
    return identity.job, identity.launch, identity.world_size, labels.get("user"), labels.get("namespace")


def _lasting(received: ReceivedBatch, reports: Sequence[RankReport]) -> object:
    batch = received.batch
    spots = (batch.blind_spots, batch.devices and batch.devices.blind_spots)
    return batch.life, batch.node, received.principal, spots, [(*_of_rank(r), r.network is None) for r in reports]


def _layout(devices: Devices | None) -> object:
    """Return all but the readings of healthy devices, or None if there is a fault."""
    if devices is None or devices.faults:
        return None
    return list(map(_of_gpu, devices.gpus)), list(map(_of_port, devices.ports)), devices.boot, devices.is_starting


def _add_readings(node: _Node, received: ReceivedBatch) -> None:
    devices = received.batch.devices
    if devices and (devices.gpus or devices.ports):
        node.trace = Trace.continued(node.trace, devices, len(devices.faults), received.taken_at)


def _add_brief(part: _Part, received: ReceivedBatch, reports: list[RankReport], node: _Node, now: float) -> None:
    batch, delay, devices = received.batch, now - received.taken_at, None
    layout = _layout(batch.devices)
    if layout is None or layout != node.devices or received.taken_at >= node.readings_at:
        devices, node.devices, node.readings_at = batch.devices, layout, _next_due(received, _READINGS_SECONDS)
    members = {report.identity.rank: number for number, report in enumerate(reports, part.members)}
    fingerprints = {report.identity.rank: report.fingerprints for report in batch.ranks if report.fingerprints}
    for ranks in batch.steady:
        fingerprints |= {rank: own for rank, own in ranks.fingerprints.items() if rank in members}
    networks = {report.identity.rank: report.network for report in reports if report.network}
    assert node.based_on is not None
    head = (batch.exporter, batch.life, batch.number, node.based_on, delay, len(reports))
    part.nodes.append(NodeBrief(*head, devices, networks, fingerprints, batch.answers))
    part.alike.add_node(part.members, reports, delay)
    for table in _tables(batch):
        part.steps.add(table, members, node.calls)
    part.members, node.has_sent_trace = part.members + len(reports), False


def _tables(batch: Batch) -> Iterator[StepTable]:
    for report in batch.ranks:
        for block in as_blocks(report.steps) if report.steps else report.runs:
            with contextlib.suppress(ValueError):  # it is damaged
                yield as_table([(report.identity.rank, block)])
    for ranks in batch.steady:
        yield from ranks.tables

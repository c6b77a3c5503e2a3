"""Rebuilds the state of jobs and devices from a snapshot, for a replay."""

from collections import Counter

import numpy as np
from msgspec import msgpack
from msgspec.structs import astuple, replace

from ..analysis.analyzer import JobAnalyzer
from ..analysis.devices.transport import TrafficTotals
from ..state.file_origin import FileOrigin
from ..state.hardware import DeviceFault, Hardware
from ..state.history import RestoredHistory
from ..state.job import JobState
from ..state.rank_view import RankView
from ..state.step_window import FIELDS, StepValues, StepWindow
from ..state.transfers import TransferTable
from .snapshot import AlikeRecord, AnalyzerMemory, JobRecord, NodeRecord, RankRecord, StepsRecord

_NEVER = float("-inf")

_decode_reached = msgpack.Decoder(dict[str, int]).decode


def restored_job(record: JobRecord) -> JobState:
    size = record.world_size
    job = JobState(record.name, size, FileOrigin(*astuple(record.hindsight)) if record.hindsight else None)
    job.history = RestoredHistory(size, _steps(record.recent, size), _steps(record.baseline, size), record.normal_gap)
    job.history.updated_at, job.history.device_timed = record.stepped_at, record.device_timed
    job.survived_pauses, job.start_up_seconds, job.is_closed = (
        dict(record.survived),
        record.start_up_seconds,
        record.is_closed,
    )
    job.resumed_at = _NEVER if record.resumed_at is None else record.resumed_at
    job.is_silence_explained, job.is_reconnecting = record.is_silence_explained, record.is_reconnecting
    job.replicas.differences = {("", place): found for place, found in enumerate(record.differences)}
    for item in record.ranks:
        rank = job.add_view(_view(item, job.origin)).rank
        counts = Counter({call[:3]: call[3] for call in item.calls})
        job.history.calls.restore(rank, item.last_step, item.steps, counts, Counter(item.elements))
    for alike in record.alike:
        _add_alike(alike, job)
    job.restored_peers = record.peers
    return job


def _add_alike(record: AlikeRecord, job: JobState) -> None:
    """Raises ValueError if the record is damaged."""
    own = (record.ranks, record.nodes, record.gpu_uuids, record.seen_at, record.reached, record.networks)
    for rank, node, gpu_uuid, seen_at, reached, network in zip(*own, strict=True):
        identity = replace(record.report.identity, rank=rank, node=node, gpu_uuid=gpu_uuid)
        frontier = replace(record.report.frontier, reached=_decode_reached(reached))
        report = replace(record.report, ring=f"rank-{rank}", identity=identity, frontier=frontier, network=network)
        job.add_view(RankView(report, seen_at))


def restored_hardware(records: list[NodeRecord], now: float) -> Hardware:
    hardware = Hardware()
    for record in records:
        hardware.update(record.name, "", record.name, record.devices, now if record.seen_at is None else record.seen_at)
        if node := hardware.of_exporter(record.name):
            node.faults = [DeviceFault(node.name, *astuple(fault)) for fault in record.faults]
            if record.seen_at is None:
                node.reports.clear()
                node.has_site_exporter = False
            hardware.index(node)
    return hardware


def restored_analyzer(job: JobState, memory: AnalyzerMemory) -> JobAnalyzer:
    analyzer = JobAnalyzer(job)
    analyzer.onsets = {(kind, frozenset(ranks)): (began, found) for kind, ranks, began, found in memory.onsets}
    analyzer.transport.first = {rank: TrafficTotals(*totals) for rank, totals in memory.traffic}
    return analyzer


def _view(record: RankRecord, origin: FileOrigin | None) -> RankView:
    view = RankView(record.report, record.seen_at, origin, record.activity)
    view.in_phase_at = _NEVER if record.in_phase_at is None else record.in_phase_at
    view.advanced_at.update(record.advanced_at)
    view.stacks, view.stacks_at, view.group_titles = record.stacks, record.seen_at, record.group_titles
    for seen_at, samples in record.samples:
        view.add_samples(samples, seen_at)
    return view


def _steps(record: StepsRecord | None, world_size: int) -> StepWindow | None:
    if record is None:
        return None
    ranks = np.arange(world_size) if record.ranks is None else np.array(record.ranks, np.int64)
    if not (np.diff(ranks, append=world_size) > 0).all():
        raise ValueError("the ranks of its steps are not those of its job")
    shape = (len(record.rows), len(ranks))
    columns = {name: np.frombuffer(data, "<f4").reshape(shape) for name, data in record.values.items()}
    absent = np.where(np.isfinite(columns["seconds"]), 0, np.nan)  # a field that is newer than the snapshot
    values, (slots, places) = StepValues(*shape), np.indices(shape).reshape(2, -1)
    values.write(slots, places, np.column_stack([columns.get(name, absent).ravel() for name in FIELDS]))
    transfers = [
        {name: np.nan if seconds is None else seconds for name, seconds in row.items()} for row in record.transfers
    ]
    return StepWindow(np.array(record.rows, np.int64), values, TransferTable.of_dicts(transfers), ranks=ranks)

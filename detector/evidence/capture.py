"""Takes a snapshot of the state behind a verdict. It shares the reports, which never change, and copies the rest."""

import itertools
import math
from collections import defaultdict
from typing import Any

from msgspec.structs import replace

from stallwatch.config.settings import Settings

from ..analysis.analyzer import JobAnalyzer
from ..analysis.slow.examined import examine
from ..analysis.slow.peer_groups import PeerColumns
from ..incidents.tracked import TrackedIncident
from ..state.cluster import ClusterState
from ..state.hardware import DeviceFault, NodeView
from ..state.job import JobState
from ..state.rank_view import RankView
from ..state.step_window import FIELDS, StepWindow
from .snapshot import (
    AlikeRecord,
    AnalyzerMemory,
    FaultRecord,
    FileOriginRecord,
    JobRecord,
    NodeRecord,
    RankRecord,
    Snapshot,
    StepsRecord,
)
from .snapshot_json import packed_ranks

_SAMPLED_PEERS = 64  # more than a straggler's lines of code are compared with
_PACKED_RANKS = 4096  # the reports of more would stay in memory beside their successors, until they are stored
_MOST_OWN_RECORDS = 2048  # for culprits, and for silent ranks. With more, no verdict rests on the details of each
_FROM_ALL_CALLS = ("slow_network", "misconfiguration")  # these verdicts rest on the calls of every rank
_VERDICT_SETTINGS: Any = {
    **dict.fromkeys(("thresholds", "causes", "xids"), True),
    "remediation": {"same_step_failures", "restart_seconds", "horizon_seconds"},
}


def capture(tracked: TrackedIncident, cluster: ClusterState, memory: AnalyzerMemory, settings: Settings) -> Snapshot:
    """Return a snapshot of all that a replay needs to reach the incident's verdict again."""
    subject = tracked.attempt.job if tracked.attempt else None
    blamed = [cluster.hardware.nodes[name] for name in tracked.incident.nodes if name in cluster.hardware.nodes]
    if tracked.incident.kind == "hang" and subject is None:
        blamed += [node for name in tracked.exporters if (node := cluster.hardware.nodes.get(name))]
    others = [] if subject else [job for job in cluster.jobs if not cluster.nodes_of(job).keys().isdisjoint(blamed)]
    nodes = dict.fromkeys(itertools.chain(blamed, *(cluster.nodes_of(job) for job in filter(None, [subject, *others]))))
    # Whether a fault is one node's depends on how many others show it, and on how many could.
    nodes |= {node: None for node in cluster.hardware.nodes.values() if node.faults}
    nodes |= dict.fromkeys(enough_nodes(cluster))
    return Snapshot(
        cluster.now,
        _job(subject, tracked, cluster) if subject else None,
        [_job(job, None, cluster) for job in others],
        [node_record(node, node.faults) for node in nodes],
        memory,
        settings.model_copy(update={"thresholds": cluster.thresholds}).model_dump(
            mode="json", include=_VERDICT_SETTINGS
        ),
    )


def enough_nodes(cluster: ClusterState) -> list[NodeView]:
    """Return so many nodes with devices that an outbreak needs as many of them as it does in the whole fleet."""
    with_devices = (node for node in cluster.hardware.nodes.values() if node.gpus or node.ports)
    return list(itertools.islice(with_devices, 2 * cluster.thresholds.many_nodes))


def memory_of(analyzer: JobAnalyzer, failures: int) -> AnalyzerMemory:
    """Return what the analyzer remembers from earlier ticks, in the form that a snapshot stores."""
    onsets = [(kind, sorted(ranks), *times) for (kind, ranks), times in analyzer.onsets.items()]
    traffic = [(rank, (t.time, t.payload, t.ip, t.ipoib, t.rdma)) for rank, t in analyzer.transport.first.items()]
    return AnalyzerMemory(onsets, traffic, failures)


def _job(job: JobState, tracked: TrackedIncident | None, cluster: ClusterState) -> JobRecord:
    """Return a job's record. Only for an incident about slowness it has the steps that are searched, and samples."""
    history, origin, thresholds = job.history, job.origin, cluster.thresholds
    slow_incident = tracked if tracked and tracked.topic in ("slow", "pipeline") else None
    examined = examine(job, thresholds, slow_incident.ranks) if slow_incident else None
    sampled = _sampled_ranks(examined.peers, slow_incident.ranks) if examined and slow_incident else set()
    recent = history.recent() if examined else None
    # A large job has thousands of channels, and their times decide no other verdict.
    is_large = examined is not None and len(examined.sample) < job.world_size
    with_transfers = not is_large or (slow_incident is not None and slow_incident.incident.kind == "slow_network")
    whole, alike = _split(job, tracked, examined.peers.ranks if examined else [], cluster)
    ranks = (_rank(view, job, slow_incident is not None, view.rank in sampled) for view in whole)
    return JobRecord(
        job.name,
        job.world_size,
        packed_ranks(ranks) if len(whole) > _PACKED_RANKS else list(ranks),
        history.normal_gap(),
        history.updated_at,
        history.device_timed,
        _steps(recent.of_ranks(examined.steps.ranks), job, with_transfers) if examined and recent else None,
        _steps(examined.baseline, job, with_transfers) if examined and examined.baseline else None,
        list(job.survived_pauses.items()),
        _finite(job.resumed_at),
        job.start_up_seconds,
        job.is_closed,
        FileOriginRecord(origin.blind_spots, origin.may_be_moving, origin.had_finished, origin.unnumbered, origin.logs)
        if origin
        else None,
        list(job.replicas.differences.values()),
        job.is_silence_explained,
        list(map(_alike, alike)),
        examined.peers.groups.record if examined and alike else None,
        job.is_reconnecting,
    )


def _split(
    job: JobState, tracked: TrackedIncident | None, examined: list[int], cluster: ClusterState
) -> tuple[list[RankView], list[list[RankView]]]:
    """Return the ranks that get a record of their own, and those that share one, as they did in a summary."""
    if tracked and tracked.incident.kind in _FROM_ALL_CALLS:
        return list(job.ranks.values()), []
    own = {next(iter(job.ranks)), *examined, *sorted(tracked.ranks if tracked else ())[:_MOST_OWN_RECORDS]}
    own.update(job.silent_ranks(cluster.now, cluster.thresholds.silent_seconds)[:_MOST_OWN_RECORDS])
    own.update(view.rank for fault in cluster.faults for view in cluster.ranks_on_node(job, fault))
    whole: list[RankView] = []
    alike: defaultdict[int, list[RankView]] = defaultdict(list)
    for rank, view in job.ranks.items():
        log = view.fixed.nccl_log
        is_own = view.alike is None or rank in own or view.fixed.blind_spots or (log and log.errors)
        (whole if is_own else alike[id(view.alike)]).append(view)
    return whole, list(alike.values())


def _alike(views: list[RankView]) -> AlikeRecord:
    return AlikeRecord(
        views[0].state,
        [view.rank for view in views],
        [view.identity.node for view in views],
        [view.identity.gpu_uuid for view in views],
        [view.seen_at for view in views],
        [view.packed_reached for view in views],
        [view.network for view in views],
    )


def _sampled_ranks(peers: PeerColumns, culprits: frozenset[int]) -> set[int]:
    """Return the ranks whose stack samples are kept: the culprits and some of their peers."""
    groups = (peers.of.get(column, []) for column, rank in enumerate(peers.ranks) if rank in culprits)
    return {*culprits, *(peers.ranks[column] for group in groups for column in group[:_SAMPLED_PEERS])}


def _rank(view: RankView, job: JobState, with_steps: bool, with_samples: bool) -> RankRecord:
    calls, report = job.history.calls, view.report
    counts = calls.counts(view.rank) if with_steps else {}
    return RankRecord(
        replace(report, stacks=[]) if report.stacks else report,
        view.seen_at,
        None if view.activity is report.activity else view.activity,
        _finite(view.in_phase_at),
        dict(view.advanced_at),
        view.stacks,
        view.samples if with_samples else [],
        calls.last_step(view.rank),
        view.group_titles,
        dict(calls.elements(view.rank)) if report.network else {},
        int(calls.step_counts[view.rank]) if with_steps else 0,
        [(*call, count) for call, count in counts.items()],
    )


def _steps(steps: StepWindow, job: JobState, with_transfers: bool) -> StepsRecord:
    values = {name: steps.stored(name).astype("<f4").tobytes() for name in FIELDS}
    transfers = [
        {channel: None if math.isnan(seconds) else seconds for channel, seconds in row.items()}
        for row in (steps.transfers.as_dicts() if with_transfers else [{}] * len(steps))
    ]
    ranks = steps.ranks.tolist() if len(steps.ranks) < job.world_size else None
    return StepsRecord(steps.rows.tolist(), values, transfers, ranks)


def node_record(node: NodeView, faults: list[DeviceFault]) -> NodeRecord:
    gpus = node.devices.gpus or list({id(gpu): gpu for gpu in node.gpus.values()}.values())
    records = [
        FaultRecord(e.symptom, e.began_at, e.last_at, e.known_at, e.times, e.is_event, e.from_start) for e in faults
    ]
    devices = replace(node.devices, gpus=gpus, faults=[], is_site=node.has_site_exporter)
    return NodeRecord(node.name, devices, records, node.seen_at if node.reports else None)


def _finite(value: float) -> float | None:
    """Return the value, or None in place of infinity or NaN, which JSON cannot hold."""
    return float(value) if math.isfinite(value) else None

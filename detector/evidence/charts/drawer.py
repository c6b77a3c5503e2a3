"""Decides when an incident's charts are drawn, and which of them."""

import itertools
import warnings
import weakref
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime

import numpy as np
from msgspec.structs import replace

from stallwatch.incident import bare_uuid
from stallwatch.protocol.charts import Comparison, IncidentCharts

from ...analysis.stall.positions import live_positions, positions_at_crash
from ...analysis.stall.wait_graph import WaitGraph
from ...incidents.tracked import TrackedIncident
from ...state.cluster import ClusterState
from ...state.hardware import NodeView
from ...state.job import JobState
from .devices import PEER_NODES, GpusByNode, draw_devices
from .numerics import draw_numerics
from .positions import draw_stacks
from .timing import draw_timing
from .traces import Trace
from .waits import draw_slow_waits, draw_waits

_AGAIN_AFTER_SECONDS = (2.0, 5.0, 15.0)  # after a new verdict, when its charts are drawn again
_LEAD_SECONDS = 60.0  # of device readings from before the problem
_QUICK_RANKS = 512  # the steps of a larger job take tenths of a second to draw
_SELDOM_RANKS = 32768  # the charts of a larger job take seconds to draw, so they are drawn again only once
_MIN_REDRAW_SECONDS = 1.0  # between drawings, while the verdict keeps changing


@dataclass
class _DrawSchedule:
    """When an incident's charts were drawn and are next due, and what they showed."""

    verdict: object
    drawn_at: float
    due: list[float]
    job: weakref.ref[JobState] | None = None
    stacks: int = 0
    has_live_graph: bool = False
    is_urgent: bool = False  # the verdict is new, and its page waits for this drawing


class ChartDrawer:
    """Draws the charts of incidents, and keeps the device readings that those need."""

    def __init__(self) -> None:
        self._traces: dict[str, Trace] = {}
        self._layout = -1  # of the hardware, when the traces were last checked against it
        self._schedules: dict[str, _DrawSchedule] = {}

    def add_readings(self, node: NodeView) -> None:
        """Keep a node's latest readings, since nobody knows beforehand which node will be the culprit."""
        if node.devices.gpus or node.ports:
            trace = self._traces.get(node.name)
            self._traces[node.name] = Trace.continued(trace, node.devices, len(node.faults), node.read_at)

    def set_readings(self, node: str, trace: Trace | None) -> None:
        """Replace a node's readings with those that a share has kept, or with None, leave them to the share."""
        if trace:
            self._traces[node] = trace
        else:
            self._traces.pop(node, None)

    def skip_verdict(self, tracked: TrackedIncident) -> None:
        """Draw nothing for an incident until its verdict changes."""
        self._schedules[tracked.incident.id] = _DrawSchedule(tracked.incident.verdict, tracked.found_at, [])

    def forget_all_but(self, incident_ids: Collection[str], cluster: ClusterState) -> None:
        """Drop the schedules of other incidents, and the readings of nodes that have gone."""
        self._schedules = {name: self._schedules[name] for name in incident_ids if name in self._schedules}
        if self._layout != cluster.hardware.layout:
            self._layout = cluster.hardware.layout
            self._traces = {name: trace for name, trace in self._traces.items() if name in cluster.hardware.nodes}

    def draw_if_due(
        self, tracked: TrackedIncident, cluster: ClusterState, wall_clock: datetime
    ) -> IncidentCharts | None:
        """Draw the charts at each new verdict, and a few times soon after, while its onset is still in the history."""
        incident, now = tracked.incident, cluster.now
        # A restarted detector has no past to draw, and would overwrite what its predecessor saw.
        known = None if tracked.remembered_until is None else incident.verdict
        was_hung = known is not None and incident.kind == "hang"
        schedule = self._schedules.setdefault(
            incident.id, _DrawSchedule(known, float("-inf"), [], has_live_graph=was_hung)
        )
        is_last_tick = tracked.attempt is not None and tracked.attempt.job.is_closed
        is_huge = tracked.attempt is not None and tracked.attempt.job.world_size > _SELDOM_RANKS
        delays = _AGAIN_AFTER_SECONDS[-1:] if is_huge else _AGAIN_AFTER_SECONDS
        if schedule.verdict != incident.verdict and (now - schedule.drawn_at >= _MIN_REDRAW_SECONDS or is_last_tick):
            schedule.verdict, schedule.due = incident.verdict, [now + delay for delay in delays]
        elif schedule.due and (now >= schedule.due[0] or is_last_tick):
            schedule.due = [due for due in schedule.due[1:] if due > now]
        elif is_huge or not (schedule.due and schedule.has_live_graph and _count_stacks(tracked) > schedule.stacks):
            return None  # else stacks have come in, and the job may be ended before the next drawing is due
        schedule.stacks = _count_stacks(tracked)
        schedule.drawn_at, schedule.is_urgent = now, len(schedule.due) == len(delays) and not is_last_tick
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore", RuntimeWarning)  # missing data is NaN, which is meant to propagate
            return self._draw(tracked, schedule, cluster, now - (wall_clock - incident.opened_at).total_seconds())

    def _draw(
        self, tracked: TrackedIncident, schedule: _DrawSchedule, cluster: ClusterState, opened_at: float
    ) -> IncidentCharts:
        running = (job for job in reversed(cluster.jobs) if job.name == tracked.incident.job)
        job = tracked.attempt.job if tracked.attempt else next(running, None)
        if tracked.attempt is None and schedule.job and schedule.job() is not job:
            return IncidentCharts()  # the job has restarted, and its healthy steps must not replace the evidence
        schedule.job = weakref.ref(job) if job else None
        charts = IncidentCharts(devices=self._devices(tracked, job, cluster, opened_at))
        if job is None:
            return charts
        culprits = sorted(rank for rank in tracked.ranks if rank < job.world_size)
        if tracked.topic == "corruption":
            return replace(charts, world_size=job.world_size, numerics=draw_numerics(job, culprits))
        must_wait = schedule.is_urgent and job.world_size > _QUICK_RANKS
        heatmap, timing = (None, None) if must_wait else draw_timing(job, culprits, opened_at, cluster.thresholds)
        charts = replace(charts, world_size=job.world_size, heatmap=heatmap, timing=timing)
        if tracked.incident.kind == "straggler":
            return replace(charts, waits=None if must_wait else draw_slow_waits(job, culprits))
        is_ending = not tracked.ranks.issuperset(view.rank for view in job.ended_views())
        if tracked.topic != "stall" or tracked.attempt is None or (is_ending and schedule.has_live_graph):
            return charts
        unseen = job.unseen_ranks(cluster.now, cluster.thresholds.silent_seconds)
        seen = [view for rank, view in job.ranks.items() if rank not in unseen]
        is_live = not is_ending and tracked.incident.kind == "hang" and not job.is_final
        graph = WaitGraph(live_positions(job, seen) if is_live else positions_at_crash(job, None))
        schedule.has_live_graph = is_live
        return replace(charts, waits=draw_waits(job, graph, culprits), stacks=draw_stacks(graph, culprits))

    def _devices(
        self, tracked: TrackedIncident, job: JobState | None, cluster: ClusterState, opened_at: float
    ) -> Comparison | None:
        """Return the chart of the culprit's devices against those of the job's other nodes, or of any nodes."""
        hardware, culprit = cluster.hardware, next((c for c in tracked.incident.culprits if c.node), None)
        culprit_node = (
            hardware.nodes.get(hardware.node_name_of_gpu(culprit.gpu_uuid or "") or culprit.node or "")
            if culprit
            else None
        )
        gpus: GpusByNode = dict.fromkeys(
            itertools.islice(filter(self._has_readings, hardware.nodes.values()), PEER_NODES)
        )
        if job:
            read = (item for item in cluster.nodes_of(job).items() if self._has_readings(item[0]))
            placed = itertools.islice(read, PEER_NODES)
            uuids = {node: [bare_uuid(v.identity.gpu_uuid or "") for v in views] for node, views in placed}
            gpus = {node: {node.gpus[u].uuid or "" for u in own if u in node.gpus} for node, own in uuids.items()}
            gpus = {**({culprit_node: set()} if culprit_node else {}), **gpus}
        since = cluster.now - 2 * (tracked.lasted_seconds or 0.0) - _LEAD_SECONDS
        return draw_devices(culprit, culprit_node, gpus, self._traces, since, opened_at)

    def _has_readings(self, node: NodeView) -> bool:
        return node.name in self._traces


def _count_stacks(tracked: TrackedIncident) -> int:
    return sum(bool(view.stacks) for view in tracked.attempt.job.ranks.values()) if tracked.attempt else 0

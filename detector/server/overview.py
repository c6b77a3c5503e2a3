"""The rows of `top` and the explorer's overview: each job's step time and slowest ranks, and each node's state."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterable

import numpy as np

from stallwatch.config.thresholds import Thresholds
from stallwatch.incident import Incident
from stallwatch.protocol.overview import JobPhase, JobRow, LateRank, NodeRow, NodeState

from ..analysis.slow.peer_groups import peer_groups_of
from ..state.job import JobState
from ..state.registry import Attempt, JobRegistry

_SLOWEST_RANKS = 3
_RECENT_STEPS = 16
_NOTABLE_RATIO = 0.02  # of a step


def job_row(attempt: Attempt, run_id: str, now: float, thresholds: Thresholds) -> JobRow:
    job, views = attempt.job, attempt.job.leading_views()
    watched = job.world_size - len(job.unseen_ranks(now, thresholds.silent_seconds))
    idle = min(view.activity.idle_seconds for view in views)
    step_seconds = job.history.usual_step_seconds
    states: dict[JobPhase, bool] = {
        "ended": attempt.is_over,
        "stalled": attempt.failure is not None,
        "blind": watched < job.world_size,
        "starting": all(view.activity.starting_up for view in views),
    }
    is_still = idle > max(thresholds.stuck_seconds, thresholds.gap_multiple * job.normal_gap())
    state = next((name for name, holds in states.items() if holds), "stalled" if is_still else "running")
    slowest = _slowest_ranks(job, step_seconds) if step_seconds and state == "running" else []
    step = max(view.report.activity.step for view in views)
    sizes, user = (job.world_size, watched), job.labels.get("user", "")
    return JobRow(job.name, user, state, *sizes, step, step_seconds, idle, slowest, job.display_name, run_id)


def _slowest_ranks(job: JobState, step_seconds: float) -> list[LateRank]:
    """Return the few ranks whose recent compute time is furthest above the median of their peers."""
    if (recent := job.history.recent()) is None:
        return []
    compute = recent.select(slice(-_RECENT_STEPS, None)).own
    with np.errstate(invalid="ignore"):
        means = np.nansum(compute, axis=0) / np.isfinite(compute).sum(axis=0)
    late: list[tuple[float, int]] = []
    for peers in peer_groups_of(job).members:
        ranks = np.array(peers)[np.isfinite(means[peers])]
        if len(ranks):
            excess = means[ranks] - np.quantile(means[ranks], 0.5, method="lower")
            is_notable = excess > _NOTABLE_RATIO * step_seconds
            late += zip(excess[is_notable].tolist(), ranks[is_notable].tolist(), strict=True)
    return [LateRank(rank, job.ranks[rank].node, seconds) for seconds, rank in heapq.nlargest(_SLOWEST_RANKS, late)]


def faulty_nodes(incidents: Iterable[Incident]) -> set[str]:
    """Return the nodes whose hardware an open ticket or page blames."""
    blaming = (i for i in incidents if i.status == "open" and i.blames_hardware and i.severity != "info")
    return {node for incident in blaming for node in incident.nodes}


def unmonitored_nodes(registry: JobRegistry, now: float, silent_seconds: float) -> dict[str, bool]:
    """Return, for every node that has had an exporter, whether it is silent or has a blind spot."""
    is_blind: defaultdict[str, bool] = defaultdict(bool, dict.fromkeys(registry.missing_nodes, True))
    for state in registry.exporters_of_nodes:
        is_blind[state.node] |= bool(state.blind_spots) or now - state.reported_at > silent_seconds
    return is_blind


def reporting_nodes(registry: JobRegistry, now: float, silent_seconds: float) -> set[str]:
    """Return the nodes that have current device readings."""
    return {name for name, node in registry.hardware.nodes.items() if node.current_readings(now - silent_seconds)}


def node_rows(
    registry: JobRegistry,
    is_blind: dict[str, bool],
    faulty: Collection[str],
    out: Collection[str],
    reporting: Collection[str],
) -> list[NodeRow]:
    rows = []
    for name in sorted({*is_blind, *faulty, *out}):
        state: NodeState = (
            "evicted" if name in out else "faulty" if name in faulty else "blind" if is_blind[name] else "ok"
        )
        node = registry.hardware.nodes.get(name)
        rows.append(
            NodeRow(
                name,
                state,
                len(node.devices.gpus),
                len(node.ports),
                name in reporting,
                " ".join(uuid[:8] for uuid in node.gpus),
            )
            if node
            else NodeRow(name, state)
        )
    return rows

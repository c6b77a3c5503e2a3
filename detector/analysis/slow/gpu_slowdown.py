"""Detects a GPU job whose steps grow while most ranks' compute time does not: slow hosts, or a slow CUDA graph."""

from dataclasses import replace

import numpy as np

from stallwatch.config.thresholds import Thresholds
from stallwatch.text import format

from ... import tuning
from ...state.job import JobState
from ...state.step_window import StepWindow
from .. import advice
from ..finding import Finding
from .baseline import BaselineChange, as_slowdown, costs_enough, describe_change, find_changes, host_cause
from .cusum import row_medians
from .host_delay import without_pauses
from .peer_groups import PeerGroups


def find_gpu_slowdown(
    job: JobState, steps: StepWindow, baseline: StepWindow, groups: PeerGroups, thresholds: Thresholds
) -> Finding | None:
    """Return a finding if the steps have grown because GPUs wait for their hosts, or replay more slowly."""
    series, past = (row_medians(part["seconds"])[:, None] for part in (steps, baseline))
    change = find_changes(steps, series, baseline, past, thresholds).get(0)
    return (
        (_slow_hosts(change, thresholds) or _slow_replay(job, change, groups.replaying, thresholds)) if change else None
    )


def _slow_hosts(change: BaselineChange, thresholds: Thresholds) -> Finding | None:
    """Return a finding if the GPUs wait longer for their hosts.

    Only the GPU of the slowest host shows it, since the others wait for that GPU.
    """
    extra = change.now - change.was
    if change.at_least < thresholds.slowdown_ratio or not costs_enough(
        change, extra, thresholds.slowdown_ratio, thresholds
    ):
        return None
    was, now = (without_pauses(np.nanmax(part["starved"], axis=1)) for part in (change.before, change.after))
    if (starved := float(np.nanmean(now) - np.nanmean(was))) < extra / 3:
        return None
    cause = host_cause(extra, change.rise_of_slowest("loader"), change.rise_of_slowest("gc"))
    headlines = {"data_loader": "every rank waits longer for data", "gc": "every rank spends longer in GC"}
    longest = change.after.ranks[np.nanargmax(np.nanmean(change.after["starved"], axis=0))]
    evidence = [
        f"A step took {format.duration(change.was)} and now takes {format.duration(change.now)}. "
        f"The GPUs are idle for {format.duration(starved)} longer per step.",
        f"The GPU of rank {longest} waits longest, but its host may be only a little slower than the rest.",
    ]
    steps = advice.next_steps(cause) or ["Look for new work on the hosts, and for what else uses their CPU cores."]
    finding = describe_change(change, cause, headlines.get(cause, "the GPUs wait for their hosts"), evidence, steps)
    return as_slowdown(finding, change, depends_on_cpus=True)


def _slow_replay(job: JobState, change: BaselineChange, ranks: list[int], thresholds: Thresholds) -> Finding | None:
    """Return a finding if the CUDA graph of these ranks replays more slowly.

    A replay that contains a collective ends on all its ranks together, whichever of them was slow.
    """
    extra, ratio = change.extra_wait, tuning.REPLAY_MULTIPLE * thresholds.straggler_ratio
    if not ranks or change.at_least < ratio or not costs_enough(change, extra, ratio, thresholds):
        return None
    evidence = [
        f"Even the rank that waits least spends {format.duration(extra)} longer per step in replays and collectives.",
    ]
    if slow := _slow_outside_replays(change, ranks, thresholds):
        evidence.append(
            f"The kernels of {format.ranks(slow)} outside the graph have slowed likewise, unlike those of other ranks."
        )
        steps = [f"Check the GPU of {format.ranks(slow)}. Timing alone is no reason to evict it."]
        finding = describe_change(
            change, "unknown", f"{format.ranks_do(slow, 'is', 'are')} slow: slower compute", evidence, steps
        )
        return replace(finding, kind="straggler", culprits=[job.ranks[rank].culprit(None) for rank in slow])
    evidence.append("Stallwatch cannot see inside a replay, so any of its GPUs, or the network, may be the slow one.")
    steps = ["Compare the GPUs' clocks and temperatures. To have the rank named, run without the graph."]
    headline = "a CUDA graph replays more slowly, and its ranks cannot be told apart"
    finding = describe_change(change, "unknown", headline, evidence, steps)
    return replace(finding, kind="slowdown", involved=frozenset(ranks))


def _slow_outside_replays(change: BaselineChange, ranks: list[int], thresholds: Thresholds) -> list[int]:
    """Return the ranks whose GPUs have slowed about as much as the replay, if the others' have clearly not."""
    before, after = change.before.of_ranks(ranks), change.after.of_ranks(ranks)
    was, now = row_medians(before.own.T), row_medians(after.own.T)
    rises, whole = now / was - 1, change.now / change.was - 1
    is_on_gpu = np.nanmean(after["starved"], axis=0) < (now - was) / 4
    is_slow = (rises >= whole / 2) & (now - was >= thresholds.excess_seconds) & is_on_gpu
    is_clear = 2 * is_slow.sum() <= len(after.ranks) and (rises[~is_slow] < whole / 4).all()
    return list(map(int, after.ranks[is_slow])) if is_clear else []

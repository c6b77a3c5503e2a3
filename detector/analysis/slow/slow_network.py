"""Detects a slow network: the pure transfer time of a job's collectives has risen above its own baseline."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from stallwatch.config.thresholds import Thresholds
from stallwatch.incident import Culprit
from stallwatch.text import format

from ... import tuning
from ...state.job import JobState
from ...state.patterns import ends_of
from ...state.step_window import StepWindow
from ..finding import Finding
from .baseline import BaselineChange, costs_enough, describe_change, find_changes


def find_slow_network(job: JobState, steps: StepWindow, baseline: StepWindow, thresholds: Thresholds) -> Finding | None:
    """Return a finding if transfers take longer than they did, and the steps grow with them.

    It names a node or a rank if that alone has a part in all the slow transfers.
    """
    channels = steps.transfers.channels()
    if not channels:
        return None
    table, past = (part.transfers.matrix(channels) for part in (steps, baseline))
    found = find_changes(steps, table, baseline, past, thresholds)
    slow = {
        channels[column]: change for column, change in found.items() if change.at_least >= tuning.SLOW_TRANSFER_RATIO
    }
    if not slow:
        return None
    change = max(slow.values(), key=lambda change: change.now - change.was)
    # A duration also grows when the compute that it overlaps does. Then the rank that waits least waits no longer.
    extra = change.extra_wait
    is_clear = job.history.device_timed and _is_clearly_the_network(change, extra, thresholds)
    if not costs_enough(
        change, extra, tuning.MIN_COST_SHARE if is_clear else thresholds.slowdown_ratio / 2, thresholds
    ):
        return None
    # Gloo moves its bytes on the CPU, and a host that is not ahead marks an end late. So a busy machine looks the same.
    depends_on_cpus = not job.history.device_timed or change.after.most_starved >= extra
    if depends_on_cpus and extra < _explained_by_cpus(change):
        return None
    members: defaultdict[str, list[int]] = defaultdict(list)
    calls = job.history.calls
    for rank in sorted(job.ranks):
        for channel in {channel for channel, _, _ in calls.counts(rank)}:
            members[channel].append(rank)
    members |= {
        channel: [rank for rank in ends if rank in job.ranks] for channel in channels if (ends := ends_of(channel))
    }
    evidence = [
        f"The {_describe_channel(channel, members[channel])} take "
        f"{format.duration(item.now)} per step even for the last rank to arrive, up from {format.duration(item.was)}."
        for channel, item in list(slow.items())[:4]
    ]
    evidence.append(f"Even the rank that waits least waits {format.duration(extra)} longer per step.")
    nodes = {channel: {job.ranks[rank].node for rank in members[channel]} for channel in channels}
    shared = set.intersection(*(nodes[channel] for channel in slow))
    shared -= {
        node for channel, spanned in nodes.items() if channel not in slow and len(spanned) > 1 for node in spanned
    }
    is_one_node = len(shared) == 1 and len(set.union(*nodes.values())) > 1
    node = shared.pop() if is_one_node else None
    culprits, subject = [Culprit(node=node)] if node else [], node
    risen = np.nanmedian(table[-len(change.after) :], axis=0) > (1 + tuning.SLOW_TRANSFER_RATIO / 2) * np.nanmedian(
        past, axis=0
    )
    affected = [
        members[channel] for channel, has_risen in zip(channels, risen, strict=True) if has_risen or channel in slow
    ]
    if len(common := set(affected[0]).intersection(*affected)) == 1 and len(job.ranks) > 2:
        view = job.ranks[common.pop()]
        culprits, subject, node = [view.culprit(None)], f"rank {view.rank}", view.node
    advice_line = f"Check the links of {node or 'these nodes'} and their switches. Timing alone is no reason to evict."
    return replace(
        describe_change(
            change,
            "unknown",
            f"transfers {f'that involve {subject} ' if subject else ''}are slow",
            evidence,
            [advice_line],
        ),
        culprits=culprits,
        involved=frozenset(rank for channel in slow for rank in members[channel]),
    )


def _explained_by_cpus(change: BaselineChange) -> float:
    """Return the most seconds per step that busy CPUs can have added to the transfers."""
    by_level = tuning.NO_PEERS_MULTIPLE * float(np.nanmean(change.after["cpu_queue"]))
    by_rise = tuning.TRANSFER_CPU_WAIT_MULTIPLE * change.rise("cpu_queue")
    return max(by_level, by_rise) + change.rise("background")


def _is_clearly_the_network(change: BaselineChange, extra: float, thresholds: Thresholds) -> bool:
    """Return whether the transfers have slowed so much, for so long, that even a small cost is proof."""
    slowest = [np.median(np.nanmax(part.own, axis=1)) for part in (change.before, change.after)]
    has_lasted = len(change.after) >= tuning.CHEAP_PATH_MULTIPLE * thresholds.slow_steps
    return bool(
        change.at_least >= tuning.CHEAP_PATH_MULTIPLE * tuning.SLOW_TRANSFER_RATIO
        and has_lasted
        and slowest[1] - slowest[0] < extra / 2
    )


def _describe_channel(channel: str, members: list[int]) -> str:
    ends = ends_of(channel)
    return f"sends from rank {ends[0]} to rank {ends[1]}" if ends else f"collectives of {format.ranks(members)}"

"""Detects time lost to the way the work is divided. No rank is at fault, so this is never more than an `info`."""

import math
from collections import defaultdict
from dataclasses import replace

import numpy as np

from stallwatch.config.thresholds import Thresholds
from stallwatch.text import format

from ... import tuning
from ...state.step_window import Matrix, StepWindow
from .. import advice
from ..finding import Finding
from .cusum import row_medians
from .peer_groups import PeerColumns, PeerGroups


def find_heavy_stage(steps: StepWindow, peer_groups: PeerGroups, thresholds: Thresholds) -> Finding | None:
    """Return a finding if every replica of one pipeline stage computes clearly longer than the other stages."""
    if len(steps) < thresholds.slow_steps or len(set(peer_groups.stages.values())) < 2:
        return None
    steps = steps.select(slice(-tuning.IMBALANCE_STEPS, None))
    own = row_medians(steps.own_running.T)
    starved = np.nanmean(steps["starved"], axis=0)  # apart from the loader's share, this is not the stage's work
    own -= np.maximum(starved - np.nanmean(steps["loader"], axis=0), 0.0)
    by_stage: defaultdict[int, list[float]] = defaultdict(list)
    for rank, seconds in zip(steps.ranks.tolist(), own.tolist(), strict=True):
        if rank in peer_groups.stages and math.isfinite(seconds):
            by_stage[peer_groups.stages[rank]].append(seconds)
    if len(by_stage) < 2:
        return None
    heaviest = max(by_stage, key=lambda stage: min(by_stage[stage]))  # with one heavy replica, it is a straggler
    medians = {stage: float(np.median(values)) for stage, values in by_stage.items()}
    heavy = min(by_stage[heaviest])
    others = float(np.median([value for stage, value in medians.items() if stage != heaviest]))
    lost = medians[heaviest] - float(np.mean(list(medians.values())))
    if heavy < (1 + thresholds.imbalance_ratio) * others or lost < thresholds.excess_seconds:
        return None
    ranks = [rank for rank, stage in peer_groups.stages.items() if stage == heaviest]
    evidence = (
        f"Stage {heaviest} ({format.ranks(ranks)}) computes for {format.duration(heavy)} per step, "
        f"and the other stages for {format.duration(others)}."
    )
    return _finding(steps, "pipeline_stage", f"pipeline stage {heaviest} has the most work", evidence, lost)


def find_moving_straggler(
    steps: StepWindow, peers: PeerColumns, thresholds: Thresholds, can_wait: bool
) -> Finding | None:
    """Return a finding if each step waits for a slow rank, but not always for the same one.

    `can_wait` says that more steps will come, so that more of them are required.
    """
    steps = steps.select(slice(-tuning.IMBALANCE_STEPS, None))
    if len(steps) < max(2, thresholds.slow_steps * (2 if can_wait else 1)):
        return None
    excess = np.nan_to_num(steps.own_running - peers.peers_level(steps.own_running))
    slowest, worst = excess.argmax(axis=1), excess.max(axis=1)
    worst = np.minimum(worst, np.quantile(worst, tuning.TRIM_QUANTILE))  # one evaluation is no pattern
    step = float(np.nanmedian(steps["seconds"]))
    lost = min(float(half.mean()) for half in np.array_split(worst, 2))
    if lost < max(thresholds.imbalance_ratio * step, thresholds.excess_seconds):
        return None
    blame = np.bincount(slowest, weights=worst)
    if blame.max() > tuning.MAX_SHARE_OF_ONE_RANK * blame.sum():
        return None

    def share(name: str) -> float:
        above: Matrix = np.nan_to_num(steps[name] - peers.peers_level(steps[name]))
        return float(np.minimum(above[np.arange(len(steps)), slowest], worst).sum() / worst.sum())

    cause, headline = "uneven_work", "the slowest rank keeps changing"
    if max(share("gc"), share("loader")) >= 0.5:
        by_gc = share("gc") >= share("loader")
        cause, headline = ("gc", "ranks collect garbage in turn") if by_gc else ("data_loader", "loaders lag in turn")
    elif steps.most_starved >= lost / 2:
        return None  # where GPUs wait for their hosts, the one that is a little behind seems far slower
    evidence = (
        f"In the last {len(steps)} steps, {format.count(int(np.sum(blame > 0)), 'different rank')} were the slowest, "
        f"by {format.duration(lost)} on average."
    )
    return _finding(steps, cause, headline, evidence, lost)


def together(moving: Finding, stage: Finding) -> Finding:
    """Return one finding for uneven work on top of a heavy stage. Its cost is against an even spread of both."""
    lost_share = min(moving.lost_share + stage.lost_share, 0.99)
    slowdown = 1 / (1 - lost_share)
    return replace(
        moving,
        headline=f"{moving.headline}, and {stage.headline}",
        impact=f"step time +{slowdown - 1:.0%}",
        evidence=[*moving.evidence, *stage.evidence],
        next_steps=[*moving.next_steps, *stage.next_steps],
        slowdown=slowdown,
        lost_share=lost_share,
    )


def _finding(steps: StepWindow, cause: str, headline: str, evidence: str, lost: float) -> Finding:
    seconds = np.nanmedian(steps["seconds"], axis=1)
    step = float(np.mean(np.minimum(seconds, np.quantile(seconds, tuning.TRIM_QUANTILE))))
    slowdown = step / max(step - lost, step / 100)
    return Finding(
        kind="imbalance",
        cause=cause,
        owner="job",
        severity="info",
        headline=headline,
        impact=f"step time +{slowdown - 1:.0%}",
        lasted_seconds=float(seconds.sum()),
        evidence=[evidence],
        next_steps=advice.next_steps(cause),
        slowdown=slowdown,
        lost_share=1 - 1 / slowdown,
    )

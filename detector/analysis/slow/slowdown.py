"""Detects a slowdown: the compute time of most ranks has risen above the job's own baseline."""

import numpy as np

from stallwatch.config.thresholds import Thresholds
from stallwatch.text import format

from ... import tuning
from ...state.step_window import Matrix, StepWindow
from .. import advice
from ..finding import Finding
from .baseline import BaselineChange, as_slowdown, costs_enough, describe_change, find_changes, host_cause


def find_slowdown(steps: StepWindow, baseline: StepWindow, thresholds: Thresholds) -> Finding | None:
    """Return a finding if most ranks compute for longer than they did, with the same workload."""
    series, past = _most_ranks(steps.own_running), _most_ranks(baseline.own_running)
    for block in (1, tuning.BLOCK_STEPS):
        change = find_changes(steps, series, baseline, past, thresholds, block).get(0)
        if change is None or change.at_least < thresholds.slowdown_ratio:
            continue
        extra = change.now - change.was
        loader, gc = max(change.rise("loader"), 0.0), max(change.rise("gc"), 0.0)
        cause = host_cause(extra, loader, gc)
        if (block == 1 or cause != "unknown") and costs_enough(change, extra, thresholds.slowdown_ratio, thresholds):
            return _describe_slowdown(change, cause, loader, gc)
    return None


def _most_ranks(values: Matrix) -> Matrix:
    """Return, for each step, a level that more than half of the ranks reach."""
    ordered = np.sort(values, axis=1)
    middle = (np.isfinite(values).sum(axis=1, keepdims=True) - 1) // 2
    return np.take_along_axis(ordered, middle, axis=1)


def _describe_slowdown(change: BaselineChange, cause: str, loader: float, gc: float) -> Finding:
    extra = change.now - change.was
    because = {"data_loader": "waits longer for data", "gc": "spends longer in GC"}.get(cause, "computes more slowly")
    evidence = [
        f"Compute time per step rose from {format.duration(change.was)} to {format.duration(change.now)} "
        "on most ranks, with inputs and collectives of the same size.",
        f"Extra time per step: loader {format.duration(loader)}, GC {format.duration(gc)}, "
        f"compute {format.duration(max(extra - loader - gc, 0.0))}.",
    ]
    steps = advice.next_steps(cause) or ["Look for what all ranks share: a new phase of training, power, or cooling."]
    finding = describe_change(change, cause, f"every rank {because}", evidence, steps)
    return as_slowdown(finding, change, change.at_least < 1 or change.after.most_starved >= extra / 2)

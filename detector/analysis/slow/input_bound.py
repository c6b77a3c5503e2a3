"""Detects a job in which all ranks wait for their loaders for much of each step."""

import warnings

import numpy as np

from stallwatch.config.thresholds import Thresholds
from stallwatch.text import format

from ... import tuning
from ...state.job import JobState
from ...state.step_window import StepWindow
from ..finding import Finding
from .peer_groups import peer_groups_of

_STEPS = 128  # on GPUs, as few as one in four may be timed


def find_input_bound(job: JobState, thresholds: Thresholds, is_known: bool) -> Finding | None:
    """Return an `info` if even the ranks that wait least do so. Once it `is_known`, a smaller share keeps it."""
    recent, sample = job.history.latest(_STEPS), peer_groups_of(job).sample
    recent = recent.of_ranks(sample) if recent and len(sample) else recent
    if recent is None or len(recent) < 2 * thresholds.slow_steps or not np.nansum(recent.stored("loader")):
        return None
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore", RuntimeWarning)  # missing data is NaN, which is meant to propagate
        return _find(recent.complete(), job.history.device_timed, thresholds, is_known)


def _find(steps: StepWindow, on_gpus: bool, thresholds: Thresholds, is_known: bool) -> Finding | None:
    step_seconds, waits = np.nanmean(steps["seconds"], axis=0), np.nanmean(steps["loader"], axis=0)
    if on_gpus:  # the wait costs nothing while the GPU has work
        waits = np.minimum(waits, np.nanmean(steps["starved"]))
    least = thresholds.input_bound_ratio * (tuning.STILL_INPUT_BOUND_SHARE if is_known else 1)
    # One long wait, as at the start of an epoch, must not count as many short ones.
    halves = np.array_split(steps["loader"], 2)
    is_lasting = all(np.nanmean(half) >= least / 2 * np.nanmean(step_seconds) for half in halves)
    if not (is_lasting and np.nanquantile(waits / step_seconds, tuning.LEAST_WAITING_QUANTILE) >= least):
        return None
    step, wait = float(np.nanmedian(step_seconds)), float(np.nanmedian(waits))
    share = min(wait / step, 0.99)
    return Finding(
        kind="misconfiguration",
        cause="input_bound",
        owner="job",
        severity="info",
        headline=f"all ranks wait for their data loaders for {share:.0%} of each step",
        impact=f"it could train up to {1 / (1 - share):.1f} times as fast",
        lasted_seconds=step * len(steps),
        evidence=[
            f"A rank waits {format.duration(wait)} for its batches in a step of {format.duration(step)}, "
            f"over the last {len(steps)} steps."
        ],
        next_steps=[
            "Raise the DataLoader's num_workers and prefetch_factor, and give each rank that many cores.",
            "If that does not help, move the data to faster storage, or decode and tokenize it before the job.",
        ],
        lost_share=share,
    )

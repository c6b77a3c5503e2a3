"""Detects whether a running job is slower than it should be."""

import warnings

import numpy as np

from stallwatch.config.thresholds import Thresholds

from ...state.job import JobState
from ..finding import Finding
from .examined import ExaminedSteps, examine
from .gpu_slowdown import find_gpu_slowdown
from .imbalance import find_heavy_stage, find_moving_straggler, together
from .slow_network import find_slow_network
from .slowdown import find_slowdown
from .straggler import StragglerDetector


def find_slowness(job: JobState, thresholds: Thresholds, known: frozenset[int] = frozenset()) -> list[Finding]:
    """Return at most one finding about a fault, and one about a heavy pipeline stage.

    `known` are the ranks that were recently found to be stragglers.
    """
    return find_slowness_in(examine(job, thresholds, known), job, thresholds, known)


def find_slowness_in(
    examined: ExaminedSteps | None, job: JobState, thresholds: Thresholds, known: frozenset[int]
) -> list[Finding]:
    """Do what `find_slowness` does, in steps that have been chosen already."""
    if examined is None or len(examined.steps) < thresholds.slow_steps:
        return []
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore", RuntimeWarning)  # missing data is NaN, which is meant to propagate
        peers, steps, baseline = examined.peers, examined.steps, examined.baseline
        straggler = StragglerDetector(job, examined, thresholds, known).detect() if job.world_size > 1 else None
        faults, on_gpus = [straggler], job.history.device_timed
        is_explained = straggler is not None and straggler.severity != "info"
        # What a slow GPU costs inside a CUDA graph's replays is not in its compute time, so a straggler is checked too.
        if baseline and (not is_explained or (on_gpus and peers.groups.replaying)):
            baseline = baseline.select(examined.of_sample(baseline).is_complete())
            gpu_slowdown = find_gpu_slowdown(job, steps, baseline, peers.groups, thresholds) if on_gpus else None
            if straggler and gpu_slowdown and gpu_slowdown.ranks:
                faults = [gpu_slowdown]
            elif not is_explained:
                of_sample = examined.of_sample
                faults.append(gpu_slowdown or find_slowdown(of_sample(steps), of_sample(baseline), thresholds))
                faults.append(find_slow_network(job, steps, baseline, thresholds))
        if not any(faults):
            faults.append(find_moving_straggler(steps, peers, thresholds, can_wait=not job.is_final))
        fault = max(filter(None, faults), key=lambda finding: finding.urgency, default=None)
        is_straggler = fault is not None and fault.kind == "straggler"
        stage = None if is_straggler else find_heavy_stage(examined.of_sample(steps), peers.groups, thresholds)
        if fault and stage and fault.cause == "uneven_work" and fault.lost_share > stage.lost_share:
            return [together(fault, stage)]
        return list(filter(None, [fault, stage]))

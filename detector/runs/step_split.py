"""Splits ordinary steps into compute, communication, loader and straggler, from the steps of all ranks."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import tuning
from ..state.step_window import Matrix, StepWindow


@dataclass(frozen=True)
class StepSplit:
    """Where the time of some steps went."""

    lengths: list[float]  # of each step
    shares: dict[str, float]  # by part; they sum to 1
    busy_seconds: float  # the median of compute and communication in a step


def split_steps(
    steps: StepWindow, on_gpus: bool, usual_busy_seconds: float | None, has_slow_host: bool
) -> StepSplit | None:
    """Return the split of these steps, each of which at least one rank has reported, or None if they took no time.

    `has_slow_host` says that an incident blames a rank's host, so the idle time of its GPU is the others' wait for it.
    """
    # The other fields are read with `stored`, so that a large job's are not all in memory at once.
    own, seconds = steps.own, _typical(steps["seconds"])
    typical = np.minimum(_typical(own), seconds)
    slowest = (np.arange(len(steps)), np.nanargmax(own, axis=1))
    lateness, waiting = own[slowest] - typical, seconds - typical
    loader = np.minimum(_typical(steps.stored("loader")), typical)
    gc = np.minimum(_typical(steps.stored("gc")), typical - loader)
    parts = {"loader": float(loader.sum()), "other": float(gc.sum())}
    # A rank that is late after its last collective holds up the next step, so the limit applies to the sums.
    parts["straggler"] = float(min(lateness.sum(), waiting.sum()))
    if on_gpus:
        # What the host does costs nothing while the GPU has work.
        starved = float(np.nanmean(steps.stored("starved"), axis=1, dtype=np.float64).sum())
        parts["loader"] = min(parts["loader"], starved)
        parts["other"] = min(parts["other"], starved - parts["loader"])
    parts["compute"] = float(typical.sum()) - parts["loader"] - parts["other"]
    parts["communication"] = float(waiting.sum()) - parts["straggler"]
    if on_gpus and not has_slow_host:
        _move(parts, ("straggler",), "other", _host_lag(steps, slowest))
    busy = seconds - loader - np.minimum(lateness, waiting)
    usual = float(np.median(busy)) if usual_busy_seconds is None else usual_busy_seconds
    is_pause = busy - usual > max(tuning.PAUSE_MULTIPLE * usual, tuning.LEAST_PAUSE_SECONDS)
    is_in_waits = (waiting - lateness)[is_pause].sum() > busy[is_pause].sum() / 2
    paused = float((busy - usual)[is_pause].sum())
    _move(parts, ("communication", "compute") if is_in_waits else ("compute", "communication"), "other", paused)
    if np.isfinite(own).mean() < 1 - tuning.MAX_UNSEEN_RANKS_SHARE:  # the others may wait for a rank that is not seen
        _move(parts, ("communication",), "unseen", parts["communication"])
    total = float(seconds.sum())
    if not total > 0:
        return None
    return StepSplit(seconds.tolist(), {part: value / total for part, value in parts.items()}, float(np.median(busy)))


def _typical(values: NDArray[np.floating[Any]]) -> Matrix:
    """Return each step's lower median over the ranks. Of two ranks, the faster is the typical one."""
    middles = (np.count_nonzero(~np.isnan(values), axis=1) - 1) // 2
    typical = [np.partition(row, middle)[middle] for row, middle in zip(values, middles, strict=True)]
    return np.maximum(typical, 0.0, dtype=np.float64)


def _host_lag(steps: StepWindow, slowest: tuple[np.ndarray, np.ndarray]) -> float:
    """Return how long the slowest rank's GPU waited for its host beyond its peers', for no reason that was measured.

    Where no host keeps ahead of its GPU, one of them ends up with the idle time of all. That makes it no straggler.
    """

    def beyond_peers(name: str) -> float:
        values = steps.stored(name)
        return max(0.0, float((values[slowest] - _typical(values)).sum()))

    return max(0.0, beyond_peers("starved") - beyond_peers("loader") - beyond_peers("gc"))


def _move(parts: dict[str, float], sources: tuple[str, ...], target: str, seconds: float) -> None:
    """Move up to `seconds` to the part `target`, taking them from the first of `sources` first."""
    for source in sources:
        taken = max(0.0, min(parts[source], seconds))
        parts[source] -= taken
        parts[target] = parts.get(target, 0.0) + taken
        seconds -= taken

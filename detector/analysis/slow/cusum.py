"""The statistical tests behind all slowness findings. docs/method.md states them and their false-alarm budget.

Their argument `tests` is that budget: the number of steps of one column, on average, for each false alarm.
"""

from dataclasses import dataclass

import numpy as np
import scipy  # it loads a submodule on first use, which `analyze` does not need for a log

from ... import tuning
from ...state.step_window import Matrix

_SIGMA_PER_MAD = 1.4826  # a normal distribution's standard deviation, over its median absolute deviation


@dataclass(frozen=True)
class SlowRun:
    """The last `length` steps of one column, which is a rank or a channel, over which it has been slow."""

    column: int
    length: int
    at_least: float  # lower confidence bound of the median ratio, minus 1

    @property
    def steps(self) -> slice:
        return slice(-self.length, None)


def row_medians(values: Matrix) -> Matrix:
    """Return the median of each row, ignoring NaN. `np.nanmedian` is slower, as it loops over rows in Python."""
    ordered, known = np.sort(values, axis=1), values.shape[1] - np.count_nonzero(np.isnan(values), axis=1)
    rows = np.arange(len(values))
    median: Matrix = (ordered[rows, (known - 1) // 2] + ordered[rows, known // 2]) / 2
    return median


def noise(log_ratios: Matrix) -> float:
    """Return the noise's standard deviation. It comes from step-to-step differences, so a lasting shift is no noise."""
    differences = np.diff(log_ratios, axis=0).ravel()
    if not (known := np.count_nonzero(np.isfinite(differences))):
        return 1.0
    np.abs(differences, out=differences).partition(known // 2)  # NaN sorts to the end
    median = (differences[known // 2] + differences[: (known + 1) // 2].max()) / 2
    return max(float(median) * _SIGMA_PER_MAD / np.sqrt(2), 1e-4)


def slow_runs(log_ratios: Matrix, margins: tuple[float, ...], tests: float, min_steps: int) -> list[SlowRun]:
    """Return the columns that are slow and still so, slowest first, by a Bernoulli CUSUM for each margin.

    A step is a hit if it exceeds the margin, so an outlier counts no more than any other hit.
    """
    if len(log_ratios) < min_steps:
        return []
    known, scale = np.isfinite(log_ratios), noise(log_ratios)
    threshold = np.log(tests * len(margins))
    best: dict[int, SlowRun] = {}
    for margin in np.log1p(margins):
        hits = log_ratios > margin
        by_chance = max(tuning.MIN_HIT_CHANCE, float(scipy.special.stdtr(tuning.NOISE_TAIL_DEGREES, -margin / scale)))
        for_hit = np.log(tuning.HIT_CHANCE_IF_SLOW / by_chance)
        for_miss = np.log((1 - tuning.HIT_CHANCE_IF_SLOW) / (1 - by_chance))
        # Most columns have too few hits to reach the threshold in any order, and are not summed.
        columns = np.flatnonzero(hits.sum(axis=0, dtype=np.int32) * for_hit >= threshold - 1e-6)
        sums = np.cumsum(np.where(hits[::-1, columns], for_hit, np.where(known[::-1, columns], for_miss, 0.0)), axis=0)
        for place in np.flatnonzero(sums.max(axis=0) >= threshold):
            column, length = int(columns[place]), int(sums[:, place].argmax()) + 1
            values = log_ratios[-length:, column][known[-length:, column]]
            is_current = known[-4 * tuning.STILL_SLOW_STEPS :, column].any()
            is_still_on = np.median(values[-tuning.STILL_SLOW_STEPS :]) > max(margin, np.median(values) / 2)
            if len(values) >= min_steps and is_current and is_still_on:
                run = SlowRun(column, length, float(np.expm1(median_bound(values))))
                if column not in best or run.at_least > best[column].at_least:
                    best[column] = run
    return sorted(best.values(), key=lambda run: -run.at_least)


def faint_runs(log_ratios: Matrix, shift: float, tests: float, min_steps: int) -> list[SlowRun]:
    """Return the columns that are slow by about the ratio `shift`, by a CUSUM of likelihood ratios.

    For a shift of about the size of the noise, it needs half as many steps as `slow_runs`.
    """
    if len(log_ratios) < min_steps:
        return []
    shift, scale = float(np.log1p(shift)), noise(log_ratios) / tuning.NOISE_PER_SCALE
    lately = np.nanmean(np.clip(log_ratios[-2 * tuning.STILL_SLOW_STEPS :], -2 * shift, 3 * shift), axis=0)
    columns = np.flatnonzero(lately > shift / 2)
    values = log_ratios[::-1, columns]
    usual, shifted = (np.log1p(((values - level) / scale) ** 2 / tuning.NOISE_TAIL_DEGREES) for level in (0.0, shift))
    scores = np.minimum(
        (tuning.NOISE_TAIL_DEGREES + 1) / 2 * (usual - shifted),
        np.log(tuning.HIT_CHANCE_IF_SLOW / tuning.MIN_HIT_CHANCE),
    )
    sums, runs = np.nancumsum(scores, axis=0), []
    for place in np.flatnonzero(sums.max(axis=0) >= np.log(tests)):
        run = values[: sums[:, place].argmax() + 1, place]
        if len(known := run[np.isfinite(run)]) >= min_steps:
            runs.append(SlowRun(int(columns[place]), len(run), float(np.expm1(median_bound(known)))))
    return runs


def recurring_runs(delays: Matrix, tests: float, min_steps: int) -> list[SlowRun]:
    """Return the columns with far more than their share of all delays, that still get them. No delay is 0."""
    hits, ranks, runs = delays > 0, delays.shape[1], []
    counts = hits.sum(axis=0)
    for column in map(
        int, np.flatnonzero(hits[-2 * tuning.STILL_SLOW_STEPS :].any(axis=0) & (counts >= tuning.MIN_LOADER_DELAYS))
    ):
        length = int(np.cumsum(hits[::-1, column] - tuning.RARE_DELAY_SHARE).argmax()) + 1
        own = delays[-length:, column][hits[-length:, column]]
        chance = scipy.special.bdtrc(len(own) - 1, int(counts.sum() - counts[column]) + len(own), 1 / ranks)
        if len(own) >= tuning.MIN_LOADER_DELAYS and length >= min_steps and chance * tests <= 1:
            runs.append(SlowRun(column, length, median_bound(own) * len(own) / length))
    return runs


def has_risen(before: Matrix, after: Matrix, by: float, tries: int) -> bool:
    """Return whether the log ratios have risen by the ratio `by`, and by more than chance in `tries` such tests."""
    samples = [values[np.isfinite(values)] for values in (before, after)]
    if not all(map(len, samples)):
        return False
    scale = noise(np.concatenate(samples)[:, None])
    was, now = (np.clip(part, np.median(part) - 2 * scale, np.median(part) + 2 * scale).mean() for part in samples)
    by_chance = (
        -scipy.special.ndtri((1 - tuning.CONFIDENCE) / tries) * scale * np.sqrt(sum(1 / len(part) for part in samples))
    )
    return bool(now - was >= max(np.log1p(by), by_chance))


def median_bound(values: Matrix) -> float:
    """Return a lower confidence bound of the median that assumes no distribution."""
    count = len(values)
    below = int(np.sum(scipy.special.bdtr(np.arange(count), count, 0.5) <= 1 - tuning.CONFIDENCE))
    return float(np.sort(values)[max(below - 1, 0)])


def has_lasted(step_seconds: Matrix, seconds: float) -> bool:
    """Return whether these steps span at least `seconds`, or are so many that this does not matter."""
    return len(step_seconds) >= tuning.ENOUGH_STEPS or float(np.nansum(np.nanmedian(step_seconds, axis=1))) >= seconds


def block_means(values: Matrix, block: int) -> Matrix:
    """Return the means of each `block` consecutive steps, counted from the newest."""
    whole = len(values) // block * block
    return (
        values if block == 1 else np.nanmean(values[len(values) - whole :].reshape(-1, block, values.shape[1]), axis=1)
    )


def is_more_common(count: int, total: int, usual_share: float, chance: float = 1 - tuning.CONFIDENCE) -> bool:
    """Return whether `count` of `total` is significantly above `usual_share`, by a one-sided binomial test."""
    return count > 0 and float(scipy.special.bdtrc(count - 1, total, min(usual_share, 1.0))) < chance

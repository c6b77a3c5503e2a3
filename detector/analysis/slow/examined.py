"""Chooses the ranks whose steps are searched for slowness: all of a small job's, and few of a large one's.

The tests compare a rank with the median of its peers, which a sample gives nearly as well as all do. So a large job is
searched in a sample of each peer group, and in the *outliers*: the ranks that a quick look at everybody's latest steps
finds above that median. The cost of a search, and the size of its evidence, then hardly grow with the job.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from stallwatch.config.thresholds import Thresholds

from ... import tuning
from ...state.job import JobState
from ...state.step_window import Matrix, StepWindow
from ...state.transfers import Integers
from .cusum import row_medians
from .peer_groups import PeerColumns, PeerGroups, peer_groups_of


@dataclass(frozen=True)
class ExaminedSteps:
    """The steps of the ranks that are searched."""

    steps: StepWindow  # the recent ones that most of the sample have reported
    baseline: StepWindow | None  # of the same ranks
    peers: PeerColumns
    sample: Integers  # the ranks that stand for the whole job
    outliers: Integers  # the slowest first
    is_even: bool  # it is a large job, and none of its ranks is `straggler_ratio` above its peers

    def of_sample(self, window: StepWindow) -> StepWindow:
        return window.of_ranks(self.sample)


def examine(job: JobState, thresholds: Thresholds, also: Iterable[int] = ()) -> ExaminedSteps | None:
    """Return the steps to search, or None if the job has none. The ranks `also` are among them in any case."""
    recent, baseline = job.history.recent(), job.history.baseline()
    if recent is None or not len(recent):
        return None
    groups = peer_groups_of(job)
    sample, outliers, is_even = recent.ranks, recent.ranks[:0], False
    if job.world_size > tuning.MAX_RANKS_ALL_SEARCHED and len(groups.sample):
        sample = groups.sample
        outliers, is_even = _outliers(recent, groups, thresholds)
        ranks = np.concatenate([sample, outliers, np.fromiter(also, np.int64)])
        recent, baseline = recent.of_ranks(ranks), baseline and baseline.of_ranks(ranks)
    steps = recent.select(recent.of_ranks(sample).is_complete())
    return ExaminedSteps(steps, baseline, PeerColumns(groups, steps.ranks, sample), sample, outliers, is_even)


def excess_ratios(recent: StepWindow, groups: PeerGroups) -> Matrix:
    """Return by how much each rank's compute time is above that of its peers, as a ratio, in the latest steps."""
    latest = recent.select(slice(-tuning.OUTLIER_STEPS, None))
    own, group_of = latest.stored("seconds"), groups.numbers[latest.ranks]
    own -= latest.stored("blocked")
    sampled = latest.columns_of(groups.sample)
    levels = np.full((len(latest), len(groups.members) + 1), np.nan, np.float32)  # the last is of ranks with no group
    for number in np.unique(group_of[sampled]).tolist():
        levels[:, number] = row_medians(own[:, sampled[group_of[sampled] == number]].astype(np.float64))
    with np.errstate(all="ignore"):
        own /= np.maximum(levels, 1e-5).take(group_of, axis=1)
    own -= 1
    return own  # type: ignore[return-value]  # single precision, since it has a column for every rank


def mean_excess(excess: Matrix) -> Matrix:
    """Return the higher of two means for each column: one that follows a new straggler, and one over rare delays."""
    is_known = excess == excess
    values, last = np.where(is_known, excess, 0), slice(-2 * tuning.STILL_SLOW_STEPS, None)
    means = (values[steps].sum(axis=0) / np.maximum(is_known[steps].sum(axis=0), 1) for steps in (last, slice(None)))
    highest: Matrix = np.maximum(*means)
    return highest


def _outliers(recent: StepWindow, groups: PeerGroups, thresholds: Thresholds) -> tuple[Integers, bool]:
    """Return the outliers, and whether none of them is far above its peers."""
    excess = excess_ratios(recent, groups)
    means = mean_excess(excess)
    above = np.flatnonzero(means > tuning.STRAGGLER_MARGINS[0] / 2)
    above = above[np.argsort(-means[above], kind="stable")]
    far_above = np.count_nonzero(means >= thresholds.straggler_ratio)
    above = above[: min(far_above + tuning.MAX_SLIGHT_OUTLIERS, tuning.MAX_OUTLIERS)]
    # Each step's slowest rank too, since that sets its length, and may be another in every step.
    slowest = np.fmax(excess, -1, out=excess).argmax(axis=1)
    return recent.ranks.take(np.concatenate([above, np.setdiff1d(slowest, above)])), not far_above

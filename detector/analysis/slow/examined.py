"""Chooses the ranks whose steps are searched for slowness: all of a small job's, and few of a large one's.

The tests compare a rank with the median of its peers, which a sample gives nearly as well as all do. So a large job is
searched in a sample of each peer group, and in the *outliers*: the ranks that a quick look at everybody's latest steps
finds above that median. The cost of a search, and the size of its evidence, then hardly grow with the job.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stallwatch.config.thresholds import Thresholds

from ... import tuning
from ...state.job import JobState
from ...state.step_window import Matrix, StepWindow
from ...state.transfers import Integers
from .cusum import row_medians
from .peer_groups import PeerColumns, PeerGroups, peer_groups_of

_VALUES_AT_ONCE = 2**20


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


class RankExcess(NamedTuple):
    """By how much the ranks' compute time is above that of their peers in the latest steps, as ratios."""

    means: Matrix  # by column, the higher of two: one that follows a new straggler, and one over rare delays
    slowest: Integers  # by step, the column with the highest ratio


def rank_excess(recent: StepWindow, groups: PeerGroups) -> RankExcess:
    """Compare every rank with its peers. A few steps are read at a time, which bounds the memory for a large job."""
    latest, width = recent.select(slice(-tuning.OUTLIER_STEPS, None)), len(recent.ranks)
    at_once, newest_from = max(1, _VALUES_AT_ONCE // width), len(latest) - 2 * tuning.STILL_SLOW_STEPS
    sums, counts, slowest = np.zeros((2, width)), np.zeros((2, width), np.int64), []
    for first in range(0, len(latest), at_once):
        excess = _excess_ratios(latest.select(slice(first, first + at_once)), groups)
        is_known = excess == excess
        values = np.where(is_known, excess, 0)
        for mean, steps in enumerate((slice(None), slice(max(0, newest_from - first), None))):
            sums[mean] += values[steps].sum(axis=0)
            counts[mean] += is_known[steps].sum(axis=0)
        slowest += np.fmax(excess, -1, out=excess).argmax(axis=1).tolist()
    return RankExcess((sums / np.maximum(counts, 1)).max(axis=0), np.array(slowest, np.int64))


def _excess_ratios(steps: StepWindow, groups: PeerGroups) -> NDArray[np.float32]:
    own, group_of = steps.stored("seconds"), groups.numbers[steps.ranks]
    own -= steps.stored("blocked")
    sampled = steps.columns_of(groups.sample)
    levels = np.full((len(steps), len(groups.members) + 1), np.nan, np.float32)  # the last is of ranks with no group
    for number in np.unique(group_of[sampled]).tolist():
        levels[:, number] = row_medians(own[:, sampled[group_of[sampled] == number]].astype(np.float64))
    with np.errstate(all="ignore"):
        own /= np.maximum(levels, 1e-5).take(group_of, axis=1)
    own -= 1
    return own


def _outliers(recent: StepWindow, groups: PeerGroups, thresholds: Thresholds) -> tuple[Integers, bool]:
    """Return the outliers, and whether none of them is far above its peers."""
    means, slowest = rank_excess(recent, groups)
    above = np.flatnonzero(means > tuning.STRAGGLER_MARGINS[0] / 2)
    above = above[np.argsort(-means[above], kind="stable")]
    far_above = np.count_nonzero(means >= thresholds.straggler_ratio)
    above = above[: min(far_above + tuning.MAX_SLIGHT_OUTLIERS, tuning.MAX_OUTLIERS)]
    # Each step's slowest rank too, since that sets its length, and may be another in every step.
    return recent.ranks.take(np.concatenate([above, np.setdiff1d(slowest, above)])), not far_above

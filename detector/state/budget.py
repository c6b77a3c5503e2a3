"""How often the detector receives batches and evaluates jobs: quickly in a small fleet, and less often in a large one.

The intervals follow from sizes and never from measured time, so the same batches always give the same verdicts.
"""

from collections.abc import Iterable, Sequence, Set
from typing import Final, NamedTuple

from stallwatch.config.thresholds import Thresholds
from stallwatch.protocol.batch import BATCH_SECONDS, SLOWEST_BATCH_SECONDS

from .. import tuning
from .attempt import Attempt
from .job import JobState
from .transfers import Integers

TICK_SECONDS: Final = 0.2
SLOWEST_TICK_SECONDS: Final = 1.0

HEARTBEAT_SECONDS: Final = 0.5
"""A share sends a summary, and an owner a report, at least this often."""
MISSING_SECONDS: Final = 5 * HEARTBEAT_SECONDS
BUSY_EXPORTERS: Final = 1024
"""With more, the leader leaves its share and the small jobs to the other detectors."""

# What one core can do in a second.
_BATCHES_PER_SECOND = 512
_RANKS_EVALUATED_PER_SECOND = 12_000
_SUMMARISED_PER_SECOND = 48_000  # only a job on a bus has so many ranks
_RANKS_SEARCHED_PER_SECOND = 1280

_JOB_OVERHEAD_RANKS = 64  # what a job costs whatever its size
_RANKS_SKIMMED_FOR_ONE = 32  # so many are looked at for outliers in the time that one is searched
_PLAIN_EXPORTERS = 32  # more are asked for compact batches
_LONGEST_PAUSE_SECONDS = 2.5
_REPORT_SECONDS = 0.15  # after a stall has reached a limit, until some node of a large job has reported that
_STRETCH_MULTIPLE = 1.6  # of a long pause: a tick that began at its end would still be running
_SUMMARY_SECONDS = 0.7  # the same as `_REPORT_SECONDS`, in a fleet that only a bus can carry
_HUGE_STRETCH_MULTIPLE = 2.4  # there the summaries that have waited for a tick must be taken in too
_HURRIED_BATCH_SECONDS = 1.0
_MAX_HURRIED_EXPORTERS = 160
_HURRIED_OUTLIERS = 16
_SUSPECTED_SECONDS = 7.0  # longer than between two requests for a suspect's stacks
_GC_OBJECTS = 10_000
_GC_OBJECTS_PER_RANK = 48
_GC_OBJECTS_PER_NODE = 400
_NEVER = float("-inf")


class SearchedRanks(NamedTuple):
    """The ranks that a search for slowness has examined."""

    sample: Integers
    outliers: Integers  # the slowest first


class _LastSearch(NamedTuple):
    ranks: SearchedRanks
    row: int  # the newest that the whole sample had reported
    exporters: frozenset[str]  # whose steps the next search waits for


def batch_seconds(exporters: int) -> float:
    """Return the interval between batches for this many exporters. It is a multiple of an exporter's own interval."""
    rounds = -(-exporters // int(_BATCHES_PER_SECOND * BATCH_SECONDS))
    return min(max(rounds, 1) * BATCH_SECONDS, SLOWEST_BATCH_SECONDS)


def pause_seconds(costs: Sequence[int]) -> float:
    """Return the pause between two passes of a loop that reads so many ranks of each job, or does as much work."""
    largest = max(costs, default=0)
    longest = min(max(largest / _SUMMARISED_PER_SECOND, SLOWEST_TICK_SECONDS), _LONGEST_PAUSE_SECONDS)
    return min(max(sum(costs) / _RANKS_EVALUATED_PER_SECOND, TICK_SECONDS), longest)


def tick_cost(job: JobState, reads_all: bool) -> int:
    """Return the work of a tick on a job, in ranks. Unless it `reads_all`, it reads those that are not steady."""
    return _JOB_OVERHEAD_RANKS + len(job.ranks if reads_all else job.unsteady_views())


def tick_pause(jobs: Sequence[tuple[JobState, bool]], now: float, thresholds: Thresholds) -> float:
    """Return the pause before the next tick, for jobs that each say whether a tick reads all their ranks.

    A long pause is cut or stretched to end when a stall reaches a limit, so that the verdict waits for no tick.
    """
    costs = []
    for job, reads_all in jobs:
        unseen = job.world_size - len(job.ranks) + len(job.silent_ranks(now, thresholds.silent_seconds))
        costs.append(max(tick_cost(job, reads_all), unseen))
    pause = pause_seconds(costs)
    if pause <= TICK_SECONDS:
        return pause
    limits = (thresholds.stall_seconds, thresholds.quiet_seconds)
    onsets = (onset for job, _ in jobs if (onset := job.paused_at()) is not None)
    is_huge = pause > SLOWEST_TICK_SECONDS
    lag, stretch = (_SUMMARY_SECONDS, _HUGE_STRETCH_MULTIPLE) if is_huge else (_REPORT_SECONDS, _STRETCH_MULTIPLE)
    dues = (onset + limit + lag - now for onset in onsets for limit in limits)
    return min((due for due in dues if 0 < due < stretch * pause), default=pause)


def gc_threshold(jobs: Iterable[JobState]) -> int:
    """Return the garbage collector's threshold: more objects than one tick makes. Earlier passes would free nothing."""
    return _GC_OBJECTS + _GC_OBJECTS_PER_RANK * sum(len(job.ranks) for job in jobs)


def share_gc_threshold(nodes: int, jobs: Iterable[JobState]) -> int:
    """Return the same for a detector that is not the leader. Python's own would collect at almost every batch."""
    return gc_threshold(jobs) + _GC_OBJECTS_PER_NODE * nodes


class AnalysisBudget:
    """Keeps the detector's load within one core.

    It sets the interval between batches, and lets jobs take turns in the search for slowness, which reads the whole
    history of the ranks that it examines. In a large job those are few, and their exporters are asked to report sooner.
    """

    def __init__(self, thresholds: Thresholds) -> None:
        self._configured = self._thresholds = thresholds
        self._batch_seconds = BATCH_SECONDS
        self._longest_interval = (BATCH_SECONDS, _NEVER)  # that an exporter may still be using, and until when
        self._searched_at: dict[Attempt, float] = {}
        self._busy_until = _NEVER
        self._searches: dict[Attempt, _LastSearch] = {}  # only of jobs that are searched in a sample
        self._hurried: set[str] = set()
        self._suspected_until: dict[str, float] = {}  # by exporter
        self.wants_compact_batches = False
        self.fleet_exporters = 0
        """How many exporters the leader has, on a detector that hears from only some of them."""

    @property
    def batch_seconds(self) -> float:
        """The interval between batches that exporters are asked to keep."""
        return self._batch_seconds

    @property
    def hurried(self) -> Set[str]:
        """The exporters whose steps the searches of large jobs wait for."""
        return self._hurried

    def batch_seconds_of(self, exporter: str) -> float:
        is_hurried = exporter in self._hurried or exporter in self._suspected_until
        return min(self._batch_seconds, _HURRIED_BATCH_SECONDS) if is_hurried else self._batch_seconds

    def hurry_suspects(self, exporters: Iterable[str], now: float) -> None:
        """Ask these exporters to report sooner for a while, so that the verdict on a stall does not wait for them."""
        for exporter in exporters:
            if exporter in self._suspected_until or len(self._suspected_until) < _MAX_HURRIED_EXPORTERS:
                self._suspected_until[exporter] = now + _SUSPECTED_SECONDS

    @property
    def thresholds(self) -> Thresholds:
        """The configured thresholds, with `silent_seconds` longer by the time that exporters were asked to wait."""
        return self._thresholds

    def set_batch_interval(self, exporters: int, now: float) -> None:
        exporters = max(exporters, self.fleet_exporters)
        self._suspected_until = {name: until for name, until in self._suspected_until.items() if now < until}
        self._batch_seconds, (longest, until) = batch_seconds(exporters), self._longest_interval
        self.wants_compact_batches = exporters > _PLAIN_EXPORTERS
        if self._batch_seconds >= longest or now > until:
            self._longest_interval = (self._batch_seconds, now + self._thresholds.silent_seconds)
            if self._batch_seconds != longest:
                silent_seconds = self._configured.silent_seconds + self._batch_seconds - BATCH_SECONDS
                self._thresholds = self._configured.model_copy(update={"silent_seconds": silent_seconds})

    def grant_searches(self, attempts: Iterable[Attempt], now: float) -> None:
        """Choose the attempts that are searched for slowness in this tick. Those that have waited longest go first."""
        for attempt in sorted(attempts, key=lambda attempt: self._searched_at.get(attempt, _NEVER)):
            # The verdict on a job that has stalled must not wait for searches that can find nothing new.
            history = attempt.job.history
            is_old = now - history.updated_at > self._batch_seconds + SLOWEST_TICK_SECONDS
            has_paused = self._batch_seconds > BATCH_SECONDS and is_old and history.version
            if not has_paused and self._busy_until <= now and not self._awaits_sample(attempt, now):
                start = max(self._busy_until, now - SLOWEST_TICK_SECONDS)
                self._busy_until = start + self._search_cost(attempt) / _RANKS_SEARCHED_PER_SECOND
                self._searched_at[attempt] = now

    def may_search(self, attempt: Attempt, now: float) -> bool:
        return self._searched_at.get(attempt) == now

    def record_search(self, attempt: Attempt, ranks: SearchedRanks) -> None:
        """Note which ranks a search has examined, if those were not all."""
        job, earlier = attempt.job, self._searches.get(attempt)
        if len(ranks.sample) < job.world_size:
            awaited = (job.ranks.get(rank) for rank in (*ranks.sample.tolist(), *ranks.outliers[:_HURRIED_OUTLIERS]))
            exporters = frozenset(view.exporter for view in awaited if view)
            self._searches[attempt] = _LastSearch(ranks, job.history.reported_by_all(ranks.sample), exporters)
            if earlier is None or exporters != earlier.exporters:
                self._choose_hurried()

    def postpone_searches(self, now: float) -> None:
        """In a large fleet, start no search until every exporter has sent another batch.

        The first ranks to get an order to save wait only seconds for the rest, whose orders a search would delay.
        """
        if self._batch_seconds > BATCH_SECONDS:
            self._busy_until = max(self._busy_until, now + SLOWEST_BATCH_SECONDS + BATCH_SECONDS)

    def forget(self, attempt: Attempt) -> None:
        self._searched_at.pop(attempt, None)
        if self._searches.pop(attempt, None):
            self._choose_hurried()

    def _awaits_sample(self, attempt: Attempt, now: float) -> bool:
        """Return whether the next search should wait a little, because its sample has no new step yet."""
        last = self._searches.get(attempt)
        is_recent = last is not None and now - self._searched_at[attempt] < SLOWEST_BATCH_SECONDS
        return bool(last and is_recent and attempt.job.history.reported_by_all(last.ranks.sample) == last.row)

    def _search_cost(self, attempt: Attempt) -> int:
        """Return the work of a search, in ranks."""
        ranks, last = len(attempt.job.ranks), self._searches.get(attempt)
        if ranks > tuning.MAX_RANKS_ALL_SEARCHED:
            examined = len(last.ranks.sample) + len(last.ranks.outliers) if last else tuning.SAMPLED_RANKS
            ranks = examined + ranks // _RANKS_SKIMMED_FOR_ONE
        return _JOB_OVERHEAD_RANKS + ranks

    def _choose_hurried(self) -> None:
        """Choose the exporters that report sooner: those of as many searches as fit, of the largest jobs first."""
        self._hurried = set()
        for attempt in sorted(self._searches, key=lambda attempt: -attempt.job.world_size):
            if len(more := self._hurried | self._searches[attempt].exporters) <= _MAX_HURRIED_EXPORTERS:
                self._hurried = more

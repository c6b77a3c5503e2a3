"""Analyses one attempt: first what its ranks show, then which devices explain that."""

from stallwatch.incident import FAULT_FAMILIES

from .. import tuning
from ..state.budget import SearchedRanks
from ..state.cluster import ClusterState
from ..state.job import JobState
from .checkpoints import find_failed_save
from .corruption.detect import find_corruption
from .corruption.logged_loss import find_non_finite_loss
from .devices import describe
from .devices.slow_causes import explain_slowness
from .devices.stall_causes import explain_stall, fatal_faults
from .devices.transport import TransportDetector
from .finding import Finding
from .memory import find_memory_growth
from .slow.detect import find_slowness_in
from .slow.examined import examine
from .slow.input_bound import find_input_bound
from .stall.detect import find_stall
from .stall.log_causes import explain_by_logs
from .stall.signature_causes import explain_by_signatures

_TRANSPORT_SECONDS = (1.0, 30.0)  # between checks of a small job and of a huge one; a misconfiguration does not change
_TRANSPORT_RANKS_PER_SECOND = 64
_BUSY_PAUSE_MULTIPLE = 4
_EVEN_JOB_SECONDS = 3.5  # between the tests of a large job in which no rank stands out

Subject = tuple[str, frozenset[int]]
"""A finding's kind and ranks."""


class JobAnalyzer:
    """Finds the problems of one attempt. Between ticks it keeps the last slowness, and when that began."""

    def __init__(self, job: JobState) -> None:
        self.job = job
        self._version = 0
        self._tested_at = float("-inf")
        self.searched: SearchedRanks | None = None  # by the last search for slowness
        self._stall_cause: str | None = None
        self._slowness: list[Finding] = []
        self._explained: dict[int, Finding] = {}  # those that a device explains, by index in `_slowness`
        self.onsets: dict[Subject, tuple[float, float]] = {}  # when each slowness began, and was last found
        self.transport = TransportDetector(job)
        self._misconfigurations: list[Finding] = []
        self._transport_at = float("-inf")
        self._input_bound: Finding | None = None
        self._has_told_of_loaders = False
        self._memory_growth: Finding | None = None

    @property
    def reads_all_ranks(self) -> bool:
        """A tick reads every rank: to see who waits for one that has paused or ended, or which device may be slow."""
        has_slowness = any(found.kind != "imbalance" for found in self._slowness)
        return has_slowness or self.job.longest_idle() >= tuning.MIN_WAIT_SECONDS or bool(self.job.ended_views())

    def find_stall(self, cluster: ClusterState) -> Finding | None:
        """Return the job's hang or crash, with the device that caused it if there is one."""
        job, thresholds = self.job, cluster.thresholds
        finding = find_stall(job, cluster.now, thresholds)
        if finding is None and not job.is_final and fatal_faults(job, cluster):
            # A broken device is proof, so the stall need not last as long as an unexplained one.
            early = find_stall(
                job, cluster.now, thresholds.model_copy(update={"stall_seconds": thresholds.stuck_seconds})
            )
            explained = early and explain_stall(early, job, cluster)
            return explained if explained and explained.owner in ("node", "infrastructure") else None
        finding = explain_by_logs(finding and explain_by_signatures(explain_stall(finding, job, cluster), job), job)
        self._stall_cause = finding.cause if finding else None
        return finding and describe.with_addresses(finding, job, cluster)

    def find_others(self, cluster: ClusterState, may_search: bool = True) -> list[Finding]:
        """Return slowness, misconfigurations, growing memory, failed saves and wrong numbers.

        Without `may_search`, the first three are cached.
        """
        job = self.job
        if may_search and job.history.version != self._version:  # only new steps can change it
            self._search(cluster)
        least, most = _TRANSPORT_SECONDS
        pause = min(max(len(job.ranks) / _TRANSPORT_RANKS_PER_SECOND, least), most)
        # It takes a second in a huge job, which the verdict on a pause must not wait for.
        is_busy = job.world_size > tuning.MAX_RANKS_WITH_SHORT_WAITS and job.paused_at() is not None
        is_due = cluster.now - self._transport_at >= (_BUSY_PAUSE_MULTIPLE * pause if is_busy else pause)
        if may_search and (is_due or job.is_closed):
            self._transport_at, self._misconfigurations = cluster.now, self.transport.detect(cluster)
            self._memory_growth = find_memory_growth(job, cluster.thresholds, self._memory_growth is not None)
        slow = [self._explain(index, found, cluster) for index, found in enumerate(self._slowness)]
        logged = find_non_finite_loss(job) if self._stall_cause != "non_finite" else None
        corruption = find_corruption(job, cluster) if job.has_processes else logged
        return [
            *(describe.with_addresses(finding, job, cluster) for finding in slow),
            *self._misconfigurations,
            *filter(None, [self._input_bound, self._memory_growth]),
            *filter(None, [find_failed_save(job, is_corruption_known=corruption is not None), corruption]),
        ]

    def _search(self, cluster: ClusterState) -> None:
        """Search for slowness. A large job is looked at for outliers each time, and tested less often without any."""
        job, thresholds = self.job, cluster.thresholds
        known = frozenset(rank for kind, ranks in self.onsets if kind == "straggler" for rank in ranks)
        examined = examine(job, thresholds, known)
        self.searched = SearchedRanks(examined.sample, examined.outliers) if examined else None
        is_recent = cluster.now - self._tested_at < _EVEN_JOB_SECONDS and not job.is_closed
        if examined and examined.is_even and is_recent and not known:
            return
        self._version, self._tested_at = job.history.version, cluster.now
        self._slowness = find_slowness_in(examined, job, thresholds, known)
        self._explained = {}
        self._record_onsets()
        self._input_bound = self._find_input_bound(cluster)

    def _find_input_bound(self, cluster: ClusterState) -> Finding | None:
        """Return that the job waits for its input, unless a slowdown has said so."""
        self._has_told_of_loaders |= any(
            found.kind == "slowdown" and found.cause == "data_loader" for found in self._slowness
        )
        if self._has_told_of_loaders or not self.job.has_processes:
            return None
        return find_input_bound(self.job, cluster.thresholds, self._input_bound is not None)

    def _explain(self, index: int, found: Finding, cluster: ClusterState) -> Finding:
        """Attach a device cause to a slowness finding. It stays until new steps arrive, because an idle GPU cools."""
        explained = explain_slowness(found, self.job, cluster, self.onsets[_subject(found)][0])
        if explained.cause in FAULT_FAMILIES:
            self._explained[index] = explained
        return self._explained.get(index, explained)

    def _record_onsets(self) -> None:
        """Remember when each slowness began. The history is a sliding window, so a finding's own onset drifts."""
        now = self.job.history.updated_at
        kept = {key: times for key, times in self.onsets.items() if now - times[1] <= tuning.SAME_SLOWNESS_SECONDS}
        for finding in self._slowness:
            earlier = self.onsets.get(_subject(finding))
            kept[_subject(finding)] = (earlier[0] if earlier else now - finding.lasted_seconds, now)
        self.onsets = kept


def _subject(finding: Finding) -> Subject:
    return finding.kind, finding.ranks

"""Copies what remediation needs out of the detector's state."""

from collections import Counter, deque
from dataclasses import replace

from stallwatch.config.thresholds import Thresholds
from stallwatch.incident import Incident, bare_uuid
from stallwatch.ring import RescueStage

from ..analysis.checkpoints import lost_work
from ..analysis.corruption.detect import is_spoiled
from ..incidents.tracked import TrackedIncident, topic_of
from ..incidents.tracker import IncidentTracker
from ..state.attempt import Attempt
from ..state.hardware import Hardware
from ..state.placement import placement_of
from ..state.registry import JobRegistry
from ..state.remote import RemoteAttempt
from .action_log import ActionLog
from .cluster_view import ClusterView, Condition, JobSummary, OpenIncident, RankSummary

_PAST_SECONDS = 900.0
_PAST_JOBS = 256
_CURRENT_SECONDS = 3.0
_RESCUE_START_SECONDS = 10.0
_JUST_ENDED_SECONDS = 30.0
_WARM_MULTIPLE = 3.0  # of `silent_seconds`


class ClusterViewBuilder:
    """Builds each `ClusterView`. It copies only the jobs that remediation may act on, since there may be many."""

    def __init__(self, registry: JobRegistry, tracker: IncidentTracker, strikes_to_evict: int) -> None:
        self._strikes_to_evict = strikes_to_evict
        self._registry, self._tracker = registry, tracker
        self._began_at: float | None = None
        self._past: deque[tuple[float, float, JobSummary]] = deque(maxlen=_PAST_JOBS)  # retired at, began at
        self.reported: dict[Attempt, JobSummary] = {}
        """The last summary of each remote attempt."""

    def remember(self, attempt: Attempt, now: float, thresholds: Thresholds) -> None:
        """Keep the last state of an attempt for a while. Call it before the attempt is retired."""
        if attempt.job.ranks:
            self._past.append((now, attempt.began_at, self._summarize(attempt, self._tracker.open(), now, thresholds)))

    def build(
        self, action_log: ActionLog, now: float, thresholds: Thresholds, with_all_jobs: bool = False
    ) -> ClusterView:
        """Return the current view. Unless `with_all_jobs`, jobs that no action can concern may be left out."""
        self._began_at = now if self._began_at is None else self._began_at
        hardware, still_open = self._registry.hardware, self._tracker.open()
        verdicts = {tracked.incident.id: self._open_incident(tracked, now, thresholds) for tracked in still_open}
        gpu_nodes = {
            gpu: home
            for action in action_log.holding
            for gpu in action.gpus
            if (home := hardware.node_name_of_gpu(gpu))
        }
        serious = [tracked.incident for tracked in still_open if tracked.incident.severity != "info"]
        # An incident that is open may give its strike in the same step of remediation.
        struck = {(strike.gpu_uuid, strike.incident) for strike in action_log.strikes}
        struck.update((c.gpu_uuid, incident.id) for incident in serious for c in incident.culprits if c.gpu_uuid)
        blamed = Counter(gpu for gpu, _ in struck)
        names = {
            *(action.job for action in action_log.live),
            *(i.job for i in serious if self._may_act_on(i, blamed)),
        }
        runs = {name for action in action_log.live for name in action.exporters}
        with_all_jobs |= (
            any(action.owner is None for action in action_log.live)
            or any(incident.kind == "device_fault" and incident.action != "none" for incident in serious)
            or not set(gpu_nodes.values()) <= action_log.nodes_out
        )
        jobs = [(began_at, summary) for at, began_at, summary in self._past if now - at < _PAST_SECONDS]
        for attempt in self._registry.all_attempts:
            if attempt.job.ranks and (with_all_jobs or attempt.job.name in names or attempt.exporters & runs):
                jobs.append((attempt.began_at, self._summarize(attempt, still_open, now, thresholds)))
        nodes = {*hardware.nodes, *(node for _, job in jobs for node in job.nodes)}
        is_warm = now - self._began_at >= _WARM_MULTIPLE * thresholds.silent_seconds
        just_ended = [
            self._open_incident(tracked, now, thresholds)
            for tracked in self._tracker.all()
            if tracked.topic == "corruption" and not tracked.is_open and tracked.is_current(now, _JUST_ENDED_SECONDS)
        ]
        oldest_first = [job for _, job in sorted(jobs, key=lambda pair: pair[0])]
        are_reconnecting = self._registry.exporters.are_nodes_reconnecting
        return ClusterView(verdicts, oldest_first, nodes, gpu_nodes, is_warm, just_ended, are_reconnecting)

    def _may_act_on(self, incident: Incident, blamed: Counter[str]) -> bool:
        """Return whether a ticket or a page may lead to an action. Slowness can be only a ticket for days.

        `blamed` has, for each GPU, the most strikes that it can have.
        """
        if incident.action != "none" or topic_of(incident.kind, incident.cause) in ("stall", "corruption"):
            return True
        return any(blamed[culprit.gpu_uuid or ""] >= self._strikes_to_evict for culprit in incident.culprits)

    def _open_incident(self, tracked: TrackedIncident, now: float, thresholds: Thresholds) -> OpenIncident:
        """Return the incident, marked if its evidence does not come from the nodes that it blames.

        Evicting on such evidence needs approval, since no node's report may get another node evicted. A slow link may
        be known only from other nodes' rates, and an ECC error only from the job's exception.
        """
        incident, nodes = tracked.incident, self._registry.hardware.nodes
        blamed = incident.nodes
        own_causes = (item.cause for name in blamed if name in nodes for item in nodes[name].faults)
        is_indirect = incident.cause in ("link_degraded", "ecc") and incident.cause not in own_causes
        disputed = frozenset(
            culprit.gpu_uuid
            for culprit in incident.culprits
            if culprit.gpu_uuid and incident.action == "evict"
            for uuid in [bare_uuid(culprit.gpu_uuid)]
            for node in nodes.values()
            if uuid in node.gpus and node.name not in blamed
            if node.has_site_exporter and now - node.seen_at <= thresholds.silent_seconds
        )
        return OpenIncident(
            incident, sorted(tracked.exporters), tracked.is_current(now, _CURRENT_SECONDS), is_indirect, disputed
        )

    def _summarize(
        self, attempt: Attempt, still_open: list[TrackedIncident], now: float, thresholds: Thresholds
    ) -> JobSummary:
        own = {tracked.topic: tracked for tracked in still_open if tracked.attempt is attempt}
        if isinstance(attempt, RemoteAttempt):
            summary = self.reported[attempt]
            summary = summary if attempt.is_monitored else replace(summary, condition="blind")
        else:
            summary = job_summary(attempt, self._registry.hardware, now, thresholds, "corruption" in own)
        slow = own.get("slow")
        return replace(
            summary,
            is_slow=slow is not None and slow.incident.severity != "info",
            looping_incident=own["stall"].incident.id if attempt.is_looping and "stall" in own else None,
            age_seconds=now - attempt.began_at,
            is_spoiled=summary.is_spoiled and "corruption" in own,
        )


def job_summary(
    attempt: Attempt, hardware: Hardware, now: float, thresholds: Thresholds, may_be_spoiled: bool = True
) -> JobSummary:
    """Return the attempt's summary, without what follows from its incidents."""
    job = attempt.job
    nodes = placement_of(job, hardware).node_of
    ranks = [
        RankSummary(
            view.ring,
            nodes[view.rank].name if view.rank in nodes else view.node,
            view.exporter,
            view.identity.seat,
            view.saver,
            view.ending,
        )
        for view in job.ranks.values()
    ]
    return JobSummary(
        job.name,
        job.world_size,
        ranks,
        _condition(attempt, now, thresholds),
        lost_work(job),
        job.history.usual_step_seconds,
        int(job.history.calls.step_counts.max()),
        rescue_seconds=_pending_rescue_seconds(attempt, now, thresholds),
        is_spoiled=may_be_spoiled and is_spoiled(job),
    )


def _condition(attempt: Attempt, now: float, thresholds: Thresholds) -> Condition:
    job = attempt.job
    if attempt.failure:
        return attempt.failure
    if job.is_closed:
        return "ended"
    is_ending = bool(job.ended_views())
    return "blind" if is_ending or job.unseen_ranks(now, thresholds.silent_seconds) else "moving"


def _pending_rescue_seconds(attempt: Attempt, now: float, thresholds: Thresholds) -> float | None:
    """Return for how long a rescue of the failed attempt has been under way or about to begin, or None."""
    if not attempt.failure:
        return None
    living = (
        v for v in attempt.job.ranks.values() if v.gone_at is None and now - v.seen_at <= thresholds.silent_seconds
    )
    stages = {view.saver.rescue for view in living if view.saver}
    seconds = now - attempt.failed_at
    is_pending = RescueStage.RUNNING in stages or (RescueStage.READY in stages and seconds < _RESCUE_START_SECONDS)
    return seconds if is_pending and stages.isdisjoint((RescueStage.SAVED, RescueStage.FAILED)) else None

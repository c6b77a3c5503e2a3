"""Records the evidence of incidents: a snapshot for replays, and charts for the explorer."""

import logging
from collections.abc import Collection

from stallwatch.config.settings import Settings
from stallwatch.protocol.charts import IncidentCharts

from ..incidents.evaluator import Evaluator
from ..incidents.tracked import TrackedIncident
from ..incidents.tracker import IncidentTracker
from ..state.attempt import Attempt
from ..state.cluster import ClusterState
from .capture import capture, memory_of
from .charts.drawer import ChartDrawer
from .snapshot import AnalyzerMemory, Snapshot

_PROMPT_RANKS = 4096  # the evidence of a larger job takes tenths of a second to record

log = logging.getLogger(__name__)


class EvidenceRecorder:
    """Takes a snapshot of each new verdict, and draws the incident's charts while its job is still in memory."""

    def __init__(self, settings: Settings, drawer: ChartDrawer | None = None) -> None:
        self.drawer = drawer or ChartDrawer()
        self._settings = settings
        self._snapshots: dict[str, Snapshot] = {}
        self._charts: dict[str, IncidentCharts] = {}
        self._waiting: set[str] = set()  # incidents that were passed over at the last tick

    def record(
        self, attempt: Attempt | None, cluster: ClusterState, tracker: IncidentTracker, evaluator: Evaluator
    ) -> int:
        """Record the incidents that were found just now in an attempt, or with None, in devices alone.

        Returns the number of incidents for which that failed. Their verdicts stand without the evidence.
        """
        failures = 0
        for tracked in tracker.open():
            if tracked.attempt is attempt and tracked.found_at == cluster.now and not self._can_wait(tracked):
                try:
                    self._take_snapshot(tracked, cluster, evaluator)
                    if charts := self.drawer.draw_if_due(tracked, cluster, tracker.wall_clock()):
                        self.add_charts(tracked.incident.id, charts)
                except Exception:
                    failures += 1
                    log.exception("the evidence of incident %s could not be recorded", tracked.incident.id)
        return failures

    def _can_wait(self, tracked: TrackedIncident) -> bool:
        """Return whether to leave a large job's new verdict for its next tick, since its evidence delays its page."""
        job, name = tracked.attempt.job if tracked.attempt else None, tracked.incident.id
        if job is None or job.world_size <= _PROMPT_RANKS or job.is_final or job.is_closed or job.ended_views():
            return False
        if name in self._waiting or tracked.proven_verdict == tracked.recorded_verdict:
            self._waiting.discard(name)
            return False
        self._waiting.add(name)
        return True

    def leave_to_owner(self, tracked: TrackedIncident) -> None:
        """Note that another detector records this verdict. What is recorded here would lack the job's state."""
        tracked.recorded_verdict = tracked.proven_verdict
        self.drawer.skip_verdict(tracked)

    def add_snapshot(self, incident_id: str, snapshot: Snapshot) -> None:
        self._snapshots[incident_id] = snapshot

    def add_charts(self, incident_id: str, charts: IncidentCharts) -> None:
        self._charts[incident_id] = charts.merged_over(self._charts.get(incident_id, IncidentCharts()))

    def take_snapshots(self) -> dict[str, Snapshot]:
        """Return the snapshots taken since the last call, by incident."""
        snapshots, self._snapshots = self._snapshots, {}
        return snapshots

    def take_charts(self) -> dict[str, IncidentCharts]:
        """Return the charts drawn since the last call, by incident."""
        charts, self._charts = self._charts, {}
        return charts

    def forget_all_but(self, incident_ids: Collection[str], cluster: ClusterState) -> None:
        """Drop what is kept about other incidents, and about nodes that have gone."""
        self._waiting.intersection_update(incident_ids)
        self.drawer.forget_all_but(incident_ids, cluster)

    def _take_snapshot(self, tracked: TrackedIncident, cluster: ClusterState, evaluator: Evaluator) -> None:
        if tracked.proven_verdict != tracked.recorded_verdict:
            tracked.recorded_verdict, memory = tracked.proven_verdict, AnalyzerMemory()
            if attempt := tracked.attempt:
                memory = memory_of(evaluator.analyzer_of(attempt), evaluator.failures_before(attempt))
            self._snapshots[tracked.incident.id] = capture(tracked, cluster, memory, self._settings)

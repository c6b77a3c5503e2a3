"""Evaluates a state that comes from files or from a snapshot, once."""

from dataclasses import dataclass

from stallwatch.config.settings import Settings
from stallwatch.protocol.charts import IncidentCharts

from ..evidence.recorder import EvidenceRecorder
from ..evidence.restore import restored_analyzer
from ..evidence.snapshot import AnalyzerMemory, Snapshot
from ..incidents.evaluator import Evaluator
from ..incidents.tracked import TrackedIncident
from ..incidents.tracker import IncidentTracker
from ..state.attempt import Attempt
from ..state.cluster import ClusterState
from ..state.job import JobState


@dataclass(frozen=True)
class Evaluated:
    """An incident with its evidence."""

    tracked: TrackedIncident
    charts: IncidentCharts
    snapshot: Snapshot | None


def evaluate(
    cluster: ClusterState,
    subject: JobState | None,
    settings: Settings,
    tracker: IncidentTracker | None = None,
    memory: AnalyzerMemory | None = None,
) -> list[Evaluated]:
    """Return the incidents of the cluster's devices and of `subject`, which is one of its jobs."""
    tracker = tracker or IncidentTracker(settings.gpu_hour_price)
    evaluator, recorder = Evaluator(settings, tracker), EvidenceRecorder(settings)
    attempts = [Attempt((job.name, ""), job, cluster.now) for job in cluster.jobs]
    if subject:
        attempt = next((item for item in attempts if item.job is subject), None)
        attempt = attempt or Attempt((subject.name, ""), subject, cluster.now)  # no rank of it is known
        if memory:
            evaluator.restore(attempt, restored_analyzer(subject, memory), memory.failures, cluster.now)
        evaluator.evaluate_job(attempt, cluster)
        recorder.record(attempt, cluster, tracker, evaluator)
    evaluator.evaluate_devices(attempts, cluster)
    recorder.record(None, cluster, tracker, evaluator)
    charts, snapshots = recorder.take_charts(), recorder.take_snapshots()
    return [
        Evaluated(item, charts.get(item.incident.id, IncidentCharts()), snapshots.get(item.incident.id))
        for item in tracker.all()
    ]

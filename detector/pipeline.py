"""The detector without its I/O: batches and times go in, and incidents, their evidence and runs come out."""

import logging
from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from stallwatch.config.settings import Settings
from stallwatch.config.thresholds import Thresholds
from stallwatch.incident import Incident
from stallwatch.protocol.batch import Batch, run_of
from stallwatch.protocol.replies import Reply

from . import tuning
from .analysis import policy
from .evidence.inquiries import Inquiries
from .evidence.recorder import EvidenceRecorder
from .evidence.trace.collect import IncidentTraces
from .incidents.evaluator import NOT_EVICTING, Evicting
from .incidents.tracker import IncidentTracker
from .jobs.monitor import JobMonitor
from .remediation.action_log import ActionLog
from .remediation.cluster_view import ClusterView
from .runs.accountant import RunAccountant
from .state.attempt import Attempt
from .state.budget import AnalysisBudget, tick_pause
from .state.cluster import ClusterState
from .state.merge import merge
from .state.registry import JobRegistry
from .state.sharing import shared_devices
from .state.summary import JobPart

_DETAILED_CULPRITS = 16  # of one incident
_MOST_DETAILED_SUSPECTS = 256

log = logging.getLogger(__name__)


class Pipeline:
    """Joins the job registry, the monitor of the jobs, the incident tracker and the analysis of the devices.

    Call `ingest` for each batch and `tick` several times a second. Times are on one monotonic clock.
    """

    def __init__(
        self, settings: Settings, tracker: IncidentTracker | None = None, recorder: EvidenceRecorder | None = None
    ) -> None:
        self._settings = settings
        self._registry = JobRegistry()
        self._budget = AnalysisBudget(settings.thresholds)
        self._tracker = tracker or IncidentTracker(settings.gpu_hour_price)
        self._recorder = recorder or EvidenceRecorder(settings)
        self._monitor = JobMonitor(settings, self._registry, self._budget, self._tracker, self._recorder)
        self._ended_exporters: set[str] = set()  # their last device readings have yet to be evaluated
        self._stand_in_nodes: set[str] = set()  # their readings are made up by the demo
        self._device_error: str | None = None
        self._silence_explained_until = float("-inf")

    @property
    def registry(self) -> JobRegistry:
        return self._registry

    @property
    def tracker(self) -> IncidentTracker:
        return self._tracker

    @property
    def recorder(self) -> EvidenceRecorder:
        return self._recorder

    @property
    def monitor(self) -> JobMonitor:
        return self._monitor

    @property
    def accountant(self) -> RunAccountant:
        return self._monitor.accountant

    @property
    def inquiries(self) -> Inquiries:
        return self._monitor.inquiries

    @property
    def traces(self) -> IncidentTraces:
        return self._monitor.traces

    @property
    def budget(self) -> AnalysisBudget:
        return self._budget

    @property
    def thresholds(self) -> Thresholds:
        return self._budget.thresholds

    @property
    def errors(self) -> Counter[str]:
        """How often each part has failed, by the label `part` of the metric."""
        return self._monitor.errors.copy()

    def ingest(
        self,
        batch: Batch,
        delay_seconds: float,
        now: float,
        evicting: Evicting = NOT_EVICTING,
        is_summarised: bool = False,
    ) -> Reply:
        """Take in a batch that waited `delay_seconds` in its exporter, and return the reply to it.

        If the node `is_summarised`, its next batches come in summaries, and its share keeps its device readings.
        """
        if batch.devices and self._settings.xids:
            batch = replace(batch, devices=policy.regraded(batch.devices, self._settings))
        if batch.devices and is_summarised:
            batch = replace(batch, devices=shared_devices(batch.devices))
        is_new = batch.exporter not in self._registry.exporters
        self._registry.ingest(batch, now - delay_seconds, now)
        if is_new:  # when a whole fleet connects, the next tick may be seconds away
            self._budget.set_batch_interval(len(self._registry.exporters), now)
        if batch.devices and (node := self._registry.hardware.of_exporter(batch.exporter)):
            if not is_summarised:
                self._recorder.drawer.add_readings(node)
            if batch.devices.is_stand_in:
                self._stand_in_nodes.add(node.name)
        self._monitor.inquiries.take_answers(
            batch.exporter, batch.answers, self._registry.attempts, now - delay_seconds
        )
        if state := self._registry.exporters.get(batch.exporter):
            self._monitor.save_orders.note_requests(state.loose, now)
        self._ended_exporters.discard(batch.exporter)
        if batch.last:
            self._ended_exporters.add(batch.exporter)
            # `run` asks for the verdict as soon as this batch is answered.
            if ended := [a for a in self._registry.attempts if a.job.is_closed and batch.exporter in a.exporters]:
                self._evaluate_jobs(ended, self.cluster_state(now), evicting)
        if state and is_summarised:  # at once: when a whole fleet connects, its first summaries come much later
            state.pack()
        return self._monitor.reply_to(batch.exporter, now)

    def ingest_part(self, part: JobPart, now: float) -> tuple[dict[str, Reply], list[str]]:
        """Take in a part of a summary.

        Return the replies that differ from `usual_reply`, and the exporters whose batches are needed whole.
        """
        if self._settings.xids:
            nodes = [replace(n, devices=n.devices and policy.regraded(n.devices, self._settings)) for n in part.nodes]
            part = replace(part, nodes=nodes)
        unknown = merge(self._registry, part, now)
        has_requests = any(item.report.saver and item.report.saver.asks for item in part.alike)
        for brief in part.nodes:
            self._recorder.drawer.set_readings(brief.exporter, None)
            if brief.answers:
                self._monitor.inquiries.take_answers(
                    brief.exporter, brief.answers, self._registry.attempts, now - brief.delay
                )
            if has_requests:
                self._monitor.save_orders.note_requests(self._registry.exporters.ranks_of(brief.exporter), now)
        exporters = {brief.exporter for brief in part.nodes}.difference(unknown)
        if not self._monitor.may_have_orders_for(part, now):
            exporters &= self._budget.hurried
        usual, replies = self.usual_reply, ((name, self._monitor.reply_to(name, now)) for name in exporters)
        return {name: reply for name, reply in replies if reply != usual}, unknown

    @property
    def usual_reply(self) -> Reply:
        return Reply(batch_seconds=self._budget.batch_seconds, is_compact=self._budget.wants_compact_batches)

    def detailed_exporters(self) -> frozenset[str]:
        """Return the exporters whose batches shares are to pass on whole: those of suspects, and of the samples."""
        suspects: list[str] = []
        for tracked in self._tracker.open():
            views = tracked.attempt.job.ranks if tracked.attempt else {}
            for culprit in tracked.incident.culprits[:_DETAILED_CULPRITS]:
                view = None if culprit.rank is None else views.get(culprit.rank)
                suspects += filter(None, [view.exporter if view else culprit.node])
        return frozenset((*self._budget.hurried, *suspects[:_MOST_DETAILED_SUSPECTS]))

    def note_lost_share(self, now: float) -> None:
        """Note that a share or the bus is missing. Until their nodes can have reported again, silence blames nobody."""
        self.explain_silence(now + tuning.RECONNECT_SECONDS)

    def explain_silence(self, until: float) -> None:
        self._silence_explained_until = max(self._silence_explained_until, until)

    @property
    def silence_explained_until(self) -> float:
        return self._silence_explained_until

    def tick(self, now: float, evicting: Evicting = NOT_EVICTING) -> None:
        """Evaluate every job and device once."""
        self.begin_tick(now)
        cluster = self.cluster_state(now)
        self._evaluate_jobs(list(self._registry.attempts), cluster, evicting)
        self._evaluate_devices(cluster)
        self._registry.exporters.update_reconnection(now, self.thresholds.silent_seconds)
        self.end_tick(cluster)

    def begin_tick(self, now: float) -> None:
        self._budget.set_batch_interval(len(self._registry.exporters), now)
        self._budget.grant_searches(self._registry.attempts, now)
        for attempt in self._registry.attempts:
            attempt.job.is_silence_explained = now < self._silence_explained_until
            attempt.update_reconnection(now, self.thresholds.silent_seconds)
        self._registry.close_replaced(now, self.thresholds.silent_seconds)

    def end_tick(self, cluster: ClusterState) -> None:
        """Drop what is no longer needed."""
        now = cluster.now
        self._recorder.forget_all_but(self._tracker.ids(), cluster)
        self.traces.collect(self._tracker.ids(), now)
        self.accountant.expire(now)
        self._tracker.expire(self._registry.all_attempts, now)
        self._registry.exporters.forget_ended_runs(self._registry.attempts, now)
        while self._ended_exporters:
            self._registry.hardware.remove_exporter(self._ended_exporters.pop())

    def tick_seconds(self, now: float) -> float:
        """Return the pause before the next tick."""
        analyzers = map(self._monitor.evaluator.analyzer_of, self._registry.attempts)
        return tick_pause([(item.job, item.reads_all_ranks) for item in analyzers], now, self.thresholds)

    def close(self, now: float, evicting: Evicting = NOT_EVICTING) -> None:
        """Evaluate for the last time, and resolve the incidents of jobs that nobody will watch again."""
        self._registry.close_all()
        self.tick(now, evicting)
        self._tracker.expire([], now, is_final=True)
        for tracked in self._tracker.open():
            if self._stand_in_nodes.intersection(tracked.incident.nodes):  # these devices end with the demo
                self._tracker.resolve(tracked, now, ends_with_job=True)

    def incidents(self, run: str | None = None) -> list[Incident]:
        """Return the incidents that are open or were resolved within the hour, of all jobs or of one `run`."""
        return [item.incident for item in self._tracker.all() if run is None or run in map(run_of, item.exporters)]

    def cluster_state(self, now: float) -> ClusterState:
        jobs = [attempt.job for attempt in self._registry.all_attempts if attempt.job.ranks]
        return ClusterState(self._registry.hardware, jobs, now, self.thresholds)

    def cluster_view(self, action_log: ActionLog, now: float, with_all_jobs: bool = False) -> ClusterView:
        """Return a copy of what remediation needs, which another thread may read."""
        return self._monitor.view_builder.build(action_log, now, self.thresholds, with_all_jobs)

    def error_of(self, attempt: Attempt | None) -> str | None:
        """Return why the latest analysis of an attempt failed, or with None, that of the devices."""
        return self._device_error if attempt is None else self._monitor.error_of(attempt)

    def _evaluate_jobs(self, attempts: Sequence[Attempt], cluster: ClusterState, evicting: Evicting) -> None:
        for attempt in attempts:
            self._monitor.evaluate(attempt, cluster, evicting)
            self._monitor.follow_up(attempt, cluster)

    def _evaluate_devices(self, cluster: ClusterState) -> None:
        try:
            self._monitor.evaluator.evaluate_devices(self._registry.all_attempts, cluster)
            self._device_error = None
        except Exception as error:
            self._monitor.errors["analysis"] += 1
            if self._device_error is None:
                log.exception("the analysis of the devices failed")
            self._device_error = f"the analysis of the devices failed: {type(error).__name__}: {error}"
        self._monitor.record_evidence(None, cluster)

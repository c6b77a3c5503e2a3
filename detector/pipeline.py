"""The detector without its I/O: batches and times go in, and incidents, their evidence and runs come out."""

import contextlib
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from stallwatch.config.settings import Settings
from stallwatch.config.thresholds import Thresholds
from stallwatch.incident import Incident
from stallwatch.protocol.batch import Batch, run_of
from stallwatch.protocol.replies import Reply, StackRequest

from . import tuning
from .analysis import policy
from .analysis.stall.detect import stacks_wanted
from .evidence.inquiries import Inquiries
from .evidence.recorder import EvidenceRecorder
from .evidence.trace.collect import IncidentTraces
from .incidents.evaluator import NOT_EVICTING, Evaluator, Evicting
from .incidents.save_orders import SaveOrders
from .incidents.tracker import IncidentTracker
from .remediation.action_log import ActionLog
from .remediation.cluster_view import ClusterView
from .remediation.cluster_view_builder import ClusterViewBuilder
from .runs.accountant import RunAccountant
from .state.budget import SLOWEST_TICK_SECONDS, TICK_SECONDS, AnalysisBudget, pause_seconds, tick_cost
from .state.cluster import ClusterState
from .state.merge import merge
from .state.registry import Attempt, JobRegistry
from .state.sharing import shared_devices
from .state.summary import JobPart

_ASK_FOR_STACKS_SECONDS = 1.0
_DETAILED_CULPRITS = 16  # of one incident
_MOST_DETAILED_SUSPECTS = 256
_REPORT_SECONDS = 0.15  # after a stall has reached a limit, until some node of a large job has reported that
_STRETCH_MULTIPLE = 1.6  # of a long pause: a tick that began at its end would still be running
_SUMMARY_SECONDS = 0.7  # the same as `_REPORT_SECONDS`, in a fleet that only a bus can carry
_HUGE_STRETCH_MULTIPLE = 2.4  # there the summaries that have waited for a tick must be taken in too

log = logging.getLogger(__name__)


@dataclass
class _AttemptProgress:
    """When an attempt was last evaluated and asked for stacks, and the error of its last evaluation."""

    evaluated_at: float | None = None
    asked_for_stacks_at: float = float("-inf")
    error: str | None = None


class Pipeline:
    """Joins the job registry, the analysis, the incident tracker, the evidence recorder and the runs' accounts.

    Call `ingest` for each batch and `tick` several times a second. Times are on one monotonic clock. An error in the
    analysis of one job is counted and reported, and the other jobs are still analysed.
    """

    def __init__(
        self, settings: Settings, tracker: IncidentTracker | None = None, recorder: EvidenceRecorder | None = None
    ) -> None:
        self._settings = settings
        self._registry = JobRegistry()
        self._budget = AnalysisBudget(settings.thresholds)
        self._tracker = tracker or IncidentTracker(settings.gpu_hour_price)
        self._recorder = recorder or EvidenceRecorder(settings)
        self._evaluator = Evaluator(settings, self._tracker)
        self._accountant = RunAccountant(self._tracker)
        self._inquiries = Inquiries()
        self._traces = IncidentTraces(self._inquiries)
        self._view_builder = ClusterViewBuilder(self._registry, self._tracker, settings.remediation.strikes)
        self._save_orders = SaveOrders()
        self._progress: dict[Attempt, _AttemptProgress] = {}
        self._stack_requests: dict[Attempt, dict[str, StackRequest]] = {}
        self._ended_exporters: set[str] = set()  # their last device readings have yet to be evaluated
        self._stand_in_nodes: set[str] = set()  # their readings are made up by the demo
        self._errors: Counter[str] = Counter()
        self._device_error: str | None = None
        self._watched_gpu_seconds = 0.0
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
    def accountant(self) -> RunAccountant:
        return self._accountant

    @property
    def inquiries(self) -> Inquiries:
        return self._inquiries

    @property
    def traces(self) -> IncidentTraces:
        return self._traces

    @property
    def budget(self) -> AnalysisBudget:
        return self._budget

    @property
    def thresholds(self) -> Thresholds:
        return self._budget.thresholds

    @property
    def errors(self) -> Counter[str]:
        """How often each part has failed, by the label `part` of the metric."""
        return self._errors.copy()

    @property
    def watched_gpu_seconds(self) -> float:
        """The GPU time of all running jobs, counted while every rank was reporting."""
        return self._watched_gpu_seconds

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
                self._recorder.add_readings(node)
            if batch.devices.is_stand_in:
                self._stand_in_nodes.add(node.name)
        self._inquiries.take_answers(batch.exporter, batch.answers, self._registry.attempts, now - delay_seconds)
        if state := self._registry.exporters.get(batch.exporter):
            self._save_orders.note_requests(state.loose, now)
        self._ended_exporters.discard(batch.exporter)
        if batch.last:
            self._ended_exporters.add(batch.exporter)
            # `run` asks for the verdict as soon as this batch is answered.
            if ended := [a for a in self._registry.attempts if a.job.is_closed and batch.exporter in a.exporters]:
                self._evaluate_jobs(ended, self.cluster_state(now), evicting)
        if state and is_summarised:  # at once: when a whole fleet connects, its first summaries come much later
            state.pack()
        return self._reply_to(batch.exporter, now)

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
            self._recorder.set_readings(brief.exporter, None)
            if brief.answers:
                self._inquiries.take_answers(brief.exporter, brief.answers, self._registry.attempts, now - brief.delay)
            if has_requests:
                self._save_orders.note_requests(self._registry.ranks_of(brief.exporter), now)
        exporters = {brief.exporter for brief in part.nodes}.difference(unknown)
        if not (self._has_orders(now) or self._inquiries.are_any_open(now)):
            exporters &= self._budget.hurried
        usual, replies = self.usual_reply, ((name, self._reply_to(name, now)) for name in exporters)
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
        self._silence_explained_until = now + tuning.SHARE_TAKEOVER_SECONDS

    def tick(self, now: float, evicting: Evicting = NOT_EVICTING) -> None:
        """Evaluate every job and device once."""
        self._budget.set_batch_interval(len(self._registry.exporters), now)
        self._budget.grant_searches(self._registry.attempts, now)
        self._registry.close_replaced(now, self.thresholds.silent_seconds)
        cluster = self.cluster_state(now)
        self._evaluate_jobs(list(self._registry.attempts), cluster, evicting)
        self._evaluate_devices(cluster)
        self._recorder.forget_all_but(self._tracker.ids(), cluster)
        self._traces.collect(self._tracker.ids(), now)
        self._accountant.expire(now)
        self._tracker.expire(self._registry.attempts, now)
        self._registry.forget_ended_runs(now)
        while self._ended_exporters:
            self._registry.hardware.remove_exporter(self._ended_exporters.pop())

    def tick_seconds(self, now: float) -> float:
        """Return the pause before the next tick. It grows with the work that a tick has.

        A long pause is cut or stretched to end when a stall reaches a limit, so that the verdict waits for no tick.
        """
        analyzers = [self._evaluator.analyzer_of(attempt) for attempt in self._registry.attempts]
        silent_seconds, cost = self.thresholds.silent_seconds, 0
        for analyzer in analyzers:
            job = analyzer.job
            unseen = job.world_size - len(job.ranks) + len(job.silent_ranks(now, silent_seconds))
            cost += max(tick_cost(job, analyzer.reads_all_ranks), unseen)
        pause = pause_seconds(cost)
        if pause <= TICK_SECONDS:
            return pause
        limits = (self.thresholds.stall_seconds, self.thresholds.quiet_seconds)
        onsets = (onset for analyzer in analyzers if (onset := analyzer.job.paused_at()) is not None)
        lag, stretch = (
            (_SUMMARY_SECONDS, _HUGE_STRETCH_MULTIPLE)
            if pause > SLOWEST_TICK_SECONDS
            else (_REPORT_SECONDS, _STRETCH_MULTIPLE)
        )
        dues = (onset + limit + lag - now for onset in onsets for limit in limits)
        return min((due for due in dues if 0 < due < stretch * pause), default=pause)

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
        jobs = [attempt.job for attempt in self._registry.attempts if attempt.job.ranks]
        return ClusterState(self._registry.hardware, jobs, now, self.thresholds)

    def cluster_view(self, action_log: ActionLog, now: float, with_all_jobs: bool = False) -> ClusterView:
        """Return a copy of what remediation needs, which another thread may read."""
        return self._view_builder.build(action_log, now, self.thresholds, with_all_jobs)

    def error_of(self, attempt: Attempt | None) -> str | None:
        """Return why the latest analysis of an attempt failed, or with None, that of the devices."""
        if attempt is None:
            return self._device_error
        return self._progress[attempt].error if attempt in self._progress else None

    def _has_orders(self, now: float) -> bool:
        return any(self._stack_requests.values()) or self._save_orders.has_any(now)

    def _reply_to(self, exporter: str, now: float) -> Reply:
        ranks = self._registry.ranks_of(exporter) if self._has_orders(now) else []
        unsent = filter(None, self._stack_requests.values())
        return Reply(
            [requests.pop(view.ring) for requests in unsent for _, view in ranks if view.ring in requests],
            self._save_orders.orders_for(ranks, now) if ranks else [],
            self._budget.batch_seconds_of(exporter),
            self._inquiries.questions_for(exporter, now),
            self._budget.wants_compact_batches,
        )

    def _evaluate_jobs(self, attempts: Sequence[Attempt], cluster: ClusterState, evicting: Evicting) -> None:
        now = cluster.now
        for attempt in attempts:
            job, views = attempt.job, attempt.job.ranks.values()
            job.is_silence_explained = now < self._silence_explained_until
            attempt.close_if_settled(now, cluster.thresholds.settle_seconds)
            if views:
                self._evaluate_job(attempt, cluster, evicting)
                with self._counting_errors("runs"):
                    self._accountant.update(attempt, now, cluster.thresholds)
                self._record_evidence(attempt, cluster)
                self._traces.ask_for(attempt, self._tracker, now)
            if job.is_closed or all(now - view.seen_at > tuning.ABANDON_JOB_SECONDS for view in views):
                self._retire(attempt, now)

    def _evaluate_job(self, attempt: Attempt, cluster: ClusterState, evicting: Evicting) -> None:
        job, now, thresholds = attempt.job, cluster.now, cluster.thresholds
        progress, silent_seconds = self._progress.setdefault(attempt, _AttemptProgress()), thresholds.silent_seconds
        try:
            may_search = self._budget.may_search(attempt, now)
            stall = self._evaluator.evaluate_job(attempt, cluster, may_search, evicting)
            if may_search and (searched := self._evaluator.analyzer_of(attempt).searched):
                self._budget.record_search(attempt, searched)
            self._save_orders.update(attempt, stall, cluster)
            if not (progress.evaluated_at is None or attempt.is_over or job.silent_ranks(now, silent_seconds)):
                self._watched_gpu_seconds += job.world_size * max(0.0, now - progress.evaluated_at)
            progress.evaluated_at, progress.error = now, None
            is_due = now - progress.asked_for_stacks_at >= _ASK_FOR_STACKS_SECONDS
            if is_due and (wanted := stacks_wanted(job, now, thresholds, stall)):
                self._stack_requests[attempt] = {request.ring: request for request in wanted}
                progress.asked_for_stacks_at = now
        except Exception as error:  # one job's odd state must not stop the monitoring of the others
            self._errors["analysis"] += 1
            if progress.error is None:
                log.exception("the analysis of %r failed", job.name)
            progress.error = f"its analysis failed: {type(error).__name__}: {error}"

    def _evaluate_devices(self, cluster: ClusterState) -> None:
        try:
            self._evaluator.evaluate_devices(self._registry.attempts, cluster)
            self._device_error = None
        except Exception as error:
            self._errors["analysis"] += 1
            if self._device_error is None:
                log.exception("the analysis of the devices failed")
            self._device_error = f"the analysis of the devices failed: {type(error).__name__}: {error}"
        self._record_evidence(None, cluster)

    def _record_evidence(self, attempt: Attempt | None, cluster: ClusterState) -> None:
        if failures := self._recorder.record(attempt, cluster, self._tracker, self._evaluator):
            self._errors["exhibits"] += failures

    @contextlib.contextmanager
    def _counting_errors(self, part: str) -> Iterator[None]:
        """Count an error in the block, and log the first. Verdicts must not depend on it."""
        try:
            yield
        except Exception:
            self._errors[part] += 1
            if self._errors[part] == 1:
                log.exception("the detector's part for %s has failed", part)

    def _retire(self, attempt: Attempt, now: float) -> None:
        """Drop an attempt from every part of the pipeline, and close its incidents."""
        self._view_builder.remember(attempt, now, self.thresholds)
        self._evaluator.forget(attempt)
        with self._counting_errors("runs"):
            self._accountant.close(attempt, now, self.thresholds)
        self._inquiries.forget(attempt)
        self._tracker.close(attempt, now)
        self._registry.retire(attempt)
        self._budget.forget(attempt)
        self._save_orders.forget(attempt)
        self._progress.pop(attempt, None)
        self._stack_requests.pop(attempt, None)

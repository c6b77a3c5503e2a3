"""The part of a tick that is done for each job: its analysis, its run's account, its evidence and its orders."""

import contextlib
import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from stallwatch.config.settings import Settings
from stallwatch.protocol.replies import RankOrder, Reply, StackRequest
from stallwatch.ring import SAVES, Stage

from .. import tuning
from ..analysis.stall.detect import stacks_wanted
from ..evidence.inquiries import Inquiries
from ..evidence.recorder import EvidenceRecorder
from ..evidence.trace.collect import IncidentTraces
from ..incidents.evaluator import Evaluator, Evicting
from ..incidents.save_orders import SaveOrders
from ..incidents.tracker import IncidentTracker
from ..remediation.cluster_view_builder import ClusterViewBuilder
from ..remediation.orders import Orders
from ..runs.accountant import RunAccountant
from ..state.attempt import Attempt
from ..state.budget import AnalysisBudget
from ..state.cluster import ClusterState
from ..state.registry import JobRegistry
from ..state.summary import JobPart

_ASK_FOR_STACKS_SECONDS = 1.0

log = logging.getLogger(__name__)


@dataclass
class _AttemptProgress:
    """When an attempt was last evaluated and asked for stacks, and the error of its last evaluation."""

    evaluated_at: float | None = None
    asked_for_stacks_at: float = float("-inf")
    error: str | None = None


class JobMonitor:
    """At each tick, call `evaluate` for an attempt and then, once the tracker has its findings, `follow_up`.

    An error in the analysis of one job is counted and reported, and the other jobs are still analysed.
    """

    def __init__(
        self,
        settings: Settings,
        registry: JobRegistry,
        budget: AnalysisBudget,
        tracker: IncidentTracker,
        recorder: EvidenceRecorder,
    ) -> None:
        self._registry, self._budget, self._tracker, self._recorder = registry, budget, tracker, recorder
        self.evaluator = Evaluator(settings, tracker)
        self.accountant = RunAccountant(tracker)
        self.inquiries = Inquiries()
        self.traces = IncidentTraces(self.inquiries)
        self.view_builder = ClusterViewBuilder(registry, tracker, settings.remediation.strikes)
        self.save_orders = SaveOrders()
        self.orders = Orders()
        """Those of remediation."""
        self.errors: Counter[str] = Counter()
        """How often each part has failed, by the label `part` of the metric."""
        self.watched_gpu_seconds = 0.0
        """The GPU time of all running jobs, counted while every rank was reporting."""
        self._progress: dict[Attempt, _AttemptProgress] = {}
        self._stack_requests: dict[Attempt, dict[str, StackRequest]] = {}

    def evaluate(self, attempt: Attempt, cluster: ClusterState, evicting: Evicting) -> None:
        """Analyse an attempt, and give its findings to the tracker."""
        attempt.close_if_settled(cluster.now, cluster.thresholds.settle_seconds)
        if not attempt.job.ranks:
            return
        progress = self._progress.setdefault(attempt, _AttemptProgress())
        try:
            self._evaluate(attempt, progress, cluster, evicting)
        except Exception as error:  # one job's odd state must not stop the monitoring of the others
            self.errors["analysis"] += 1
            if progress.error is None:
                log.exception("the analysis of %r failed", attempt.job.name)
            progress.error = f"its analysis failed: {type(error).__name__}: {error}"

    def follow_up(self, attempt: Attempt, cluster: ClusterState) -> None:
        """Charge the attempt's incidents and record their evidence. Retire the attempt if it is over."""
        job, now = attempt.job, cluster.now
        if job.ranks:
            with self._counting_errors("runs"):
                self.accountant.update(attempt, now, cluster.thresholds)
            self.record_evidence(attempt, cluster)
            self.traces.ask_for(attempt, self._tracker, now)
        if job.is_closed or all(now - view.seen_at > tuning.ABANDON_JOB_SECONDS for view in job.ranks.values()):
            self.view_builder.remember(attempt, now, cluster.thresholds)
            with self._counting_errors("runs"):
                self.accountant.close(attempt, now, cluster.thresholds)
            self._tracker.close(attempt, now)
            self._forget(attempt)

    def release(self, attempt: Attempt, now: float) -> None:
        """Drop an attempt that another detector continues. Its run and its incidents stay open."""
        with self._counting_errors("runs"):
            self.accountant.release(attempt, now, self._budget.thresholds)
        self._tracker.release(attempt, now)
        self._forget(attempt)

    def record_evidence(self, attempt: Attempt | None, cluster: ClusterState) -> None:
        if failures := self._recorder.record(attempt, cluster, self._tracker, self.evaluator):
            self.errors["exhibits"] += failures

    def error_of(self, attempt: Attempt) -> str | None:
        """Return why the latest analysis of an attempt failed."""
        return self._progress[attempt].error if attempt in self._progress else None

    def may_have_orders_for(self, part: JobPart, now: float) -> bool:
        """Return whether a reply to a node of this part can hold an order, a request or a question."""
        is_holding = any(item.report.saver and item.report.saver.stage == Stage.HOLDING for item in part.alike)
        return is_holding or self._has_orders(now) or self.inquiries.are_any_open(now)

    def reply_to(self, exporter: str, now: float) -> Reply:
        state, has_orders = self._registry.exporters.get(exporter), self._has_orders(now)
        # A rank that waits at its checkpoint always needs an order, and is never in a steady group.
        ranks = [] if state is None else state.ranks() if has_orders else state.loose
        orders: list[RankOrder] = [order for _, view in ranks if (order := self.orders.for_rank(view))]
        requests: list[StackRequest] = []
        if has_orders:
            orders += self.save_orders.orders_for(ranks, now)  # a ring holds one order, so these take precedence
            unsent = filter(None, self._stack_requests.values())
            requests = [own.pop(view.ring) for own in unsent for _, view in ranks if view.ring in own]
        if any(order.verb in SAVES for order in orders):
            self._budget.postpone_searches(now)
        return Reply(
            requests,
            orders,
            self._budget.batch_seconds_of(exporter),
            self.inquiries.questions_for(exporter, now),
            self._budget.wants_compact_batches,
        )

    def _has_orders(self, now: float) -> bool:
        return bool(self.orders.by_ring) or any(self._stack_requests.values()) or self.save_orders.has_any(now)

    def _evaluate(
        self, attempt: Attempt, progress: _AttemptProgress, cluster: ClusterState, evicting: Evicting
    ) -> None:
        job, now, thresholds = attempt.job, cluster.now, cluster.thresholds
        may_search = self._budget.may_search(attempt, now)
        stall = self.evaluator.evaluate_job(attempt, cluster, may_search, evicting)
        if may_search and (searched := self.evaluator.analyzer_of(attempt).searched):
            self._budget.record_search(attempt, searched)
        self.save_orders.update(attempt, stall, cluster)
        if not (progress.evaluated_at is None or attempt.is_over or job.silent_ranks(now, thresholds.silent_seconds)):
            self.watched_gpu_seconds += job.world_size * max(0.0, now - progress.evaluated_at)
        progress.evaluated_at, progress.error = now, None
        is_due = now - progress.asked_for_stacks_at >= _ASK_FOR_STACKS_SECONDS
        if is_due and (wanted := stacks_wanted(job, now, thresholds, stall)):
            self._stack_requests[attempt] = {request.ring: request for request in wanted}
            progress.asked_for_stacks_at = now
            if job.world_size <= tuning.MAX_RANKS_ALL_SEARCHED and not (stall and stall.severity == "page"):
                rings = self._stack_requests[attempt]
                self._budget.hurry_suspects((view.exporter for view in job.ranks.values() if view.ring in rings), now)

    @contextlib.contextmanager
    def _counting_errors(self, part: str) -> Iterator[None]:
        """Count an error in the block, and log the first. Verdicts must not depend on it."""
        try:
            yield
        except Exception:
            self.errors[part] += 1
            if self.errors[part] == 1:
                log.exception("the detector's part for %s has failed", part)

    def _forget(self, attempt: Attempt) -> None:
        self.evaluator.forget(attempt)
        self.inquiries.forget(attempt)
        self._registry.retire(attempt)
        self._budget.forget(attempt)
        self.save_orders.forget(attempt)
        self._progress.pop(attempt, None)
        self._stack_requests.pop(attempt, None)

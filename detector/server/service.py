"""The loops of the active detector: analysis, remediation, saving, delivery and housekeeping."""

import asyncio
import contextlib
import gc
import logging
import time
from collections.abc import Callable

import scipy.sparse.csgraph
import scipy.special  # noqa: F401  # the analysis loads these on first use, which would hold up a tick
from msgspec.structs import replace

from stallwatch.config.settings import Settings
from stallwatch.errors import StallwatchError
from stallwatch.incident import Incident
from stallwatch.protocol.batch import BATCH_SECONDS, Batch, run_of
from stallwatch.protocol.commands import AuditEntry
from stallwatch.protocol.replies import Reply, RunStatus
from stallwatch.protocol.tokens import Principal

from ..incidents.evaluator import NOT_EVICTING
from ..notify.notifier import Notifier
from ..pipeline import Pipeline
from ..remediation.action_log import ActionLog
from ..remediation.clock import SteadyClock
from ..remediation.cluster_view import ClusterView
from ..remediation.controller import RemediationController
from ..remediation.incident_view import ALARM_SECONDS, present_incidents
from ..remediation.orders import orders_of
from ..state import budget
from ..store import (
    FROM_FILES,
    ActionStore,
    Database,
    IncidentStore,
    NodeStore,
    OutboxStore,
    StoredIncident,
    retention,
    revocations,
    status_snapshots,
)
from ..store.runs import RunStore
from ..store.spool import Spool
from ..store.spooler import Spooler, own_leftovers
from ..store.writer import StoreWriter
from .auth.admission import Admission
from .inherited_incidents import InheritedIncidents
from .known_nodes import KnownNodes
from .problems import Problems
from .queries import Queries
from .status import stalls_of
from .summaries import SummaryIntake

_FINAL_ACTION_STEPS = 10
_STATUS_SNAPSHOT_SECONDS = 2.0
_HOUSEKEEPING_SECONDS = 1.0
_GATHER_SECONDS, _SERVE_SECONDS = 0.02, 0.004
_NODES_PER_SECOND = 2048  # that are compared with the stored list
_PRUNE_SECONDS = 600.0
_RECENT_SECONDS = 3600.0

log = logging.getLogger(__name__)


class Service:
    """Runs the pipeline on a clock, and lets the store, remediation and the notifier follow what it finds.

    All methods run on the event loop. The store and the scheduler get other threads, so neither delays a verdict.
    """

    def __init__(
        self,
        settings: Settings,
        database: Database,
        run_id: str | None = None,
        on_verdict: Callable[[Incident], None] = lambda incident: None,
        on_step: Callable[[AuditEntry], None] = lambda entry: None,
        is_leader: Callable[[], bool] = lambda: True,
        revoked_tokens: Callable[[], frozenset[str]] = frozenset,
    ) -> None:
        """With `run_id` this detector serves one `run`, and leaves alone what others keep in the same store."""
        self.settings, self._database, self._run_id = settings, database, run_id
        self._on_verdict, self._on_step, self._revoked_tokens = on_verdict, on_step, revoked_tokens
        owner = run_id or ""
        self.problems = Problems()
        self.pipeline = pipeline = Pipeline(settings)
        self.admission = Admission(settings, pipeline.registry)
        self._clock = SteadyClock(settings.state_directory_if_any)
        self.controller = RemediationController(
            settings, ActionStore(database), owner, None, self._clock.now, is_leader
        )
        self._evicting = NOT_EVICTING
        self._final_view: ClusterView | None = None
        self._acting = asyncio.Lock()
        spool = Spool(database, settings.state_directory_if_any, owner)
        leftovers = own_leftovers(spool, database, owner)
        of_others = self._adopt_open_incidents()
        pipeline.accountant.adopt(RunStore(database).resumable(pipeline.tracker.wall_clock()), time.monotonic())
        self._inherited = InheritedIncidents(database, of_others if run_id else [])
        exporters = pipeline.registry.exporters
        self._nodes = None if run_id else KnownNodes(NodeStore(database), exporters, self.controller.backend)
        self._announced = {incident.id: incident.verdict for incident in self.current()}
        self.notifier = Notifier(
            settings, OutboxStore(database), owner, self.current(), self.controller.action_log, is_leader
        )
        self._writer = StoreWriter(database, pipeline, self.notifier.outbox)
        self._spooler = Spooler(spool, self._writer, pipeline.tracker, self.notifier.outbox, leftovers)
        self.queries = Queries(
            settings,
            database,
            pipeline,
            self.controller,
            self._writer,
            self._clock.now,
            self.current,
            lambda: [*self.problems.messages(), *self.notifier.problems()],
        )
        is_shared = settings.bus is not None and run_id is None
        self.summaries = SummaryIntake(pipeline, self.admission, self.ingest) if is_shared else None
        self._saving: asyncio.Task[None] | None = None
        self._monitoring_tasks: list[asyncio.Task[None]] = []
        self._output_tasks: list[asyncio.Task[None]] = []

    def start(self) -> None:
        monitoring = [self._tick_forever(), self._act_forever(), self._publish_status_forever(), self._prune_forever()]
        monitoring.append(self.queries.live.answer_store_forever())
        if self.summaries is None:
            monitoring.append(self._gather_batches_forever())
        if self._nodes:
            monitoring += [self._follow_nodes_forever(self._nodes), self._publish_revocations_forever()]
        self._monitoring_tasks = [asyncio.create_task(loop) for loop in monitoring]
        output = [self._save_forever(), self._spooler.spool_forever(self._on_spooled), self._spooler.recover_forever()]
        output += [worker.run(self._writer.is_saved, self._save_soon) for worker in self.notifier.workers]
        self._output_tasks = [asyncio.create_task(loop) for loop in output]

    async def stop(self) -> None:
        """Finish the actions under way, deliver what can be delivered, and save."""
        for task in self._monitoring_tasks:
            task.cancel()
        await self._finish()
        self.abandon()
        await self.save()
        self._spooler.spool_now()

    def abandon(self) -> None:
        """Stop at once, because another detector has taken over. What is unsaved is spooled."""
        for task in (*self._monitoring_tasks, *self._output_tasks):
            task.cancel()
        self._spooler.spool_now()

    def admit(self, batch: Batch, principal: Principal, now: float) -> Batch:
        """Return a batch that has come over HTTP as the pipeline may trust it. Raises Refusal."""
        batch = self.admission.admit(batch, principal, now)
        return self.summaries.owners.route(batch, False, now)[0] if self.summaries else batch

    def ingest(self, batch: Batch, delay_seconds: float, now: float, is_summarised: bool = False) -> Reply:
        """Take in a batch, and return the reply with the orders for its ranks."""
        self._inherited.adopt_for(batch.node, self.pipeline.tracker, self.notifier.outbox)
        reply = self.pipeline.ingest(batch, delay_seconds, now, self._evicting, is_summarised)
        if batch.last and batch.exporter == self._run_id:
            self._close(now)
        return reply

    def current(self, run: str | None = None) -> list[Incident]:
        """Return the incidents that are open or were resolved within the hour, with what was done about them."""
        action_log, now = self.controller.action_log, time.time()
        found = present_incidents(self.pipeline.incidents(run), action_log, self._clock.now(), run or self._run_id)
        return [item for item in found if not item.resolved_at or now - item.resolved_at.timestamp() < _RECENT_SECONDS]

    def run_status(self, exporter: str) -> RunStatus:
        """Return what the `run` of this exporter polls for: its incidents and its directives."""
        directives = self.pipeline.monitor.orders.for_run(exporter)
        stalls = stalls_of(self.pipeline.tracker, exporter)
        return replace(stalls, incidents=self.current(run_of(exporter)), directives=directives)

    async def act(self) -> bool:
        """Move every action on by one step, and return whether anything changed."""
        async with self._acting:
            try:
                await self._follow_clock_steps()
                view = self._cluster_view()
                changes = await asyncio.to_thread(self.controller.tick, view)
                orders = orders_of(self.controller.action_log, view, self.settings, self._clock.now())
            except Exception as error:
                self.problems.report("actions", f"no action can be taken: {type(error).__name__}: {error}")
                return False
        self.problems.clear("actions")
        self.pipeline.monitor.orders, self._evicting = orders, orders.evicting
        for change in changes:
            self._on_step(change.entry)
        return bool(changes)

    async def save(self) -> None:
        """Queue the notifications that are due, and write them with their incidents. A failure is only reported."""
        try:
            self.notifier.update(self.current(), self.controller.action_log, self._clock.now())
            await self._writer.save()
            self.problems.clear("store")
        except Exception as error:
            self.problems.report("store", f"{error}; incidents and messages are spooled until it works again")

    def _adopt_open_incidents(self) -> list[StoredIncident]:
        """Continue the stored open incidents that are this detector's, and return the others."""
        reopened = self.controller.action_log.reopenable_incidents(self._clock.now() - ALARM_SECONDS)
        others = []
        for stored in IncidentStore(self._database).still_open(reopened):
            if stored.launch != FROM_FILES and self._run_id in (None, *map(run_of, stored.exporters)):
                self.pipeline.tracker.adopt(stored.incident, stored.launch, stored.exporters, time.monotonic())
            else:
                others.append(stored)
        return others

    async def _tick_forever(self) -> None:
        while True:
            gc.set_threshold(budget.gc_threshold(attempt.job for attempt in self.pipeline.registry.all_attempts))
            try:
                self._tick()
                pause = self.pipeline.tick_seconds(time.monotonic())
                self.problems.clear("analysis")
            except Exception as error:  # if this task ended, the API would go on answering "no incidents"
                self.problems.report("analysis", f"the detector cannot analyse jobs: {type(error).__name__}: {error}")
                pause = budget.SLOWEST_TICK_SECONDS
            await asyncio.sleep(pause)

    def _tick(self) -> None:
        if self.summaries and (missing := self.summaries.check(time.monotonic())):
            self.problems.report("bus", missing)
        else:
            self.problems.clear("bus")
        self.pipeline.tick(time.monotonic(), self._evicting)
        incidents = self.current()
        self.notifier.update(incidents, self.controller.action_log, self._clock.now())
        for incident in reversed(incidents):
            if self._announced.get(incident.id) != incident.verdict:
                self._on_verdict(incident)
        self._announced = {incident.id: incident.verdict for incident in incidents}

    async def _gather_batches_forever(self) -> None:
        """In a large fleet, block the event loop for a moment at a time, so that it takes several batches in a row.

        A process that is woken for each batch finds the CPU's caches cold each time.
        """
        while True:
            if self.pipeline.budget.batch_seconds > BATCH_SECONDS:
                time.sleep(_GATHER_SECONDS)
                await asyncio.sleep(_SERVE_SECONDS)
            else:
                await asyncio.sleep(_HOUSEKEEPING_SECONDS)

    async def _act_forever(self) -> None:
        while True:
            has_changed = await asyncio.shield(self.act())  # a step that has begun is finished and recorded
            pause = budget.pause_seconds([budget.tick_cost(a.job, True) for a in self.pipeline.registry.all_attempts])
            await asyncio.sleep(0.01 if has_changed else pause * (10 if "actions" in self.problems else 1))

    async def _follow_clock_steps(self) -> None:
        """When the wall clock has been set, move the stored times of the actions with it."""
        action_log: ActionLog | None = self.controller.action_log
        if seconds := self._clock.pending_step():
            action_log = await asyncio.to_thread(self.controller.record_clock_step, self._clock, seconds)
        if action_log:
            self.controller.accept_clock_step(self._clock, seconds, action_log)

    def _cluster_view(self) -> ClusterView:
        action_log = self.controller.action_log
        return self._final_view or self.pipeline.cluster_view(action_log, time.monotonic(), bool(self._run_id))

    async def _save_forever(self) -> None:
        while True:
            await self.save()
            await asyncio.sleep(budget.TICK_SECONDS * (2 if "store" in self.problems else 1))

    def _save_soon(self) -> None:
        """Record a delivery at once, because a detector that is killed before that would deliver it again."""
        if "store" not in self.problems and (self._saving is None or self._saving.done()):
            self._saving = asyncio.create_task(self.save())

    def _on_spooled(self, error: OSError | None) -> None:
        if error:
            self.problems.report("spool", f"unsaved incidents cannot be spooled, so a kill would lose them: {error}")
        else:
            self.problems.clear("spool")

    async def _follow_nodes_forever(self, nodes: KnownNodes) -> None:
        while True:
            with contextlib.suppress(StallwatchError):  # `save` reports a database that is down
                revision = self.controller.action_log.revision
                await nodes.update(revision, time.monotonic(), self.pipeline.thresholds.silent_seconds)
            await asyncio.sleep(max(_HOUSEKEEPING_SECONDS, len(self.pipeline.registry.exporters) / _NODES_PER_SECOND))

    async def _publish_revocations_forever(self) -> None:
        published = None
        while True:
            with contextlib.suppress(StallwatchError):
                if (revoked := self._revoked_tokens()) != published:
                    await asyncio.to_thread(revocations.publish, self._database, revoked)
                    published = revoked
            await asyncio.sleep(_HOUSEKEEPING_SECONDS)

    async def _publish_status_forever(self) -> None:
        while True:
            try:
                overview = await self.queries.overview()
                await asyncio.to_thread(status_snapshots.publish, self._database, self._run_id or "", overview)
            except Exception:  # its readers see that it is old, and say so
                self.problems.count("exhibits")
            await asyncio.sleep(_STATUS_SNAPSHOT_SECONDS)

    async def _prune_forever(self) -> None:
        while True:
            try:
                action_log, in_use, now = self.controller.action_log, self.pipeline.tracker.ids(), self._clock.now()
                if await asyncio.to_thread(retention.prune, self._database, action_log, self.settings, now, in_use):
                    async with self._acting:
                        await asyncio.to_thread(self.controller.reload)
            except Exception as error:
                self.problems.count("store")
                log.error("old incidents cannot be deleted: %s", error)
            await asyncio.sleep(_PRUNE_SECONDS)

    def _close(self, now: float) -> None:
        """End the monitoring of this detector's `run`. Remediation still acts on the job's last state."""
        self._final_view = self._cluster_view()
        self.pipeline.close(now, self._evicting)

    async def _finish(self) -> None:
        if self._run_id:
            self._close(time.monotonic())
        self.pipeline.accountant.save_all(time.monotonic(), self.pipeline.thresholds)
        self._spooler.spool_now()  # a scheduler may kill the detector before a database that is down has timed out
        await self.save()
        for _ in range(_FINAL_ACTION_STEPS if self._run_id else 0):
            if not await self.act():
                break
        async with self._acting:
            if self._run_id and self.controller.action_log.live:
                with contextlib.suppress(StallwatchError):  # they expire by themselves
                    await asyncio.to_thread(self.controller.abandon_proposals)
        status_snapshots.withdraw(self._database, self._run_id or "")
        await self.save()
        await self.notifier.flush()

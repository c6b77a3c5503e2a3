"""Answers the API's questions from the running detector's memory and its database."""

import asyncio
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from datetime import datetime

from stallwatch.config.settings import Settings
from stallwatch.incident import Incident
from stallwatch.protocol.batch import run_of
from stallwatch.protocol.blame import Blame
from stallwatch.protocol.charts import IncidentCharts
from stallwatch.protocol.commands import ActionEffects, AuditEntry, Command, CommandResult
from stallwatch.protocol.incident_query import IncidentQuery
from stallwatch.protocol.node_tests import Figure, NodeStanding, NodeTest
from stallwatch.protocol.overview import JobRow, NodeRow, Overview, Status
from stallwatch.protocol.replies import QuestionKind

from ..evidence.snapshot_json import json_pieces
from ..jobs.outline import job_row
from ..pipeline import Pipeline
from ..remediation.commands import execute_command
from ..remediation.controller import RemediationController
from ..remediation.holds import effects_of, incidents_blocking_release, record_of
from ..remediation.incident_view import notices
from ..store import ActionStore, ChartStore, Database, EvidenceStore, IncidentStore, listing
from ..store.node_tests import NodeTestStore, save_node_test
from ..store.run_queries import RunQueries
from ..store.traces import TraceStore, no_trace
from ..store.writer import StoreWriter
from .live_queries import LiveQueries
from .overview import faulty_nodes, node_rows, reporting_nodes, unmonitored_nodes
from .status import monitoring_status

_OLDEST_OVERVIEW_SECONDS = 8.0
_OVERVIEW_SHARE = 0.005  # of the detector's time, however many people watch


@dataclass(frozen=True)
class _CachedRows:
    valid_until: float
    rows: list[JobRow]
    blind_spots: list[str]
    nodes: list[NodeRow]
    marked: tuple[set[str], set[str]]  # the nodes that were faulty, and evicted


class Queries:
    """The back end of the active detector's routes. Call its coroutines on the event loop."""

    def __init__(
        self,
        settings: Settings,
        database: Database,
        pipeline: Pipeline,
        controller: RemediationController,
        writer: StoreWriter,
        clock: Callable[[], float],
        current_incidents: Callable[[], list[Incident]],
        own_problems: Callable[[], list[str]],
    ) -> None:
        """`clock` is remediation's. `own_problems` returns what is failing in the detector itself."""
        self._settings, self._database = settings, database
        self._pipeline, self._controller, self._writer = pipeline, controller, writer
        self._clock, self._current_incidents, self._own_problems = clock, current_incidents, own_problems
        self._actions = ActionStore(database)
        self.live = LiveQueries(pipeline, database)
        self._rows = _CachedRows(float("-inf"), [], [], [], (set(), set()))

    def incidents(self, query: IncidentQuery) -> Iterator[Incident]:
        """Return the matching incidents. The result reads the database, so consume it off the event loop."""
        in_memory = [*(item.incident for item in self._writer.unsaved_incidents()), *self._pipeline.incidents()]
        store, known = IncidentStore(self._database), self._controller.action_log

        def read() -> Iterator[Incident]:
            yield from listing.matching(query, store, self._actions.load(known), self._clock(), in_memory)

        return read()

    async def command(self, command: Command) -> CommandResult:
        named = self.incidents(IncidentQuery(command.subject)) if command.verb in ("approve", "dismiss") else ()
        incidents = await asyncio.to_thread(list[Incident], named)
        still_open = incidents_blocking_release(
            command, self._open_incidents(), self._reporting_nodes(time.monotonic())
        )
        return await asyncio.to_thread(
            execute_command, command, incidents, still_open, self._actions, self._settings, self._clock
        )

    async def blame(self, since: datetime | None) -> list[Blame]:
        return await asyncio.to_thread(lambda: IncidentStore(self._database).blame(since, set(self.dismissed())))

    async def effects(self, incident_id: str) -> ActionEffects:
        action_log = await asyncio.to_thread(self._actions.load, self._controller.action_log)
        return effects_of(incident_id, self._open_incidents(), action_log)

    async def node_record(self, node: str) -> NodeStanding:
        action_log = await asyncio.to_thread(self._actions.load, self._controller.action_log)
        test = await asyncio.to_thread(NodeTestStore(self._database).last, node)
        return record_of(
            node, self._open_incidents(), action_log, node in self._reporting_nodes(time.monotonic()), test
        )

    def past_figures(self, node: str, sender: str) -> list[Figure]:
        return NodeTestStore(self._database).past_figures(node, sender)

    def save_node_test(self, test: NodeTest, sender: str) -> None:
        save_node_test(self._database, test, sender, self._clock())

    async def audit(self, after: int) -> list[AuditEntry]:
        return await asyncio.to_thread(self._actions.audit, after)

    async def charts(self, incident_id: str) -> IncidentCharts:
        unsaved = self._writer.unsaved_charts(incident_id)
        return unsaved.merged_over(await asyncio.to_thread(ChartStore(self._database).load, incident_id))

    async def evidence(self, incident_id: str) -> bytes:
        if snapshot := self._writer.unsaved_snapshot(incident_id):
            return await asyncio.to_thread(b"".join, json_pieces(snapshot))
        return await asyncio.to_thread(EvidenceStore(self._database).load, incident_id)

    def runs(self) -> RunQueries:
        return RunQueries([self._database])

    def dismissed(self) -> Collection[str]:
        return self._actions.load(self._controller.action_log).dismissals

    async def ask_job(self, kind: QuestionKind, job: str) -> bytes:
        return await self.live.answer(kind, job)

    async def incident_trace(self, incident_id: str) -> bytes:
        if body := await asyncio.to_thread(TraceStore(self._database).load, incident_id):
            return body
        raise no_trace(incident_id)

    def status(self, exporter: str | None) -> Status:
        if exporter:  # a job learns nothing of the site
            return monitoring_status(self._pipeline, time.monotonic(), run_of(exporter))
        return self._with_own_problems(monitoring_status(self._pipeline, time.monotonic()))

    async def overview(self) -> Overview:
        registry, thresholds, now = self._pipeline.registry, self._pipeline.thresholds, time.monotonic()
        incidents = [item for item in self._current_incidents() if item.status == "open"]
        marked = (faulty_nodes(incidents), set(self._controller.action_log.nodes_out))
        if now >= self._rows.valid_until or marked != self._rows.marked:
            run_ids = {attempt: state.id for attempt, state in self._pipeline.accountant.running().items()}
            rows = [
                job_row(item, run_ids.get(item, ""), now, thresholds)
                for item in registry.all_attempts
                if item.job.ranks
            ]
            spots = monitoring_status(self._pipeline, now).blind_spots
            is_blind = unmonitored_nodes(registry, now, thresholds.silent_seconds)
            nodes = node_rows(registry, is_blind, *marked, self._reporting_nodes(now))
            valid_seconds = min((time.monotonic() - now) / _OVERVIEW_SHARE, _OLDEST_OVERVIEW_SECONDS)
            self._rows = _CachedRows(now + valid_seconds, rows, spots, nodes, marked)
        status = self._with_own_problems(Status([], self._rows.blind_spots))
        return Overview(self._rows.rows, self._rows.nodes, incidents, status.blind_spots, status.notices)

    def _open_incidents(self) -> list[Incident]:
        return [tracked.incident for tracked in self._pipeline.tracker.open()]

    def _reporting_nodes(self, now: float) -> set[str]:
        return reporting_nodes(self._pipeline.registry, now, self._pipeline.thresholds.silent_seconds)

    def _with_own_problems(self, status: Status) -> Status:
        switched_off = notices(self._controller.action_log, self._clock())
        return Status(status.jobs, [*status.blind_spots, *self._own_problems()], switched_off)

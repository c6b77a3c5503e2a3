"""Writes what has changed to the database."""

import asyncio
import threading
import time
from collections.abc import Mapping
from typing import TypeVar

from stallwatch.errors import StallwatchError
from stallwatch.protocol.charts import IncidentCharts

from ..evidence.snapshot import Snapshot
from ..evidence.trace.collect import JobTrace
from ..notify.outbox import Outbox
from ..notify.records import NotificationThread, ThreadKey
from ..pipeline import Pipeline
from ..runs.accountant import Charge, SavedRun
from . import ChartStore, Database, EvidenceStore, IncidentStore, OutboxStore, StoredIncident, compress_snapshots
from .runs import RunStore
from .traces import TraceStore

_MAX_UNSAVED_TRACES = 32

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class StoreWriter:
    """Holds everything that is not yet in the database, and writes it.

    An incident and the notifications about it are written in one transaction, so a restarted detector finds both or
    neither. Call every method on the event loop.
    """

    def __init__(self, database: Database, pipeline: Pipeline, outbox: Outbox) -> None:
        self._database = database
        self._pipeline, self._outbox = pipeline, outbox
        self._incidents: dict[str, StoredIncident] = {}
        self._threads: dict[ThreadKey, NotificationThread | None] = {}  # None: to be deleted
        self._charts: dict[str, IncidentCharts] = {}
        self._snapshots: dict[str, Snapshot] = {}
        self._traces: dict[str, JobTrace] = {}
        self._runs: dict[str, SavedRun | None] = {}  # None: to be deleted
        self._charges: list[tuple[str, Charge]] = []  # with their incidents
        self._saving = asyncio.Lock()
        # A cancelled save leaves its thread running. Its older state must not overwrite that of the next save.
        self._writing = threading.Lock()
        self._behind_since: float | None = None

    @property
    def behind_since(self) -> float | None:
        """When the oldest save that has not yet succeeded began."""
        return self._behind_since

    def unsaved_incidents(self) -> list[StoredIncident]:
        self._collect()
        return [self._incidents[incident_id] for incident_id in sorted(self._incidents)]

    def unsaved_threads(self) -> list[NotificationThread]:
        self._collect()
        return [thread for key in sorted(self._threads) if (thread := self._threads[key])]

    def unsaved_charts(self, incident_id: str) -> IncidentCharts:
        self._collect()
        return self._charts.get(incident_id, IncidentCharts())

    def unsaved_snapshot(self, incident_id: str) -> Snapshot | None:
        self._collect()
        return self._snapshots.get(incident_id)

    def is_saved(self, key: ThreadKey) -> bool:
        """Return whether the database has the newest state of a notification thread."""
        self._collect()
        return key not in self._threads

    async def save(self) -> None:
        """Write all changes. If that raises StallwatchError, they are kept for the next call."""
        async with self._saving:
            self._collect()
            self._behind_since = self._behind_since or time.monotonic()
            incidents, threads = dict(self._incidents), dict(self._threads)
            charts, snapshots = dict(self._charts), dict(self._snapshots)
            if incidents or threads or charts:
                await asyncio.to_thread(self._write, list(incidents.values()), threads, charts)
            _remove_written(self._incidents, incidents)
            _remove_written(self._threads, threads)
            _remove_written(self._charts, charts)
            if snapshots:  # after those, so that a page does not wait for the snapshot of a large job
                await asyncio.to_thread(self._write_snapshots, snapshots)
                _remove_written(self._snapshots, snapshots)
            if runs := dict(self._runs):
                await self._save_runs(runs)
            await self._save_traces()
            self._behind_since = None

    async def _save_runs(self, runs: dict[str, SavedRun | None]) -> None:
        # They are taken out before the write: if that is cancelled, its thread goes on, and they must not count twice.
        charges, self._charges = [*self._charges, *self._pipeline.accountant.take_stray_charges().items()], []
        try:
            await asyncio.to_thread(self._write_runs, runs, charges)
        except StallwatchError:
            self._charges = charges
            raise
        _remove_written(self._runs, runs)

    async def _save_traces(self) -> None:
        """Write the traces one by one, and give way to new incidents, since a trace can take half a second."""
        while self._traces and not (self._incidents or self._threads):
            name, trace = self._traces.popitem()
            try:
                await asyncio.to_thread(TraceStore(self._database).save, name, trace)
            except StallwatchError:
                self._traces.setdefault(name, trace)
                raise
            self._collect()

    def _collect(self) -> None:
        for tracked in self._pipeline.tracker.take_changes():
            stored = StoredIncident(tracked.incident, tracked.launch[1], sorted(tracked.exporters))
            self._incidents[tracked.incident.id] = stored
        self._threads |= self._outbox.take_changes()
        self._snapshots |= self._pipeline.recorder.take_snapshots()
        self._traces |= self._pipeline.traces.take()
        while len(self._traces) > _MAX_UNSAVED_TRACES:
            del self._traces[next(iter(self._traces))]
        self._runs |= self._pipeline.accountant.take_changes()
        for incident_id, charts in self._pipeline.recorder.take_charts().items():
            self._charts[incident_id] = charts.merged_over(self._charts.get(incident_id, IncidentCharts()))

    def _write(
        self,
        incidents: list[StoredIncident],
        threads: Mapping[ThreadKey, NotificationThread | None],
        charts: Mapping[str, IncidentCharts],
    ) -> None:
        with self._writing, self._database.writing() as connection:
            IncidentStore(self._database).write(connection, incidents)
            OutboxStore(self._database).write(connection, threads)
            ChartStore(self._database).write(connection, charts)

    def _write_runs(self, runs: Mapping[str, SavedRun | None], charges: list[tuple[str, Charge]]) -> None:
        with self._writing, self._database.writing() as connection:
            RunStore(self._database).write(connection, runs)
            for incident_id, charge in charges:
                IncidentStore(self._database).add_cost(
                    connection, incident_id, charge, self._pipeline.tracker.gpu_hour_price
                )

    def _write_snapshots(self, snapshots: Mapping[str, Snapshot]) -> None:
        bodies = compress_snapshots(snapshots)
        with self._database.writing() as connection:
            EvidenceStore(self._database).write(connection, bodies)


def _remove_written(unsaved: dict[_Key, _Value], written: Mapping[_Key, _Value]) -> None:
    """What changed again during the write stays unsaved."""
    for key, value in written.items():
        if unsaved[key] is value:
            del unsaved[key]

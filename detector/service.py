"""Runs the engine on a clock, and keeps the store in step with it."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable

from stallwatch.errors import StallwatchError
from stallwatch.incident import Incident, Status
from stallwatch.messages import Batch, Reply
from stallwatch.settings import Settings

from .engine import Engine
from .store import IncidentStore, StoredIncident

_JUDGE_SECONDS = 0.2

log = logging.getLogger(__name__)


class Service:
    """All methods run on the event loop. Only the store works on other threads, so a slow disk delays no verdict."""

    def __init__(
        self,
        settings: Settings,
        store: IncidentStore,
        run_id: str | None = None,
        on_news: Callable[[Incident], None] = lambda incident: None,
    ) -> None:
        """With `run_id` this detector serves one `run`, and leaves alone what others keep in the same store."""
        self.engine = Engine(settings)
        self.batches: Counter[str] = Counter()
        self._store = store
        self._run_id = run_id
        self._on_news = on_news
        self._told: dict[str, tuple[object, ...]] = {}
        self._problems: dict[str, str] = {}
        for stored in store.still_open():
            if run_id is None or run_id in stored.exporters:
                self.engine.casebook.adopt(stored.incident, stored.launch, stored.exporters, time.monotonic())
                self._told[stored.incident.id] = stored.incident.verdict

    async def judge_forever(self) -> None:
        while True:
            try:
                self._judge()
                self._problems.pop("analysis", None)
            except Exception as error:  # were this task to end, the API would go on answering "no incidents"
                self._note_problem("analysis", f"the detector cannot judge: {type(error).__name__}: {error}")
            await asyncio.sleep(_JUDGE_SECONDS)

    def _judge(self) -> None:
        self.engine.judge(time.monotonic())
        incidents = self.engine.incidents()
        for incident in incidents:
            if self._told.get(incident.id) != incident.verdict:
                self._on_news(incident)
        self._told = {incident.id: incident.verdict for incident in incidents}

    def _note_problem(self, part: str, problem: str) -> None:
        self.engine.errors[part] += 1
        if part not in self._problems:
            log.error("%s", problem)
        self._problems[part] = problem

    async def save_forever(self) -> None:
        while True:
            await self.save()
            await asyncio.sleep(_JUDGE_SECONDS * (10 if "store" in self._problems else 1))

    async def save(self) -> None:
        casebook = self.engine.casebook
        cases = [casebook.cases[incident_id] for incident_id in casebook.unsaved]
        stored = [StoredIncident(case.incident, case.launch[1], sorted(case.exporters)) for case in cases]
        if not stored:
            return
        try:
            await asyncio.to_thread(self._store.save, stored)
        except StallwatchError as error:
            self._note_problem("store", f"{error}; incidents are kept in memory until it works again")
            return
        self._problems.pop("store", None)
        casebook.unsaved -= {
            item.incident.id for case, item in zip(cases, stored, strict=True) if case.incident is item.incident
        }

    def take(self, batch: Batch, delay_seconds: float, now: float) -> Reply:
        reply = self.engine.take(batch, delay_seconds, now)
        if batch.last and batch.exporter == self._run_id:
            self.engine.close_everything(now)
        return reply

    async def finish(self) -> None:
        if self._run_id:  # nobody will look at this job again
            self.engine.close_everything(time.monotonic())
        await self.save()

    async def incidents(self, exporter: str | None, id_prefix: str) -> list[Incident]:
        found = {} if exporter else {i.id: i for i in await asyncio.to_thread(self._store.newest_first, id_prefix)}
        found |= {i.id: i for i in self.engine.incidents(exporter) if i.id.startswith(id_prefix)}
        return sorted(found.values(), key=lambda incident: incident.opened_at, reverse=True)

    def status(self, exporter: str | None) -> Status:
        status = self.engine.status(time.monotonic(), exporter)
        return Status(status.jobs, [*status.blind_spots, *self._problems.values()])

"""Reads and writes incidents."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import msgspec
import sqlalchemy as sa

from stallwatch.incident import Incident

from .database import Database
from .schema import incidents

FROM_FILES = "files"
"""The launch of an incident that `analyze` found. No detector follows such a one, or acts on it."""


@dataclass(frozen=True)
class StoredIncident:
    incident: Incident
    launch: str
    exporters: list[str]


class IncidentStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def write(self, connection: sa.Connection, stored: list[StoredIncident]) -> None:
        for item in stored:
            incident = item.incident
            row = {"job": incident.job or "", "status": incident.status, "opened_at": incident.opened_at}
            row |= {"body": msgspec.to_builtins(incident), "launch": item.launch, "exporters": item.exporters}
            if not connection.execute(incidents.update().where(incidents.c.id == incident.id).values(row)).rowcount:
                connection.execute(incidents.insert().values(id=incident.id, **row))

    def newest_first(self, id_prefix: str = "") -> list[Incident]:
        return [item.incident for item in self._select(incidents.c.id.startswith(id_prefix, autoescape=True))]

    def still_open(self, also: Collection[str] = ()) -> list[StoredIncident]:
        return self._select((incidents.c.status == "open") | incidents.c.id.in_(also))

    def _select(self, condition: Any) -> list[StoredIncident]:
        query = sa.select(incidents).where(condition).order_by(incidents.c.opened_at.desc())
        with self._database.reading() as connection:
            rows = connection.execute(query)
            return [StoredIncident(msgspec.convert(row.body, Incident), row.launch, row.exporters) for row in rows]

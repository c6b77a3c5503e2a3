"""Reads and writes incidents."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

import msgspec
import sqlalchemy as sa

from stallwatch.incident import Cost, Incident, bare_uuid
from stallwatch.protocol.blame import Blame
from stallwatch.protocol.incident_query import IncidentQuery, Position

from ..runs.accountant import Charge
from .database import Database
from .schema import incidents, remediation

FROM_FILES = "files"
"""The launch of an incident that `analyze` found. No detector tracks such an incident, or acts on it."""


@dataclass(frozen=True)
class StoredIncident:
    """An incident, with the launch and the exporters by which a restarted detector finds its job again."""

    incident: Incident
    launch: str
    exporters: list[str]


class IncidentStore:
    """The table `incidents`. It holds verdicts as they were found, without their dismissals and actions."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def write(self, connection: sa.Connection, stored: list[StoredIncident]) -> None:
        for item in stored:
            incident = item.incident
            row: dict[str, object] = {"job": incident.job or "", "status": incident.status}
            row |= {"opened_at": in_utc(incident.opened_at)}
            row |= {"resolved_at": in_utc(incident.resolved_at), "nodes": json.dumps(incident.nodes)}
            row |= {"body": msgspec.to_builtins(incident), "launch": item.launch, "exporters": item.exporters}
            if not connection.execute(incidents.update().where(incidents.c.id == incident.id).values(row)).rowcount:
                connection.execute(incidents.insert().values(id=incident.id, **row))

    def add_cost(self, connection: sa.Connection, incident_id: str, charge: Charge, price: float | None) -> None:
        """Add to the cost of a stored incident that no detector tracks."""
        if body := connection.scalar(sa.select(incidents.c.body).filter_by(id=incident_id)):
            old = msgspec.convert(body, Incident).cost or Cost(0.0, 0.0)
            gpu_hours = max(0.0, old.gpu_hours + charge.gpu_seconds / 3600)
            cost = Cost(gpu_hours, old.gpu_hours_per_hour, charge.has_gpus, None, charge.ranks).priced(price)
            update = incidents.update().filter_by(id=incident_id)
            connection.execute(update.values(body=body | {"cost": msgspec.to_builtins(cost)}))

    def candidates(
        self, query: IncidentQuery, after: Position | None, most: int, reopened: Collection[str]
    ) -> list[Incident]:
        """Return the next incidents, newest first, that may match once their dismissals and actions are applied.

        `reopened` are those that a failed action may show as open.
        """
        column = incidents.c
        is_open = (column.status == "open") | column.id.in_(reopened)
        is_dismissed = column.id.in_(sa.select(remediation.c.id).where(remediation.c.kind == "dismissal"))
        conditions = []
        if query.id:
            conditions.append(column.id.startswith(query.id, autoescape=True))
        text = sa.cast(column.body, sa.Text)
        if query.job is not None:  # the body has the job's other name
            conditions.append((column.job == query.job) | text.contains(json.dumps(query.job), autoescape=True))
        if query.gpu is not None:
            conditions.append(text.icontains(json.dumps(bare_uuid(query.gpu))[1:-1], autoescape=True))
        if query.node is not None:
            conditions.append(column.nodes.contains(json.dumps(query.node), autoescape=True))
        if query.status:
            # With `==`, SQLite would use the index on the status, and then sort nearly all rows for each piece.
            conditions.append(is_open if query.status == "open" else (column.status != "open") | is_dismissed)
        if query.since:
            conditions.append(is_open | (column.resolved_at >= in_utc(query.since)))
        if query.until:
            conditions.append(column.opened_at < in_utc(query.until))
        if after:
            opened_at = in_utc(after[0])
            conditions += [column.opened_at <= opened_at, (column.opened_at < opened_at) | (column.id < after[1])]
        bodies = sa.select(text).where(*conditions)
        with self._database.reading() as connection:
            texts = connection.scalars(bodies.order_by(column.opened_at.desc(), column.id.desc()).limit(most))
            return [msgspec.json.decode(body, type=Incident) for body in texts]

    def blame(self, since: datetime | None, dismissed: Collection[str]) -> list[Blame]:
        """Return the incidents that name a node. With `since`, only those that may have changed since then."""
        column, decode = incidents.c, msgspec.json.Decoder(Blame).decode
        query = sa.select(sa.cast(column.body, sa.Text)).where(column.nodes != "[]")
        if since:
            query = query.where(
                (column.status == "open") | (column.resolved_at >= in_utc(since)) | column.id.in_(dismissed)
            )
        with self._database.reading() as connection:
            found = map(decode, connection.scalars(query))
            return [
                msgspec.structs.replace(item, is_dismissed=True) if item.id in dismissed else item for item in found
            ]

    def named(self, ids: Collection[str]) -> list[StoredIncident]:
        return self._select(incidents.c.id.in_(ids))

    def still_open(self, also: Collection[str] = ()) -> list[StoredIncident]:
        """Return the open incidents, and those whose ids are in `also`, newest first."""
        return self._select((incidents.c.status == "open") | incidents.c.id.in_(also))

    def _select(self, condition: Any) -> list[StoredIncident]:
        query = sa.select(incidents).where(condition).order_by(incidents.c.opened_at.desc())
        with self._database.reading() as connection:
            rows = connection.execute(query)
            return [StoredIncident(msgspec.convert(row.body, Incident), row.launch, row.exporters) for row in rows]


def in_utc(moment: datetime | None) -> datetime | None:
    """Return the time in UTC, since SQLite stores no time zone."""
    return moment and moment.astimezone(timezone.utc)

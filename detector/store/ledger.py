"""Reads and writes remediation's records and the audit log. The number of the last entry is the ledger's revision."""

from typing import Final

import msgspec
import sqlalchemy as sa
from msgspec.structs import replace

from stallwatch.audit import AuditEntry

from ..remediation.ledger import Change, Ledger
from ..remediation.records import Dismissal, Intervention, Pause, Record, Silence, Strike
from .database import Database
from .schema import audit, remediation

_TYPES: Final[dict[str, type[Record]]] = {
    "intervention": Intervention,
    "strike": Strike,
    "dismissal": Dismissal,
    "pause": Pause,
    "silence": Silence,
}
_KINDS: Final = {record_type: kind for kind, record_type in _TYPES.items()}


class LedgerStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def load(self, known: Ledger | None = None) -> Ledger:
        """Reads only what has changed since `known`."""
        known = known or Ledger()
        with self._database.reading() as connection:
            revision = _revision(connection)
            if revision == known.revision:
                return known
            known = known if revision > known.revision else Ledger()  # a backup was restored
            rows = connection.execute(sa.select(remediation).where(remediation.c.revision > known.revision))
            return known.updated(revision, [msgspec.convert(row.body, _TYPES[row.kind]) for row in rows])

    def commit(self, revision: int, changes: list[Change]) -> bool:
        """Writes nothing, and returns False, if the ledger is no longer at `revision`."""
        with self._database.writing() as connection:
            if _revision(connection) != revision:
                return False
            for number, change in enumerate(changes, revision + 1):
                entry, key = change.entry, {"kind": _KINDS[type(change.record)], "id": change.record.id}
                body = msgspec.to_builtins(replace(entry, number=number))
                connection.execute(audit.insert().values(number=number, at=entry.at, body=body))
                connection.execute(remediation.delete().filter_by(**key))
                body = msgspec.to_builtins(change.record)
                connection.execute(remediation.insert().values(**key, revision=number, body=body))
        return True

    def audit(self, after: int = 0) -> list[AuditEntry]:
        query = sa.select(audit.c.body).where(audit.c.number > after).order_by(audit.c.number)
        with self._database.reading() as connection:
            return [msgspec.convert(body, AuditEntry) for body in connection.scalars(query)]


def _revision(connection: sa.Connection) -> int:
    return connection.scalar(sa.select(sa.func.max(audit.c.number))) or 0

"""Reads and writes the raw evidence of each incident's verdict."""

import zlib
from collections.abc import Mapping

import msgspec
import sqlalchemy as sa

from stallwatch.errors import StallwatchError

from ..replay.snapshot import Snapshot
from .database import Database
from .schema import evidence

NO_EVIDENCE = b"null"


def packed(snapshots: Mapping[str, Snapshot]) -> dict[str, bytes]:
    """Apart from writing, since a large job's takes a while and the database must not wait for that."""
    return {name: zlib.compress(msgspec.json.encode(snapshot), 1) for name, snapshot in snapshots.items()}


class EvidenceStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def load(self, incident_id: str) -> bytes:
        """As JSON."""
        with self._database.reading() as connection:
            body = connection.scalar(sa.select(evidence.c.body).filter_by(incident=incident_id))
        try:
            return zlib.decompress(body) if body else NO_EVIDENCE
        except zlib.error as error:
            raise StallwatchError(f"the evidence of incident {incident_id} is damaged: {error}") from None

    def write(self, connection: sa.Connection, bodies: Mapping[str, bytes]) -> None:
        for incident_id, body in bodies.items():
            connection.execute(evidence.delete().filter_by(incident=incident_id))
            connection.execute(evidence.insert().values(incident=incident_id, body=body))

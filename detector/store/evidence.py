"""Reads and writes the raw evidence of each incident's verdict."""

import io
import zlib
from collections.abc import Iterable, Mapping

import sqlalchemy as sa

from stallwatch.errors import StallwatchError

from ..evidence.snapshot import Snapshot
from ..evidence.snapshot_json import json_pieces
from .database import Database
from .schema import evidence

NO_EVIDENCE = b"null"


def compress_snapshots(snapshots: Mapping[str, Snapshot]) -> dict[str, bytes]:
    """Return each snapshot as compressed JSON, for `EvidenceStore.write`.

    Call it outside the transaction: a large job's snapshot takes a while, and the database must not be locked for that
    long.
    """
    return {name: _compressed(json_pieces(snapshot)) for name, snapshot in snapshots.items()}


def _compressed(pieces: Iterable[bytes]) -> bytes:
    packer, body = zlib.compressobj(1), io.BytesIO()
    for piece in pieces:
        body.write(packer.compress(piece))
    body.write(packer.flush())
    return body.getvalue()


class EvidenceStore:
    """The table `evidence`, which holds the snapshot from which each verdict can be replayed."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def load(self, incident_id: str) -> bytes:
        """Return the incident's snapshot as JSON, or `NO_EVIDENCE`."""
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

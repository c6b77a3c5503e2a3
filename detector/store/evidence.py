"""Reads and writes the raw evidence of each incident's verdict."""

import io
import zlib
from collections.abc import Iterable, Iterator, Mapping

import msgspec
import sqlalchemy as sa

from stallwatch.errors import StallwatchError

from ..evidence.snapshot import JobRecord, Snapshot, StepsRecord
from .database import Database
from .schema import evidence

NO_EVIDENCE = b"null"

_ITEMS_PER_PIECE = 256


def compress_snapshots(snapshots: Mapping[str, Snapshot]) -> dict[str, bytes]:
    """Return each snapshot as compressed JSON, for `EvidenceStore.write`.

    Call it outside the transaction: a large job's snapshot takes a while, and the database must not be locked for that
    long.
    """
    return {name: _compressed(_json_pieces(snapshot)) for name, snapshot in snapshots.items()}


def _compressed(pieces: Iterable[bytes]) -> bytes:
    packer, body = zlib.compressobj(1), io.BytesIO()
    for piece in pieces:
        body.write(packer.compress(piece))
    body.write(packer.flush())
    return body.getvalue()


def _json_pieces(value: object) -> Iterator[bytes]:
    """Yield the value's JSON in small pieces.

    A large job's has hundreds of megabytes. Encoding it in one call would hold the GIL, and stall the event loop.
    """
    if isinstance(value, Snapshot | JobRecord | StepsRecord):
        value = msgspec.structs.asdict(value)
    if isinstance(value, dict) and value:
        for place, (key, item) in enumerate(value.items()):
            yield (b"," if place else b"{") + msgspec.json.encode(str(key)) + b":"
            yield from _json_pieces(item)
        yield b"}"
    elif isinstance(value, list) and value:
        count = 1 if isinstance(value[0], dict) else _ITEMS_PER_PIECE  # a step has the times of thousands of channels
        for start in range(0, len(value), count):
            yield (b"," if start else b"[") + msgspec.json.encode(value[start : start + count])[1:-1]
        yield b"]"
    else:
        yield msgspec.json.encode(value)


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

"""Opens the database, keeps its schema current, and reads and writes incidents."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import alembic.command
import msgspec
import sqlalchemy as sa
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

from stallwatch.errors import StallwatchError
from stallwatch.incident import Incident

from .schema import incidents

FILE_NAME = "stallwatch.db"
_BUSY_SECONDS = 10


@dataclass(frozen=True)
class StoredIncident:
    incident: Incident
    launch: str
    exporters: list[str]


class IncidentStore:
    """Every method raises StallwatchError if the database cannot be used."""

    def __init__(self, state_dir: Path) -> None:
        self.path = state_dir / FILE_NAME
        # No write-ahead log: home directories are often on NFS, where it does not work.
        url = sa.URL.create("sqlite", database=str(self.path))
        self._engine = sa.create_engine(url, connect_args={"timeout": _BUSY_SECONDS}, poolclass=sa.NullPool)
        with self._errors():
            state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._migrate()

    def save(self, stored: list[StoredIncident]) -> None:
        with self._errors(), self._engine.begin() as connection:
            for item in stored:
                incident = item.incident
                row = {"job": incident.job or "", "status": incident.status, "opened_at": incident.opened_at}
                row |= {"body": msgspec.to_builtins(incident), "launch": item.launch, "exporters": item.exporters}
                if not connection.execute(incidents.update().where(incidents.c.id == incident.id).values(row)).rowcount:
                    connection.execute(incidents.insert().values(id=incident.id, **row))

    def newest_first(self, id_prefix: str = "") -> list[Incident]:
        return [item.incident for item in self._select(incidents.c.id.startswith(id_prefix, autoescape=True))]

    def still_open(self) -> list[StoredIncident]:
        return self._select(incidents.c.status == "open")

    def _select(self, condition: Any) -> list[StoredIncident]:
        query = sa.select(incidents).where(condition).order_by(incidents.c.opened_at.desc())
        with self._errors(), self._engine.connect() as connection:
            rows = connection.execute(query)
            return [StoredIncident(msgspec.convert(row.body, Incident), row.launch, row.exporters) for row in rows]

    def _migrate(self) -> None:
        config = Config()
        config.set_main_option("script_location", str(Path(__file__).parent / "migrations").replace("%", "%%"))
        known = [script.revision for script in ScriptDirectory.from_config(config).walk_revisions()]
        with self._engine.connect() as connection:
            current = MigrationContext.configure(connection).get_current_revision()
        if current == known[0]:
            return
        if current not in (None, *known):
            raise StallwatchError(f"{self.path} was written by a newer Stallwatch (schema {current}); upgrade this one")
        with self._engine.begin() as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE")  # all or nothing, and one process at a time
            config.attributes["connection"] = connection
            alembic.command.upgrade(config, "head")

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (sa.exc.SQLAlchemyError, OSError, ValueError, msgspec.MsgspecError) as error:
            raise StallwatchError(f"cannot use {self.path}: {getattr(error, 'orig', None) or error}") from error

"""Opens the database and keeps its schema current."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import alembic.command
import msgspec
import sqlalchemy as sa
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

from stallwatch.errors import StallwatchError

FILE_NAME = "stallwatch.db"
_BUSY_SECONDS = 10


class Database:
    """Every method, and every store's, raises StallwatchError if the database cannot be used."""

    def __init__(self, state_dir: Path) -> None:
        self.path = state_dir / FILE_NAME
        # No write-ahead log: home directories are often on NFS, where it does not work.
        url = sa.URL.create("sqlite", database=str(self.path))
        self._engine = sa.create_engine(url, connect_args={"timeout": _BUSY_SECONDS}, poolclass=sa.NullPool)
        with self._errors():
            state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._migrate()

    @contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        with self._errors(), self._engine.connect() as connection:
            connection.exec_driver_sql("BEGIN")  # several queries see one state
            yield connection

    @contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        """All or nothing, and one process at a time."""
        with self._errors(), self._engine.begin() as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

    def _migrate(self) -> None:
        config = Config()
        config.set_main_option("script_location", str(Path(__file__).parent / "migrations").replace("%", "%%"))
        known = [script.revision for script in ScriptDirectory.from_config(config).walk_revisions()]
        with self.reading() as connection:
            current = MigrationContext.configure(connection).get_current_revision()
        if current == known[0]:
            return
        if current not in (None, *known):
            raise StallwatchError(f"{self.path} was written by a newer Stallwatch (schema {current}); upgrade this one")
        with self.writing() as connection:
            config.attributes["connection"] = connection
            alembic.command.upgrade(config, "head")

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (sa.exc.SQLAlchemyError, OSError, ValueError, msgspec.MsgspecError) as error:
            raise StallwatchError(f"cannot use {self.path}: {getattr(error, 'orig', None) or error}") from error

"""Opens the database and keeps its schema current."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import sqlalchemy as sa

from stallwatch.errors import StallwatchError

from .schema import REVISION, metadata

FILE_NAME = "stallwatch.db"
_BUSY_SECONDS = 10

_versions = sa.Table("alembic_version", sa.MetaData(), sa.Column("version_num", sa.String(32), primary_key=True))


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
        with self.reading() as connection:
            if _revision(connection) == REVISION:
                return
        with self.writing() as connection:
            current = _revision(connection)
            if current is None:  # no need for Alembic, whose import would delay every `run`
                metadata.create_all(connection)
                _versions.create(connection, checkfirst=True)
                connection.execute(_versions.insert().values(version_num=REVISION))
            elif current > REVISION:
                raise StallwatchError(
                    f"{self.path} was written by a newer Stallwatch (schema {current}); upgrade this one"
                )
            else:
                importlib.import_module(".migrations.upgrade", __package__).upgrade(connection)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (sa.exc.SQLAlchemyError, OSError, ValueError, msgspec.MsgspecError) as error:
            raise StallwatchError(f"cannot use {self.path}: {getattr(error, 'orig', None) or error}") from error


def _revision(connection: sa.Connection) -> str | None:
    has_table = sa.inspect(connection).has_table(_versions.name)
    return connection.scalar(sa.select(_versions.c.version_num)) if has_table else None

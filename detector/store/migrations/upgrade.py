"""Runs the migrations."""

from pathlib import Path

import alembic.command
import sqlalchemy as sa
from alembic.config import Config


def upgrade(connection: sa.Connection, revision: str = "head") -> None:
    config = Config()
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    config.attributes["connection"] = connection
    alembic.command.upgrade(config, revision)

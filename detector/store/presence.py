"""Whether a detector is using a database. For SQLite that is a lock, which the kernel drops however it ends."""

import contextlib
import fcntl
import os
import zlib
from functools import cache
from pathlib import Path

from .database import Database
from .lease import is_held

_FILE_NAME = "detector.lock"


def announce(database: Database) -> None:
    with contextlib.suppress(OSError):  # a file system without locks
        if database.folder:
            fcntl.flock(os.open(database.folder / _FILE_NAME, os.O_RDWR | os.O_CREAT, 0o600), fcntl.LOCK_SH)


def claim(database: Database, owner: str) -> bool:
    """Takes charge of what `owner` has left in the outbox, unless a living detector has it."""
    try:
        if database.folder:  # else the lease has settled it
            fcntl.lockf(
                _owners_file(database.folder), fcntl.LOCK_EX | fcntl.LOCK_NB, 1, zlib.crc32(owner.encode()) >> 1
            )
    except OSError:
        return False
    return True


@cache
def _owners_file(state_dir: Path) -> int:
    """Never closed, since that would drop all of this process's locks on it."""
    return os.open(state_dir / "outbox.lock", os.O_RDWR | os.O_CREAT, 0o600)


def has_detector(database: Database) -> bool:
    if database.folder is None:
        with database.reading() as connection:
            return is_held(connection)
    try:
        with (database.folder / _FILE_NAME).open("r+") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False

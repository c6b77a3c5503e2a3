"""Whether a detector is using a state directory. The kernel drops its lock however it ends."""

import contextlib
import fcntl
import os
import zlib
from functools import cache
from pathlib import Path

_FILE_NAME = "detector.lock"


def announce(state_dir: Path) -> None:
    with contextlib.suppress(OSError):  # a file system without locks
        fcntl.flock(os.open(state_dir / _FILE_NAME, os.O_RDWR | os.O_CREAT, 0o600), fcntl.LOCK_SH)


def claim(state_dir: Path, owner: str) -> bool:
    """Takes charge of what `owner` has left in the outbox, unless a living detector has it."""
    try:
        fcntl.lockf(_owners_file(state_dir), fcntl.LOCK_EX | fcntl.LOCK_NB, 1, zlib.crc32(owner.encode()) >> 1)
    except OSError:
        return False
    return True


@cache
def _owners_file(state_dir: Path) -> int:
    """Never closed, since that would drop all of this process's locks on it."""
    return os.open(state_dir / "outbox.lock", os.O_RDWR | os.O_CREAT, 0o600)


def has_detector(state_dir: Path) -> bool:
    try:
        with (state_dir / _FILE_NAME).open("r+") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False

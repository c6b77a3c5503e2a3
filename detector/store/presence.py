"""Whether a detector is using a state directory. The kernel drops its lock however it ends."""

import contextlib
import fcntl
import os
from pathlib import Path

_FILE_NAME = "detector.lock"


def announce(state_dir: Path) -> None:
    with contextlib.suppress(OSError):  # a file system without locks
        fcntl.flock(os.open(state_dir / _FILE_NAME, os.O_RDWR | os.O_CREAT, 0o600), fcntl.LOCK_SH)


def has_detector(state_dir: Path) -> bool:
    try:
        with (state_dir / _FILE_NAME).open("r+") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False

"""Lets a user's commands find the token of a detector that this user runs on this machine.

The detector leaves its token in a file that is named after its address, and locks that while it runs. So the token
is never sent to another user's server, even if that has taken the port of a detector that has ended.
"""

import atexit
import contextlib
import fcntl
import glob
import os
import socket
from pathlib import Path

from stallwatch.config.settings import Settings
from stallwatch.process.listen import is_loopback
from stallwatch.process.state_files import write_private


def offer(settings: Settings, listener: socket.socket, token: str) -> None:
    """Leave the token of a detector that listens on loopback for this user's commands, until the process ends."""
    for path in _paths(settings, *listener.getsockname()[:2]):
        with contextlib.suppress(OSError):  # the token can still be given by hand
            write_private(path, token.encode())
            fcntl.flock(os.open(path, os.O_RDWR), fcntl.LOCK_EX)
            atexit.register(path.unlink, missing_ok=True)


def find(settings: Settings, host: str, port: int | None) -> str | None:
    """Return the token of this user's detector at that address, if one is running."""
    for path in _paths(settings, "127.0.0.1" if host == "localhost" else host, port) if is_loopback(host) else ():
        with contextlib.suppress(OSError, UnicodeError):
            if _is_locked(path):
                return path.read_text()
    return None


def find_for_bus(settings: Settings, hosts: list[str]) -> str | None:
    """Return the token of a detector that this user runs on this machine, if the bus is there too.

    A message on the bus holds no token, so it does no harm if that detector is on another bus.
    """
    folders = [path.parent for path in _paths(settings, "", None)] if all(map(is_loopback, hosts)) else []
    for path in (path for folder in folders for path in sorted(folder.glob(f"{glob.escape(socket.gethostname())}@*"))):
        with contextlib.suppress(OSError, UnicodeError):
            if _is_locked(path):
                return path.read_text()
    return None


def _paths(settings: Settings, host: str, port: int | None) -> list[Path]:
    """Return where the token file may be. A command with `--detector` knows only the default state directory."""
    folders = (item.state_directory_if_any for item in (settings, settings.model_copy(update={"state_dir": None})))
    return [
        folder / "detectors" / f"{socket.gethostname()}@{host}:{port}" for folder in dict.fromkeys(folders) if folder
    ]


def _is_locked(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False

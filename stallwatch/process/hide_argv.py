"""Keeps secrets that were given as flags out of `ps`."""

import contextlib
import ctypes
from pathlib import Path

_FIRST_ARGUMENT_FIELD = 45  # of /proc/PID/stat, counted after the program's name


def hide_secret_flags() -> None:
    """Overwrite the values of secret flags in the memory that `ps` reads.

    `sys.argv` is a copy, and keeps them. The job's own command, after `--`, is left as it is.
    """
    with contextlib.suppress(OSError, ValueError, IndexError):
        start = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[_FIRST_ARGUMENT_FIELD])
        offset, previous = 0, b""
        for word in Path("/proc/self/cmdline").read_bytes().split(b"\0") if start else ():
            if word == b"--":
                return
            flag, _, value = word.partition(b"=") if word.startswith(b"--") else (previous, b"", word)
            if _is_secret(flag, value):
                ctypes.memset(start + offset + len(word) - len(value), ord("*"), len(value))
            offset, previous = offset + len(word) + 1, b"" if b"=" in word else word


def _is_secret(flag: bytes, value: bytes) -> bool:
    return flag in (b"--webhook", b"--database") or (flag in (b"--detector", b"--bus") and b"@" in value)

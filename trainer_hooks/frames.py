"""Tells the user's code from libraries, in stacks and tracebacks."""

import gc
import operator
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from types import FrameType, TracebackType

import torch

from .ring_writer import RingWriter

_MAX_DEPTH = 200


def _folder(path: str) -> str:
    return os.path.join(os.path.dirname(os.path.abspath(path)), "")


HOOKS_ROOT = _folder(__file__)
STDLIB_ROOT = _folder(os.__file__)
_PLUMBING = (HOOKS_ROOT, _folder(torch.__file__), "<")


def library_roots() -> list[str]:
    installed = [*sysconfig.get_paths().values(), site.getusersitepackages()]
    installed = [path for path in (*installed, *sys.path) if path.endswith(("site-packages", "dist-packages"))]
    return sorted({STDLIB_ROOT, *_PLUMBING, *(os.path.join(path, "") for path in installed)})


def user_roots() -> list[str]:
    """The script is the user's, wherever it is installed."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    return ["<string>", "<stdin>", *([script] if script else [])]


class Locator:
    def __init__(self, ring: RingWriter) -> None:
        self._ring = ring
        self._libraries = tuple(library_roots())
        self._users = tuple(user_roots())
        self._is_users: dict[str, bool] = {}
        self._sites: dict[tuple[str, int], int] = {}

    def is_users(self, file: str) -> bool:
        verdict = self._is_users.get(file)
        if verdict is None:
            generated = "/torchinductor_" in file
            verdict = file.startswith(self._users) or not (file.startswith(self._libraries) or generated)
            self._is_users[file] = verdict
        return verdict

    def site(self, frame: FrameType | None) -> int:
        """The id of the innermost line of the user's code; 0 if the stack has none."""
        known = self._is_users
        while frame is not None:
            file = frame.f_code.co_filename
            verdict = known.get(file)
            if verdict or (verdict is None and self.is_users(file)):
                key = (file, frame.f_lineno)
                site_id = self._sites.get(key)
                if site_id is None:
                    site_id = self._sites[key] = self._ring.text(_location(*key))
                return site_id
            frame = frame.f_back
        return 0

    def raised_at(self, traceback: TracebackType | None) -> str | None:
        location = None
        while traceback:
            if self.is_users(file := traceback.tb_frame.f_code.co_filename):
                location = _location(file, traceback.tb_lineno)
            traceback = traceback.tb_next
        return location


def _location(file: str, line: int | None) -> str:
    return f"{os.path.basename(file)}:{line or 0}"


def walk(frame: FrameType | None) -> Iterator[tuple[str, int, str]]:
    """File, line and function, innermost first."""
    for _ in range(_MAX_DEPTH):
        if frame is None:
            return
        yield frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name
        frame = frame.f_back


def thread_frames() -> dict[int, FrameType]:
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        return {}  # without the GIL, reading another thread's frames can crash the process
    if sys.version_info[:2] != (3, 11) or not gc.isenabled():
        return sys._current_frames()
    # On 3.11 a collection inside this call can deadlock (CPython issue 106883). Going through `map` runs
    # no bytecode between the four calls, so no other thread ever sees the collector off.
    calls = (gc.isenabled, gc.disable, sys._current_frames, gc.enable)
    was_enabled, _, frames, _ = map(operator.methodcaller("__call__"), calls)
    if not was_enabled:
        gc.disable()
    return dict(frames)

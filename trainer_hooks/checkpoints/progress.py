"""Tells the exporter, through the ring, how far the job has come and what it has saved."""

import contextlib
import sys
import threading
import time
from typing import Any

from ..guard import state


class Progress:
    def __init__(self) -> None:
        self._facts: dict[str, Any] = {}
        self._lock = threading.Lock()
        self._ring: object = None

    def step(self, done: int) -> None:
        ring = state.ring
        if ring is not None:
            ring.progress(done)
            if ring is not self._ring:
                self.tell()

    def tell(self, **facts: Any) -> None:
        with self._lock:
            self._facts |= facts
            self._ring = ring = state.ring
            if ring is not None:
                ring.saver(self._facts)

    def has_checkpoint(self, step: int) -> None:
        """One that the job has just loaded, or written by itself."""
        self.tell(saved_step=step, saved_at=time.monotonic(), problem="")

    def saved(self, step: int, taken_at: float) -> None:
        self.tell(saved_step=step, saved_at=taken_at, save_seconds=time.monotonic() - taken_at, problem="")

    def failed(self, step: int, reason: str, is_speaker: bool) -> None:
        self.tell(problem=f"the save at step {step} failed: {reason}")
        if is_speaker:
            say(f"warning: the save at step {step} failed, and training goes on: {reason}")


def say(message: str) -> None:
    """Not through `warnings`, which a job may turn into exceptions."""
    with contextlib.suppress(Exception):
        sys.stderr.write(f"stallwatch: {message}\n")
        sys.stderr.flush()

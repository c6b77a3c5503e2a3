"""What a collector is, and the thread that runs it."""

import logging
import threading
import time
from collections.abc import Callable

SAMPLE_SECONDS = 1.0
STALE_SECONDS = 5.0

log = logging.getLogger(__name__)


class CannotCollect(Exception):
    """The source is there and cannot be read. The message is shown as a blind spot."""


class Collector:
    name: str
    period_seconds = SAMPLE_SECONDS

    def collect(self) -> None:
        """Take one sample. Raises CannotCollect. To find no such hardware is a success."""
        raise NotImplementedError

    def blind_spots(self) -> list[str]:
        return []

    def close(self) -> None:
        """Let go of the source."""


class Sampler:
    def __init__(self, collector: Collector, after_each: Callable[[], None]) -> None:
        self.collector = collector
        self.listeners = [after_each]
        self.rounds = 0
        self.duration_seconds: float | None = None
        self.succeeded_at: float | None = None
        self._problem: str | None = None
        self._began_at: float | None = None
        self._changed = threading.Condition()
        self._wanted = 0
        self._is_stopping = False
        self._thread = threading.Thread(target=self._run, name=collector.name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def problem(self, now: float) -> str | None:
        began_at = self._began_at
        if began_at is not None and now - began_at > STALE_SECONDS:
            return f"the {self.collector.name} collector is stuck"
        return self._problem

    def hurry(self) -> int:
        """Asks for a sample that begins after this call. Returns the round to wait for."""
        with self._changed:
            self._wanted = self.rounds + 1 + (self._began_at is not None)
            self._changed.notify_all()
            return self._wanted

    def wait_for(self, round_number: int, deadline: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.rounds >= round_number, deadline - time.monotonic())

    def stop(self) -> None:
        with self._changed:
            self._is_stopping = True
            self._changed.notify_all()

    def join(self, deadline: float) -> None:
        self._thread.join(max(0.0, deadline - time.monotonic()))

    def _run(self) -> None:
        while not self._is_stopping:
            self._began_at = began_at = time.monotonic()
            self._collect()
            with self._changed:
                self.duration_seconds, self._began_at = time.monotonic() - began_at, None
                self.rounds += 1
                self._changed.notify_all()
                pause = max(0.05, began_at + self.collector.period_seconds - time.monotonic())
                self._changed.wait_for(lambda: self._is_stopping or self.rounds < self._wanted, pause)
        self.collector.close()

    def _collect(self) -> None:
        try:
            try:
                self.collector.collect()
                problem, self.succeeded_at = None, time.monotonic()
            except CannotCollect as error:
                problem = str(error)
            for listener in self.listeners:
                listener()
            self._problem = problem
        except Exception as error:  # our own bug is a blind spot, and never evidence against a device
            problem = f"the {self.collector.name} collector failed: {type(error).__name__}: {error}"
            if problem != self._problem:
                log.exception("the %s collector failed", self.collector.name)
            self._problem = problem

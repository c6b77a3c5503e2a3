"""The exporter's loop: read the rings, make a batch, pass on the detector's requests."""

import itertools
import secrets
import threading
import time

import msgspec

from stallwatch.messages import BATCH_VERSION, Batch

from .ranks import Ranks
from .sender import Sender

_BATCH_SECONDS = 0.5
_EMPTY_BATCH_SECONDS = 2.0
_DISCOVERY_SECONDS = 0.125  # short, so that a rank that dies at once is still seen dying
_AFTER_DEATH_SECONDS = 0.1  # the deaths that follow one are timed before any work is done on it
_FLUSH_SECONDS = 15.0


class Exporter:
    def __init__(self, name: str, node: str, ranks: Ranks, sender: Sender | None) -> None:
        self.lock = threading.Lock()
        self.stopping = False
        self._name = name
        self._node = node
        self._ranks = ranks
        self._sender = sender
        self._life = secrets.token_hex(4)
        self._numbers = itertools.count(1)

    def run(self) -> None:
        reported_at, due = 0.0, 0.0
        while not self.stopping:
            now = time.monotonic()
            with self.lock:
                self._ranks.discover(now)
                while self._sender and self._sender.stack_requests:
                    self._ranks.request_stacks(self._sender.stack_requests.popleft())
            if self._ranks.watched:
                due = min(due, reported_at + _BATCH_SECONDS)
            if now >= due:
                self.report()
                reported_at, due = now, now + (_BATCH_SECONDS if self._ranks.watched else _EMPTY_BATCH_SECONDS)
            if self._ranks.wait(min(due - time.monotonic(), _DISCOVERY_SECONDS)):
                due = min(time.monotonic() + _AFTER_DEATH_SECONDS, reported_at + 2 * _BATCH_SECONDS)

    def report(self, last: bool = False) -> None:
        with self.lock:
            taken_at = time.monotonic()
            reports = self._ranks.reports(taken_at)
        if self._sender:
            number, blind_spots = next(self._numbers), self._ranks.blind_spots()
            batch = Batch(BATCH_VERSION, self._name, self._node, self._life, number, reports, blind_spots, last)
            self._sender.send(msgspec.msgpack.encode(batch), taken_at)

    def finish(self, last: bool) -> None:
        self._ranks.discover(time.monotonic())
        self.report(last)
        if self._sender and (self._ranks.watched or self._sender.detector_is_up):
            self._sender.flush(_FLUSH_SECONDS)
        self._ranks.remove_ended()

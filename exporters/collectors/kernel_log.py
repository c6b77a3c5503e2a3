"""Follows /dev/kmsg, or a file of kernel lines. What was logged before it began is history, and raises nothing."""

import contextlib
import errno
import hashlib
import json
import os
import stat
import threading
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from stallwatch.devices.kernel_lines import KernelEvent, KernelLines
from stallwatch.devices.node_health import NodeHealth

from .base import CannotCollect, Collector
from .sysfs import read_text
from .tail import Tail

_RECORD_BYTES = 16384
_MAX_RECORDS = 200_000  # in one look
_HISTORY_BYTES = 8 << 20
_SAVE_SECONDS = 300.0
_BOOKMARK_SECONDS = 3600.0  # after a longer absence, the GPUs may well have been reset
_LOSS_SECONDS = 600.0


def boot_id() -> str:
    return read_text("/proc/sys/kernel/random/boot_id")


class KernelLog(Collector):
    name = "kernel_log"
    period_seconds = 0.5

    def __init__(self, health: NodeHealth, lock: threading.Lock, path: Path, bookmarks: Path | None) -> None:
        """With a folder for `bookmarks`, what was logged during a restart is not missed."""
        self.history: deque[KernelEvent] = deque(maxlen=4096)
        self.is_device = False
        self._health = health
        self._lock = lock
        self._path = path
        self._lines = KernelLines()
        self._device: int | None = None
        self._tail: Tail | None = None
        self._position = 0  # past the last record's number, or in bytes
        self._old_until: float | None = None  # the position up to which lines are history
        self._was_missing = False
        self._lost_at = float("-inf")
        digest = hashlib.sha256(os.fsencode(path.absolute())).hexdigest()[:12]
        self._bookmark = bookmarks and bookmarks / f"kernel-log-{digest}.json"
        self._saved_at = float("-inf")

    def collect(self) -> None:
        try:
            if self._device is None and self._tail is None:
                self._open()
            events = [(self._position, event) for line in self._read() if (event := self._lines.parse(line))]
        except OSError as error:
            self._was_missing |= error.errno == errno.ENOENT and self._old_until is None
            raise CannotCollect(f"the kernel log {self._path} cannot be read: {error.strerror}") from None
        old_until, self._old_until, now = self._old_until or 0, 0, time.monotonic()
        with self._lock:
            for position, event in events:
                if position <= old_until:
                    self.history.append(event)
                else:
                    self._health.take_event(event, now)
        if events or now - self._saved_at > _SAVE_SECONDS:
            self._save()

    def blind_spots(self) -> list[str]:
        is_recent = time.monotonic() - self._lost_at < _LOSS_SECONDS
        return ["kernel lines were overwritten before they were read"] if is_recent else []

    def close(self) -> None:
        self._save()

    def _open(self) -> None:
        descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        status = os.fstat(descriptor)
        self.is_device = stat.S_ISCHR(status.st_mode)
        if self.is_device:
            self._device = descriptor
        else:
            self._tail = Tail(descriptor, max(0, status.st_size - _HISTORY_BYTES), _HISTORY_BYTES)
        is_all_new = self._was_missing or stat.S_ISFIFO(status.st_mode) or self._old_until is not None
        self._old_until = 0 if is_all_new else self._bookmarked()

    def _read(self) -> Iterator[str]:
        if self._tail:
            for position, line in self._tail.lines():
                self._position = position
                yield line.decode(errors="replace")
            if self._tail.is_replaced_at(self._path):
                self._tail.close()
                self._tail = None
            return
        assert self._device is not None
        for _ in range(_MAX_RECORDS):
            try:
                record = os.read(self._device, _RECORD_BYTES).partition(b"\n")[0]
            except BrokenPipeError:
                self._lost_at = time.monotonic()
                continue
            except BlockingIOError:
                return
            fields = record.split(b",", 2)
            if len(fields) < 3 or not fields[1].isdigit():
                raise OSError(errno.EINVAL, "it does not give kernel records")
            self._position = int(fields[1]) + 1
            yield record.decode(errors="replace")

    def _source(self) -> list[object]:
        return [boot_id(), self._tail and self._tail.fingerprint()]

    def _bookmarked(self) -> float:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            if self._bookmark and time.time() - self._bookmark.stat().st_mtime < _BOOKMARK_SECONDS:
                saved = json.loads(self._bookmark.read_text())
                if saved["source"] == self._source() and (not self._tail or saved["position"] <= self._tail.size()):
                    return float(saved["position"])
        return float("inf")

    def _save(self) -> None:
        self._saved_at = time.monotonic()
        if self._bookmark and (self._tail or self._device is not None):
            with contextlib.suppress(OSError):  # without a bookmark, the next start takes everything for history
                self._bookmark.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                draft = self._bookmark.with_suffix(f".{os.getpid()}")
                draft.write_text(json.dumps({"source": self._source(), "position": self._position}))
                draft.replace(self._bookmark)

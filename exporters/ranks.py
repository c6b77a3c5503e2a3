"""All the rings in one folder: finds them, reads them, and removes them when their ranks are gone."""

import contextlib
import os
import re
import select
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from stallwatch import ring
from stallwatch.messages import RankOrder, RankReport, StackRequest

from .collectors.rank_source import LocalRank
from .ring_reader import BadRing, RingReader
from .watched_rank import WatchedRank

_RING_NAME = re.compile(re.escape(ring.PREFIX) + r"[\w.-]{1,64}" + re.escape(ring.SUFFIX), re.ASCII)
_LINGER_SECONDS = 10.0
_MAX_RINGS = 256

_check = msgspec.msgpack.Decoder(RankReport).decode


class Ranks:
    def __init__(self, directory: Path, node: str, tidy: bool = True, save_on_signal: bool = False) -> None:
        """Without `tidy` no file is removed, so another exporter may be reading the same folder."""
        self.watched: dict[str, WatchedRank] = {}
        self.latest: dict[str, RankReport] = {}
        self.skipped_rings: Counter[str] = Counter()
        self.lost_records: Counter[str] = Counter()
        self._local: list[LocalRank] = []
        self._directory = directory
        self._node = node
        self._tidy = tidy
        self._save_on_signal = save_on_signal
        self._skipped: dict[str, str] = {}
        self._folder_problem: str | None = None
        self._listed_at: tuple[int, float] = (0, 0.0)
        self._stack_workers = ThreadPoolExecutor(2, thread_name_prefix="stacks")

    def wait(self, seconds: float) -> bool:
        """Sleeps, but wakes for a rank's death. Returns whether there was one."""
        poller = select.poll()
        by_pidfd = {}
        for rank in self.watched.values():
            if rank.process and rank.process.pidfd is not None:
                by_pidfd[rank.process.pidfd] = rank
                poller.register(rank.process.pidfd, select.POLLIN)
        ended = poller.poll(max(seconds, 0.0) * 1000)
        now = time.monotonic()
        for pidfd, _ in ended:
            by_pidfd[pidfd].note_if_gone(now)
        return bool(ended)

    def discover(self, now: float) -> None:
        try:
            changed_at = self._directory.stat().st_mtime_ns
            if changed_at == self._listed_at[0] and now - self._listed_at[1] < 2:
                return
            self._listed_at = (changed_at, now)
            names = {name for name in os.listdir(self._directory) if _RING_NAME.fullmatch(name)}
            self._folder_problem = None
        except OSError as error:
            self._folder_problem = f"{self._directory} cannot be read: {error.strerror}"
            return
        self._skipped = {name: reason for name, reason in self._skipped.items() if name in names}
        for name in names - self.watched.keys() - self._skipped.keys():
            if len(self.watched) >= _MAX_RINGS:
                self._folder_problem = f"{self._directory} holds more than {_MAX_RINGS} rings; the rest are not read"
                return
            try:
                self._open(name, now)
            except BadRing as bad:
                self._skip(name, bad.reason)

    def reports(self, now: float) -> list[RankReport]:
        """`now` is from before the rings are read, so that a delay of our own never looks like a rank's."""
        cancelled_at, restarted_at = self._cancellation()
        failures = {}
        for name, rank in self.watched.items():
            try:
                rank.read(now)
            except Exception as error:  # whatever is in one user's ring, the others are still read
                failures[name] = error.reason if isinstance(error, BadRing) else "torn"
        reports = {}
        for name in self.watched.keys() - failures.keys():
            rank = self.watched[name]
            ended_at = cancelled_at if rank.reader.created_at < restarted_at else None
            try:
                # The detector would refuse the whole batch for one bad value.
                reports[name] = _check(msgspec.msgpack.encode(rank.report(now, ended_at)))
            except Exception:
                failures[name] = "torn"
        self.latest = reports
        readers = {name: self.watched[name].reader for name in reports}
        self._local = [LocalRank(reports[name], reader.owner, reader.notes.nccl) for name, reader in readers.items()]
        for name, reason in failures.items():
            self.watched.pop(name).close()
            self._skip(name, reason)
        self._let_go(now)
        return list(reports.values())

    def local(self) -> list[LocalRank]:
        """As last reported. Any thread may call it."""
        return self._local

    def blind_spots(self) -> list[str]:
        reasons = Counter(reason for reason in self._skipped.values() if reason != "stale")
        spots = [f"{count} skipped ring file(s): {reason}" for reason, count in sorted(reasons.items())]
        return [*spots, *([self._folder_problem] if self._folder_problem else [])]

    def request_stacks(self, request: StackRequest) -> None:
        if rank := self.watched.get(f"{ring.PREFIX}{request.ring}{ring.SUFFIX}"):
            rank.request_stacks(request.may_signal, self._stack_workers)

    def relay(self, order: RankOrder) -> None:
        if rank := self.watched.get(f"{ring.PREFIX}{order.ring}{ring.SUFFIX}"):
            with contextlib.suppress(OSError):  # to the job this is a rank that did not hear, which it survives
                rank.reader.give(ring.Order(order.request, order.verb, order.seconds))

    def _open(self, name: str, now: float) -> None:
        reader = RingReader(self._directory / name, self.lost_records)
        if reader.holder() is None and abs(now - reader.pulse().time) > ring.STALE_SECONDS:
            reader.close()
            self._remove(name)
            raise BadRing("stale")
        self.watched[name] = WatchedRank(reader, self._node, self._save_on_signal)

    def _skip(self, name: str, reason: str) -> None:
        self._skipped[name] = reason
        self.skipped_rings[reason] += 1

    def _let_go(self, now: float) -> None:
        """An ended rank is reported while others of its launch live, since they may come to wait for it."""
        live = [report for report in self.latest.values() if report.ending is None or report.ending.gone_age is None]
        for name, rank in list(self.watched.items()):
            if rank.gone_at is None:
                continue
            mine = self.latest[name].identity
            peers = [
                report.identity.rank
                for report in live
                if (report.identity.job, report.identity.launch) == (mine.job, mine.launch)
            ]
            if now - rank.gone_at > _LINGER_SECONDS and (not peers or mine.rank in peers):
                self.watched.pop(name).close()
                self._skipped[name] = "stale"  # in case it cannot be removed
                self._remove(name)

    def remove_ended(self) -> None:
        for name, rank in self.watched.items():
            if rank.gone_at is not None:
                self._remove(name)

    def _remove(self, name: str) -> None:
        if self._tidy:
            with contextlib.suppress(OSError):
                (self._directory / name).unlink()

    def _cancellation(self) -> tuple[float | None, float]:
        """When the job was ended on purpose, and when it was then started again."""
        if self._directory != Path(ring.DEFAULT_DIRECTORY):  # anyone could make the file there
            with contextlib.suppress(OSError, ValueError):
                cancelled_at, _, restarted_at = os.readlink(self._directory / ring.CANCELLED_FILE).partition(":")
                return float(cancelled_at), float(restarted_at or "inf")
        return None, 0.0

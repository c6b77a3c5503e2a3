"""Finds the rings on this node, reports their ranks, and removes them when the ranks are gone."""

import contextlib
import select
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from stallwatch import ring
from stallwatch.protocol.batch import BATCH_LIMIT_BYTES, MAX_RINGS, RankReport
from stallwatch.protocol.replies import Question, RankOrder, StackRequest
from stallwatch.text import format

from ..collectors.local_rank import LocalRank
from .answers import Answers
from .containers import ContainerScanner
from .rank import WatchedRank
from .ring_dir import RingDirectory
from .ring_reader import BadRing, RingReader

_LINGER_SECONDS = 10.0  # a rank is still reported for at least this long after its process has gone
_RINGS_PER_USER = 128
_REPORTS_BYTES = BATCH_LIMIT_BYTES * 3 // 4
_SKIP_EXPLANATIONS = {
    "foreign": "not a file that Stallwatch wrote",
    "truncated": "the file is cut short",
    "torn": "the contents are damaged",
    "version": "written by hooks of another version; upgrade the exporter",
    "unreadable": "run the exporter as the job's user or as root",
}

_validate = msgspec.msgpack.Decoder(RankReport).decode


class RankMonitor:
    """All the ranks that one exporter watches. Only `local` is safe to call without the exporter's lock."""

    def __init__(
        self,
        directory: Path,
        node: str,
        removes_files: bool = True,
        saves_on_signal: bool = False,
        pod_logs: Path | None = None,
    ) -> None:
        """Without `removes_files` no ring is removed, so another exporter can read the same directory.

        Ended ranks are then kept too, which suits a single scrape.

        With `pod_logs` this is a site's exporter, which does not trust what a rank says of its job or pod.
        """
        self.watched: dict[str, WatchedRank] = {}  # by the ring's name
        self.latest: dict[str, RankReport] = {}
        self.skipped_rings: Counter[str] = Counter()
        self.lost_records: Counter[str] = Counter()
        self.answers = Answers()
        self._local: list[LocalRank] = []
        self._folder = RingDirectory(directory)
        self._tasks: dict[str, RingDirectory] = {}  # the subdirectories of the tasks of a `run`
        self._containers = (
            ContainerScanner(directory) if pod_logs and directory == Path(ring.DEFAULT_DIRECTORY) else None
        )
        self._folder_of: dict[str, RingDirectory] = {}  # the directory of each ring that is watched or skipped
        self._node = node
        self._removes_files = removes_files
        self._saves_on_signal = saves_on_signal
        self._pod_logs = pod_logs
        self._skipped: dict[str, str] = {}  # the reason, by ring
        self._left_out: dict[RingDirectory, int] = {}  # how many rings are over the limits
        self._oversized = 0
        self._stack_workers = ThreadPoolExecutor(2, thread_name_prefix="stacks")

    def wait(self, seconds: float) -> bool:
        """Sleep for `seconds` or until a rank dies, and return whether one did."""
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
        """Open the rings that have appeared since the last call."""
        changed = [self._folder] if self._folder.refresh(now) else []
        if self._containers:
            others = self._containers.folders(now, {self._folder_of[name] for name in self.watched})
        else:
            names = () if self._pod_logs else self._folder.subfolders
            self._tasks = {name: self._tasks.get(name) or RingDirectory(self._folder.path / name) for name in names}
            others = list(self._tasks.values())
        changed += [folder for folder in others if folder.refresh(now)]
        if not changed:
            return
        folders = {self._folder, *others}
        self._folder_of = {
            name: folder
            for name, folder in self._folder_of.items()
            if name in self.watched or (folder in folders and name in folder.rings)
        }
        self._skipped = {name: reason for name, reason in self._skipped.items() if name in self._folder_of}
        self._left_out = {folder: count for folder, count in self._left_out.items() if folder in folders}
        for folder in changed:
            new = [name for name in folder.rings if name not in self._folder_of]
            self._left_out[folder] = sum(not self._open(name, folder, now) for name in new)

    def reports(self, now: float, peek: bool = False) -> list[RankReport]:
        """Read every ring, and return the reports that fit into a batch.

        Take `now` before the call, so that a delay of the exporter never looks like a rank's. With `peek`, the steps,
        samples and stacks are left for the next report.
        """
        cancellations = {folder: folder.cancellation() for folder in {self._folder_of[name] for name in self.watched}}
        failures = {}
        for name, rank in self.watched.items():
            try:
                rank.read(now)
            except Exception as error:  # whatever is in one user's ring, the others are still read
                failures[name] = error.reason if isinstance(error, BadRing) else "torn"
        reports, sizes = {}, {}
        for name in self.watched.keys() - failures.keys():
            rank, (cancelled_at, restarted_at) = self.watched[name], cancellations[self._folder_of[name]]
            ended_at = cancelled_at if rank.reader.created_at < restarted_at else None
            try:
                encoded = msgspec.msgpack.encode(rank.report(now, ended_at, peek))
                reports[name], sizes[name] = (
                    _validate(encoded),
                    len(encoded),
                )  # one bad value would get the batch refused
            except Exception:
                failures[name] = "torn"
        self.latest = reports
        readers = {name: self.watched[name].reader for name in reports}
        self._local = [LocalRank(reports[name], reader.owner, reader.notes.nccl) for name, reader in readers.items()]
        for name, reason in failures.items():
            self.watched.pop(name).close()
            self._skip(name, reason)
        if self._removes_files:
            self._drop_ended(now)
        return [reports[name] for name in self._fitting(sizes)]

    @property
    def has_stacks(self) -> bool:
        return any(rank.has_stacks for rank in self.watched.values())

    def local(self) -> list[LocalRank]:
        """Return the ranks as they were last reported. Any thread may call it."""
        return self._local

    def blind_spots(self) -> list[str]:
        reasons = Counter(reason for reason in self._skipped.values() if reason != "stale")
        spots = [
            f"{format.count(count, 'record buffer')} skipped: {reason} ({_SKIP_EXPLANATIONS[reason]})"
            for reason, count in sorted(reasons.items())
        ]
        if count := sum(self._left_out.values()):
            limits = f"{MAX_RINGS} for a node and {_RINGS_PER_USER} for a user"
            spots.append(f"{format.count(count, 'rank')} not read: the limits are {limits}")
        if self._oversized:
            spots.append(f"{format.count(self._oversized, 'rank')} not reported: too much data for one batch")
        return spots + [part.problem for part in (self._folder, self._containers) if part and part.problem]

    def request_stacks(self, request: StackRequest) -> None:
        if rank := self.watched.get(request.ring):
            rank.request_stacks(request.may_signal, self._stack_workers)

    def ask(self, question: Question) -> None:
        for name in question.rings:
            if rank := self.watched.get(name):
                self.answers.prepare(question, rank)

    def trace_failed_ranks(self) -> None:
        """Prepare the traces of ranks that had failed at the last `reports`."""
        for name, report in self.latest.items():
            if rank := self.watched.get(name):
                self.answers.prepare_if_failed(report, rank)

    def relay(self, order: RankOrder) -> None:
        """Pass an order from the detector, such as to save a checkpoint, to its rank."""
        if rank := self.watched.get(order.ring):
            with contextlib.suppress(OSError):  # the job survives a rank that misses an order
                rank.reader.write_order(ring.Order(order.request, order.verb, order.seconds))

    def _open(self, name: str, folder: RingDirectory, now: float) -> bool:
        """Start watching a ring, or skip it if it is bad. Return False if a limit leaves no room for it yet."""
        if len(self.watched) >= MAX_RINGS:
            return False
        try:
            reader = RingReader(folder.rings[name], self.lost_records)
            if reader.lock_pid() is None and abs(now - reader.pulse().time) > ring.STALE_SECONDS:
                reader.close()
                self._remove(reader.path)
                raise BadRing("stale")
        except BadRing as bad:
            self._folder_of[name] = folder
            self._skip(name, bad.reason)
            return True
        rank = WatchedRank(name, reader, self._node, self._saves_on_signal, self._pod_logs)
        if self._pod_logs and sum(other.tenant == rank.tenant for other in self.watched.values()) >= _RINGS_PER_USER:
            rank.close()
            return False
        self._folder_of[name], self.watched[name] = folder, rank
        return True

    def _fitting(self, sizes: dict[str, int]) -> list[str]:
        """Return the rings whose reports fit into a batch, dropping the largest. A larger batch is refused."""
        names, total = sorted(sizes, key=sizes.__getitem__), sum(sizes.values())
        while total > _REPORTS_BYTES:
            total -= sizes[names.pop()]
        self._oversized = len(sizes) - len(names)
        return names

    def _skip(self, name: str, reason: str) -> None:
        self._skipped[name] = reason
        self.skipped_rings[reason] += 1

    def _drop_ended(self, now: float) -> None:
        """Stop watching the ranks that have been gone for a while, and remove their rings."""
        live = [report for report in self.latest.values() if report.ending is None or report.ending.gone_age is None]
        for name, rank in list(self.watched.items()):
            is_old = rank.gone_at is not None and now - rank.gone_at > _LINGER_SECONDS
            if is_old and not may_be_awaited(self.latest[name], live):
                self.watched.pop(name).close()
                self._skipped[name] = "stale"  # in case it cannot be removed
                self._remove(rank.reader.path)

    def remove_ended(self) -> None:
        for rank in self.watched.values():
            if rank.gone_at is not None:
                self._remove(rank.reader.path)

    def _remove(self, path: Path) -> None:
        if self._removes_files:
            with contextlib.suppress(OSError):
                path.unlink()


def may_be_awaited(gone: RankReport, live: list[RankReport]) -> bool:
    """Return whether a gone rank has not been replaced, and others of its attempt live and may come to wait for it."""
    own = gone.identity
    peers = [item for item in live if (item.identity.job, item.identity.launch) == (own.job, own.launch)]
    if any(item.identity.rank == own.rank for item in peers):
        return False
    return any(item.identity.world_size == own.world_size and not gone.had_gone_before(item.age) for item in peers)

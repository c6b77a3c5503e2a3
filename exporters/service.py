"""The exporter's main loop: read the rings, add the devices, send a batch, and pass on the detector's requests."""

import itertools
import secrets
import threading
import time

import msgspec
from msgspec.structs import replace

from stallwatch.protocol.batch import BATCH_SECONDS, BATCH_VERSION, Batch, RankReport

from .collectors.registry import NodeCollectors
from .push.compact import Compactor
from .push.schedule import SendSchedule, fingerprint
from .push.sender import Sender
from .ranks.monitor import RankMonitor

_EMPTY_BATCH_SECONDS = 2.0
_DISCOVERY_SECONDS = 0.125  # short, so that even a rank that dies at once is found before it does
_AFTER_DEATH_SECONDS = 0.1  # after one rank dies, first time the deaths that follow, and then report
_FLUSH_SECONDS = 15.0  # the longest wait for the last batches at exit
_ANSWER_SECONDS = 1.0  # the longest wait at exit for answers that are being prepared
_SUSPENDED_SECONDS = 5.0  # a longer gap between two reads means that this process was suspended


class Exporter:
    """The loop that turns a node's ranks and devices into batches. Other threads hold `lock` to read the ranks."""

    def __init__(
        self, name: str, node_name: str, node: NodeCollectors, ranks: RankMonitor, sender: Sender | None
    ) -> None:
        self.lock = threading.Lock()
        self.stopping = False
        self._name = name
        self._node_name = node_name
        self._node = node
        self._ranks = ranks
        self._sender = sender
        self._instance_id = secrets.token_hex(4)
        self._numbers = itertools.count(1)
        self._read_at: float | None = None
        self._schedule = SendSchedule()
        self._compactor = Compactor()

    def run(self) -> None:
        """Report until `stopping` is set: on a schedule, and early for a new device fault or a rank's death."""
        reported_at, due = 0.0, 0.0
        while not self.stopping:
            now = time.monotonic()
            with self.lock:
                self._ranks.discover(now)
                while self._sender and self._sender.stack_requests:
                    self._ranks.request_stacks(self._sender.stack_requests.popleft())
                while self._sender and self._sender.questions:
                    self._ranks.ask(self._sender.questions.popleft())
                while self._sender and self._sender.orders:
                    self._ranks.relay(self._sender.orders.popleft())
            if self._ranks.watched:
                due = min(due, reported_at + BATCH_SECONDS)
            if now >= due or self._node.has_new_fault or self._ranks.answers.are_awaited_and_ready:
                self._node.has_new_fault = False
                if not self._can_skip_batch():
                    self.report()
                reported_at, due = now, now + (BATCH_SECONDS if self._ranks.watched else _EMPTY_BATCH_SECONDS)
            if self._ranks.wait(min(due - time.monotonic(), _DISCOVERY_SECONDS)):
                due = min(time.monotonic() + _AFTER_DEATH_SECONDS, reported_at + 2 * BATCH_SECONDS)

    def _can_skip_batch(self) -> bool:
        """Return whether this batch can be skipped, which is so only if the detector has asked for fewer.

        It can if nothing urgent has changed, and either the interval is not over or the last batch is still unanswered.
        """
        sender, now = self._sender, time.monotonic()
        if sender is None or sender.batch_seconds <= BATCH_SECONDS or now - (self._read_at or now) > _SUSPENDED_SECONDS:
            return False
        if self._schedule.is_due(now, sender.batch_seconds) and not (sender.buffered and sender.detector_is_up):
            return False
        with self.lock:
            self._read_at = time.monotonic()
            reports = self._ranks.reports(self._read_at, peek=True)
        if self._ranks.has_stacks or self._ranks.answers.is_any_ready:
            return False
        return not self._schedule.has_urgent_change(reports, self._node.devices(self._read_at))

    def report(self, last: bool = False) -> None:
        """Read the ranks, and queue a batch if there is a detector. `last` marks the final batch of a `run`."""
        with self.lock:
            taken_at = time.monotonic()
            reports = self._ranks.reports(taken_at)
        if self._sender:
            self._ranks.trace_failed_ranks()
            number, blind_spots = next(self._numbers), self._ranks.blind_spots()
            reports, devices = [self._with_transport(report) for report in reports], self._node.devices(taken_at)
            was_suspended = not devices.is_site and taken_at - (self._read_at or taken_at) > _SUSPENDED_SECONDS
            batch = Batch(
                version=BATCH_VERSION,
                exporter=self._name,
                node=self._node_name,
                life=self._instance_id,
                number=number,
                ranks=reports,
                blind_spots=blind_spots,
                last=last,
                devices=devices,
                was_suspended=was_suspended,
                answers=self._ranks.answers.take(taken_at),
            )
            batch = self._compactor.compact(batch) if self._sender.is_compact else batch
            self._read_at = taken_at
            self._sender.send(msgspec.msgpack.encode(batch), taken_at, fingerprint(reports, devices))
            self._schedule.record_sent(reports, devices, taken_at)

    def _with_transport(self, report: RankReport) -> RankReport:
        log, network = self._node.nccl_logs.summaries.get(report.ring), self._node.networks.networks.get(report.ring)
        return replace(report, nccl_log=log, network=network) if log or network else report

    def finish(self, last: bool) -> None:
        """Send a final batch, wait for its delivery, and remove the rings of ranks that have ended."""
        self._ranks.discover(time.monotonic())
        if self._ranks.watched:
            self._node.sample_now()  # the fault that ended the job may be newer than the last sample
        if self._sender:
            with self.lock:
                self._ranks.reports(time.monotonic(), peek=True)
            self._ranks.trace_failed_ranks()
            self._ranks.answers.wait(_ANSWER_SECONDS)
        self.report(last)
        if self._sender and (self._ranks.watched or self._sender.detector_is_up):
            self._sender.flush(_FLUSH_SECONDS)
        self._ranks.remove_ended()

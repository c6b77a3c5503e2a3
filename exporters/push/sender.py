"""Delivers batches to the detector, and buffers them while it is down."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, Protocol

from stallwatch.client import DetectorError
from stallwatch.protocol.batch import BATCH_SECONDS, SLOWEST_BATCH_SECONDS
from stallwatch.protocol.replies import Question, RankOrder, Reply, StackRequest
from stallwatch.text.outage_log import OutageLog

BUFFER_BYTES = 16 << 20
_REFUSED_STATUSES = (400, 413, 422)  # sending the batch again cannot help
_OUTAGE_SECONDS = 3.0  # a shorter outage is not worth a message
_UNTHINNED_BATCHES = 6  # the newest, which thinning leaves alone


class BatchClient(Protocol):
    """A way to the detector: HTTP, or the bus."""

    url: str

    def send_batch(self, batch: bytes, delay_seconds: float) -> Reply:
        """Send an encoded batch that has waited for so long. Raises DetectorError."""


class _QueuedBatch(NamedTuple):
    body: bytes
    taken_at: float
    fingerprint: object


class Sender:
    """A bounded queue of batches that a background thread delivers in order.

    The detector's replies fill `stack_requests`, `questions` and `orders`, for the exporter's loop to take.
    """

    def __init__(
        self,
        client: BatchClient,
        on_refusal: Callable[[str], None],
        on_outage: Callable[[str], None],
        buffer_bytes: int = BUFFER_BYTES,
        thin_backlog: bool = False,
        on_recovery: Callable[[], None] = lambda: None,
    ) -> None:
        """Start the thread.

        `on_refusal` or `on_outage` gets the reason when delivery begins to fail, and again when the reason changes.
        `on_recovery` is called at the first delivery after that.

        With thinning on, an outage keeps only the newest batches and those on either side of a change of fingerprint.
        Replaying a whole fleet's backlog would take minutes.
        """
        self.stack_requests: deque[StackRequest] = deque(maxlen=1024)
        self.orders: deque[RankOrder] = deque(maxlen=1024)
        self.questions: deque[Question] = deque(maxlen=64)
        self.dropped = 0
        self.detector_is_up = False
        self.batch_seconds, self.is_compact = BATCH_SECONDS, False  # as the detector last asked
        self._client = client
        self._on_refusal = on_refusal
        self._on_outage = on_outage
        self._on_recovery = on_recovery
        self._limit = buffer_bytes
        self._buffer: deque[_QueuedBatch] = deque()
        self._thin_backlog = thin_backlog
        self._bytes = 0
        self._changed = threading.Condition()
        self._is_due = False
        self._failing_since: float | None = None
        self._outage = OutageLog()
        threading.Thread(target=self._run, name="sender", daemon=True).start()

    @property
    def buffered(self) -> int:
        return len(self._buffer)

    def send(self, batch: bytes, taken_at: float, fingerprint: object = None) -> None:
        """Queue a batch, and retry the older ones. Thinning drops a batch whose neighbours have its `fingerprint`."""
        with self._changed:
            self._buffer.append(_QueuedBatch(batch, taken_at, fingerprint))
            self._bytes += len(batch)
            if self._thin_backlog and (index := len(self._buffer) - _UNTHINNED_BATCHES - 1) > 0:
                before, middle, after = (self._buffer[index + offset] for offset in (-1, 0, 1))
                if before.fingerprint == middle.fingerprint == after.fingerprint:
                    del self._buffer[index]
                    self._bytes -= len(middle.body)
            while self._bytes > self._limit:  # every batch holds the whole present state, so the oldest can go
                self._bytes -= len(self._buffer.popleft().body)
                self.dropped += 1
            self._is_due = True
            self._changed.notify_all()

    def flush(self, timeout_seconds: float) -> None:
        """Wait until every batch is delivered, a delivery has failed, or the timeout has passed."""
        with self._changed:
            self._changed.wait_for(lambda: not self._is_due, timeout_seconds)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._is_due and self._buffer)
                oldest = self._buffer[0]
            is_done = self._deliver(oldest.body, oldest.taken_at)
            with self._changed:
                if is_done and self._buffer and self._buffer[0] is oldest:
                    self._bytes -= len(self._buffer.popleft().body)
                self._is_due = is_done and bool(self._buffer)
                self._changed.notify_all()

    def _deliver(self, batch: bytes, taken_at: float) -> bool:
        """Send one batch. Return whether it can leave the queue, because it was accepted or refused for good."""
        now = time.monotonic()
        try:
            reply = self._client.send_batch(batch, now - taken_at)
        except DetectorError as error:
            self.detector_is_up = False
            self._failing_since = self._failing_since or now
            is_refused = error.status in _REFUSED_STATUSES
            if is_refused:
                self.dropped += 1
            failed_at = time.monotonic()
            is_lasting = is_refused or failed_at - self._failing_since >= _OUTAGE_SECONDS
            if is_lasting and self._outage.record_failure(str(error), failed_at):
                report = self._on_refusal if is_refused else self._on_outage
                report(str(error))
            return is_refused
        self.stack_requests.extend(reply.stack_requests)
        self.questions.extend(reply.questions)
        self.orders.extend(reply.orders)
        self.batch_seconds, self.is_compact = min(reply.batch_seconds, SLOWEST_BATCH_SECONDS), reply.is_compact
        self.detector_is_up, self._failing_since = True, None
        if self._outage.record_success():
            self._on_recovery()
        return True

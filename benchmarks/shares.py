"""Several shares and their leader in one process, on the caller's clock. Only NATS is left out."""

from collections.abc import Callable, Iterable

from msgspec import msgpack

from stallwatch.bus.subjects import slot_of
from stallwatch.config.settings import Settings
from stallwatch.detector import tuning
from stallwatch.detector.pipeline import Pipeline
from stallwatch.detector.server.auth.admission import Admission
from stallwatch.detector.server.summaries import SummaryIntake
from stallwatch.detector.shares.messages import Summary
from stallwatch.detector.shares.reducer import ReceivedBatch, Reducer
from stallwatch.protocol.batch import Batch
from stallwatch.protocol.replies import Reply
from stallwatch.protocol.tokens import Principal

_decode = msgpack.Decoder(Summary).decode


class Shares:
    """Jobs of more than `most_whole_ranks` are summarised. `on_summary` gets each share's number and message."""

    def __init__(
        self,
        pipeline: Pipeline,
        count: int,
        most_whole_ranks: int = tuning.MAX_RANKS_ALL_SEARCHED,
        on_summary: Callable[[int, bytes], None] = lambda share, message: None,
    ) -> None:
        self.reducers = [Reducer(f"share-{number}", most_whole_ranks) for number in range(count)]
        self.missing: set[int] = set()  # these shares pass nothing on
        self.briefs = 0
        self._on_summary = on_summary
        self.intake = SummaryIntake(
            pipeline,
            Admission(Settings.model_construct(), pipeline.registry),
            lambda batch, delay, now, brief: pipeline.ingest(batch, delay, now, is_summarised=brief),
            lambda part, exporters: {},
        )

    def share_of(self, node: str) -> int:
        return int(slot_of(node)) % len(self.reducers)

    def deliver(self, batches: Iterable[tuple[float, Batch]], now: float) -> dict[str, Reply]:
        """Pass on batches, each with its delay. Return the last reply to each exporter."""
        waiting: list[list[ReceivedBatch]] = [[] for _ in self.reducers]
        for delay, batch in batches:
            received = ReceivedBatch(batch, msgpack.encode(batch), Principal("root"), now - delay)
            waiting[self.share_of(batch.node)].append(received)
        replies: dict[str, Reply] = {}
        for share, own in enumerate(waiting):
            while share not in self.missing and (own := self._send(share, own, now, replies)):
                pass
        self.intake.check(now)
        return replies

    def _send(
        self, share: int, waiting: list[ReceivedBatch], now: float, replies: dict[str, Reply]
    ) -> list[ReceivedBatch]:
        """Send one summary with each exporter's oldest batch, and return the batches that are left."""
        oldest: dict[str, ReceivedBatch] = {}
        later = [item for item in waiting if oldest.setdefault(item.batch.exporter, item) is not item]
        summary, left = self.reducers[share].summarise(oldest.values(), now)
        self._on_summary(share, message := msgpack.encode(summary))
        reply = self.intake.take(_decode(message), now)
        if reply.refusals:
            raise RuntimeError(f"the leader has refused batches: {reply.refusals}")
        self.reducers[share].take_reply(reply)
        self.briefs += sum(len(part.nodes) for part in summary.parts) - len(reply.unknown)
        replies |= {exporter: reply.replies.get(exporter, reply.usual) for exporter in oldest}
        return [*left, *(oldest[exporter] for exporter in reply.unknown), *later]

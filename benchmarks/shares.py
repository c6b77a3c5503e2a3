"""Several shares, owners of jobs and their leader in one process, on the caller's clock. Only NATS is left out."""

from collections.abc import Callable, Iterable

from msgspec import msgpack

from stallwatch.bus.subjects import slot_of
from stallwatch.config.settings import Settings
from stallwatch.detector import tuning
from stallwatch.detector.pipeline import Pipeline
from stallwatch.detector.server.auth.admission import Admission
from stallwatch.detector.server.owners.messages import Guidance, OwnerReport, encode
from stallwatch.detector.server.owners.owner import JobOwner
from stallwatch.detector.server.summaries import SummaryIntake
from stallwatch.detector.shares.messages import OwnedBatch, RefusedBatch, Summary, joined_answer
from stallwatch.detector.shares.reducer import ReceivedBatch, Reducer
from stallwatch.protocol.batch import Batch
from stallwatch.protocol.replies import Reply
from stallwatch.protocol.tokens import Principal

_decode = msgpack.Decoder(Summary).decode
_decode_owned = msgpack.Decoder(OwnedBatch).decode
_decode_report = msgpack.Decoder(OwnerReport).decode
_decode_guidance = msgpack.Decoder(Guidance).decode


class Shares:
    """Jobs of more than `most_whole_ranks` are summarised. `on_summary` gets each share's number and message.

    With `owners`, so many further detectors own the small jobs, but for the leader's first `kept_jobs`.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        count: int,
        most_whole_ranks: int = tuning.MAX_RANKS_ALL_SEARCHED,
        on_summary: Callable[[int, bytes], None] = lambda share, message: None,
        owners: int = 0,
        kept_jobs: int = 0,
        settings: Settings | None = None,
    ) -> None:
        self._pipeline, self._settings = pipeline, settings or Settings.model_construct()
        self.owners = {name: JobOwner(self._settings, name, "") for name in map("owner-{}".format, range(owners))}
        self.lost_owners: set[str] = set()  # these answer nothing
        self.owned_batches = 0
        self.reducers = [Reducer(f"share-{number}", most_whole_ranks) for number in range(count)]
        self.missing: set[int] = set()  # these shares pass nothing on
        self.briefs = 0
        self._on_summary = on_summary
        self.intake = SummaryIntake(
            pipeline,
            Admission(self._settings, pipeline.registry),
            lambda batch, delay, now, brief: pipeline.ingest(batch, delay, now, is_summarised=brief),
            kept_jobs,
        )

    def share_of(self, node: str) -> int:
        return int(slot_of(node)) % len(self.reducers)

    def deliver(self, batches: Iterable[tuple[float, Batch]], now: float) -> dict[str, Reply]:
        """Pass on batches, each with its delay. Return the last reply to each exporter."""
        for name in self.owners:
            self._exchange(name, False, now)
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

    def tick(self, now: float) -> None:
        """Let each owner tick, and then the leader."""
        for name, owner in list(self.owners.items()):
            if self._exchange(name, True, now):
                if report := owner.assess(now):
                    self._send_report(report, now)
                owner.follow_up()
                self._exchange(name, False, now)
        self._pipeline.tick(now)

    def _exchange(self, name: str, is_about_to_tick: bool, now: float) -> bool:
        return name not in self.lost_owners and self._send_report(self.owners[name].report(is_about_to_tick), now)

    def _send_report(self, report: OwnerReport, now: float) -> bool:
        guidance = _decode_guidance(encode(self.intake.owners.take(_decode_report(encode(report)), now)))
        if guidance.term != report.term:
            self.owners[report.owner] = JobOwner(self._settings, report.owner, guidance.term)
            return False
        self.owners[report.owner].take(guidance, now)
        return True

    def _from_owner(self, owned: OwnedBatch, now: float) -> Reply | RefusedBatch:
        if owned.route.owner in self.lost_owners or self.owners[owned.route.owner].term != owned.route.term:
            return RefusedBatch(503, "")
        self.owned_batches += 1
        return self.owners[owned.route.owner].ingest(_decode_owned(msgpack.encode(owned)), 0.0, now)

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
        self.reducers[share].take_reply(summary, reply)
        self.briefs += sum(len(part.nodes) for part in summary.parts) - len(reply.unknown)
        again = {*reply.unknown, *(item.batch.exporter for item in left)}
        for exporter, received in oldest.items():
            answer = reply.replies.get(exporter, reply.usual)
            for owned in () if exporter in again else self.reducers[share].for_owners(received, now):
                answer = joined_answer(answer, self._from_owner(owned, now))
            if isinstance(answer, RefusedBatch):
                self.reducers[share].note_lost_owner(exporter)
            else:
                replies[exporter] = answer
        return [*left, *(oldest[exporter] for exporter in reply.unknown), *later]

"""Runs this detector's `JobOwner` on the bus, while another detector is the leader."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from msgspec import msgpack

from stallwatch.bus.connection import BusError
from stallwatch.config.settings import Settings
from stallwatch.errors import NotFoundError
from stallwatch.protocol.replies import QuestionKind, Reply

from ...shares.messages import OwnedBatch, OwnerReply, RefusedBatch
from ...state.budget import HEARTBEAT_SECONDS, MISSING_SECONDS
from ...state.job import JobState
from ...store import Database
from ..live_queries import LiveQueries
from ..owners.messages import Guidance, OwnerReport, encode
from ..owners.owner import JobOwner

_decode_batches = msgpack.Decoder(list[OwnedBatch]).decode
_decode_guidance = msgpack.Decoder(Guidance).decode
_decode_question = msgpack.Decoder(tuple[QuestionKind, str]).decode

log = logging.getLogger(__name__)


class OwnerLink:
    """Keep `run` running, and give it the requests of this detector's own subjects."""

    def __init__(
        self, settings: Settings, name: str, database: Database, ask_leader: Callable[[bytes], Awaitable[bytes]]
    ) -> None:
        """`ask_leader` sends a report and returns the reply, or raises BusError."""
        self._settings, self._name, self._database, self._ask_leader = settings, name, database, ask_leader
        self._ticking = asyncio.Lock()
        self._begin("")

    @property
    def jobs(self) -> list[JobState]:
        return [attempt.job for attempt in self._owner.pipeline.registry.attempts]

    async def run(self, is_leader: Callable[[], bool]) -> None:
        self._begin("")  # after an error too, so that the leader gives its jobs out anew
        tick_at = 0.0
        while True:
            is_due = bool(self._owner.pipeline.registry.exporters) and time.monotonic() >= tick_at
            if await self._exchange(self._owner.report(is_due), is_leader) and is_due:
                await self._tick(is_leader)
                tick_at = time.monotonic() + self._owner.pipeline.tick_seconds(time.monotonic())
            pause = tick_at - time.monotonic() if self._owner.pipeline.registry.exporters else HEARTBEAT_SECONDS
            await asyncio.sleep(min(pause, HEARTBEAT_SECONDS))

    async def take_batches(self, body: bytes) -> bytes:
        """Return a reply or a refusal for each of a share's batches."""
        arrived_at, reply = time.monotonic(), OwnerReply({}, {})
        async with self._ticking:
            for place, owned in enumerate(_decode_batches(body)):
                if isinstance(answer := self._ingest(owned, arrived_at), RefusedBatch):
                    reply.refusals[place] = answer
                else:
                    reply.replies[place] = answer
        return msgpack.encode(reply)

    async def answer(self, body: bytes) -> bytes:
        """Return a job's stacks or trace, or else as text, why there are none."""
        try:
            return msgpack.encode(await self._live.answer(*_decode_question(body)))
        except NotFoundError as error:
            return msgpack.encode(str(error))

    def _begin(self, term: str) -> None:
        self._owner = JobOwner(self._settings, self._name, term)
        self._live = LiveQueries(self._owner.pipeline, self._database)

    def _ingest(self, owned: OwnedBatch, arrived_at: float) -> Reply | RefusedBatch:
        if owned.route.term != self._owner.term:
            return RefusedBatch(503, "its job is being given to another detector")
        now = time.monotonic()
        try:
            return self._owner.ingest(owned, now - arrived_at, now)
        except Exception:  # one node's odd batch must not cost the others theirs
            log.exception("a batch of %r could not be taken in", owned.principal.name)
            return RefusedBatch(500, f"detector {self._name} has failed on this batch; see its log")

    async def _tick(self, is_leader: Callable[[], bool]) -> None:
        async with self._ticking:  # the evidence must show the state that the findings came from
            report = self._owner.assess(time.monotonic())
            if report is None or await self._exchange(report, is_leader):
                self._owner.follow_up()

    async def _exchange(self, report: OwnerReport, is_leader: Callable[[], bool]) -> bool:
        """Send a report until it is answered. Return False if this owner's term is over."""
        body, began_at = encode(report), time.monotonic()
        while not is_leader():
            try:
                guidance = _decode_guidance(await self._ask_leader(body))
            except BusError as error:
                if error.status == 500:  # it would fail on this report again
                    raise
                await asyncio.sleep(HEARTBEAT_SECONDS)
                continue
            if guidance.term != self._owner.term:
                self._begin(guidance.term)
                return False
            self._owner.take(guidance, now := time.monotonic())
            if now - began_at > MISSING_SECONDS:  # the shares have waited for the leader too
                self._owner.pipeline.note_lost_share(now)
            return True
        if self._owner.term:
            self._begin("")
        return False

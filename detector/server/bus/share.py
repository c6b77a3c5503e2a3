"""Receives the batches of this detector's share of the nodes, and sends summaries of them to the leader.

An exporter gets its reply only once the leader and the owners of its jobs have taken in its batch. Until then it keeps
it and sends no other. So no failure of a detector or of NATS loses a batch, and a share holds few for each node.
"""

import asyncio
import contextlib
import logging
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import msgpack
from starlette.exceptions import HTTPException

from stallwatch.bus import batches, sealing
from stallwatch.bus.connection import BusConnection, BusError, BusRequest, NoResponderError
from stallwatch.bus.subjects import Subjects
from stallwatch.errors import StallwatchError
from stallwatch.protocol.batch import BATCH_LIMIT_BYTES, BATCH_SECONDS
from stallwatch.protocol.replies import Reply

from ...shares.messages import OwnedBatch, OwnerReply, RefusedBatch, Summary, SummaryReply, joined_answer
from ...shares.reducer import ReceivedBatch, Reducer
from ...state.budget import HEARTBEAT_SECONDS
from ..api.batches import decoded_batch
from ..auth.admission import Refusal, as_node
from ..auth.authenticator import Authenticator

_GATHER_SECONDS = (0.02, 0.25)  # in a small fleet and a large one, where fewer and larger summaries cost less
_LEADER_SECONDS = 8.0  # to wait for its reply
_OWNER_SECONDS = 4.0  # less than an exporter waits
_WAITING_BYTES = 256 << 20

_decode_reply = msgpack.Decoder(SummaryReply).decode
_decode_owner_reply = msgpack.Decoder(OwnerReply).decode

log = logging.getLogger(__name__)


class _UnansweredBatch(NamedTuple):
    received: ReceivedBatch
    inbox: str
    token: str | None


@dataclass(slots=True)
class _WithOwners:
    """A batch that the leader has taken in, and that some owners have yet to answer."""

    item: _UnansweredBatch
    answer: Reply | RefusedBatch
    owners: int


class Share:
    """Give it the requests of its slots, and keep `run` running."""

    def __init__(
        self, name: str, bus: BusConnection, subjects: Subjects, key: str | None, authenticator: Authenticator
    ) -> None:
        """`key` is the token that all detectors have."""
        self._bus, self._subjects, self._key, self._authenticator = bus, subjects, key, authenticator
        self._name, self._reducer = name, Reducer(name)
        self._waiting: dict[str, _UnansweredBatch] = {}  # by exporter, the oldest first
        self._waiting_bytes = self._refused = 0
        self._has_arrivals = asyncio.Event()
        self._owner_requests: set[asyncio.Task[None]] = set()
        self._gather_seconds = _GATHER_SECONDS[0]

    @property
    def nodes(self) -> int:
        return self._reducer.nodes

    async def receive(self, request: BusRequest) -> None:
        """Check an exporter's request, and keep its batch for the next summary or refuse it."""
        now, body = time.monotonic(), None
        try:
            principal, token = await self._authenticator.bus_sender(request.sender)
            with contextlib.suppress(sealing.TooLargeError):
                body = request.body(token, BATCH_LIMIT_BYTES + batches.OVERHEAD_BYTES)
                await self._authenticator.check_bus_sender(principal, is_proven=body is not None)
        except HTTPException as error:
            self._refused += 1
            await self._bus.refuse_stranger(request.inbox, error.status_code, error.detail)
            return
        except StallwatchError as error:  # Kubernetes cannot be asked about a pod's token
            await self._bus.refuse_stranger(request.inbox, 503, str(error))
            return
        try:
            if body is None:
                raise Refusal(
                    413, f"the batch is too large: the limit is {BATCH_LIMIT_BYTES:,} bytes once decompressed"
                )
            encoded, delay = batches.unpacked_batch(body)
            batch = decoded_batch(encoded, as_json=False)
            batch = as_node(batch, principal) if principal.role == "node" else batch
            self._authenticator.check_rate((principal, batch.exporter))
            self._keep(_UnansweredBatch(ReceivedBatch(batch, encoded, principal, now - delay), request.inbox, token))
        except (Refusal, HTTPException, ValueError) as error:
            self._refused += 1
            await self._bus.respond(request.inbox, token, *_text_and_status(error))

    async def run(self) -> None:
        while True:
            if not self._waiting:
                self._has_arrivals.clear()
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._has_arrivals.wait(), HEARTBEAT_SECONDS - self._gather_seconds)
            await asyncio.sleep(self._gather_seconds)
            while await self._send_summary():
                pass

    def _keep(self, waiting: _UnansweredBatch) -> None:
        """Keep a batch, in place of any for which its exporter has stopped waiting. Raises Refusal."""
        exporter, size = waiting.received.batch.exporter, len(waiting.received.body)
        if earlier := self._waiting.get(exporter):
            size -= len(earlier.received.body)
        if self._waiting_bytes + size > _WAITING_BYTES:
            raise Refusal(503, "too many batches wait for the leader")
        self._waiting[exporter], self._waiting_bytes = waiting, self._waiting_bytes + size
        self._has_arrivals.set()

    async def _send_summary(self) -> bool:
        """Send one summary and answer its exporters. Return whether more batches are to be sent at once."""
        taken, self._waiting, self._waiting_bytes = self._waiting, {}, 0
        summary, left = self._summarise([item.received for item in taken.values()])
        for received in left:
            self._keep(taken.pop(received.batch.exporter))
        summary, self._refused = Summary(summary.share, summary.whole, summary.parts, self._refused), 0
        try:
            body = await self._bus.request(
                self._subjects.of_leader("summaries"), msgpack.encode(summary), self._key, _LEADER_SECONDS
            )
        except BusError as error:
            self._reducer.note_loss(summary)
            problem = "no detector is the leader now" if isinstance(error, NoResponderError) else str(error)
            for item in taken.values():
                await self._bus.respond(item.inbox, item.token, problem.encode(), 503)
            return False
        reply = _decode_reply(body)
        self._reducer.take_reply(summary, reply)
        self._gather_seconds = _GATHER_SECONDS[reply.usual.batch_seconds > BATCH_SECONDS]
        for exporter in reply.unknown:
            with contextlib.suppress(Refusal):  # its exporter sends it again
                self._keep(self._waiting.get(exporter, taken.pop(exporter)))
        await self._answer(taken, reply)
        return bool(left or reply.unknown)

    def _summarise(self, batches: list[ReceivedBatch]) -> tuple[Summary, list[ReceivedBatch]]:
        try:
            return self._reducer.summarise(batches, time.monotonic())
        except Exception:  # one node's odd batch must not keep the others' from the leader
            log.exception("batches could not be summarised, and are passed on whole")
            self._reducer = Reducer(self._name)
            return self._reducer.pass_on_whole(batches, time.monotonic()), []

    async def _answer(self, taken: dict[str, _UnansweredBatch], reply: SummaryReply) -> None:
        """Answer the exporters, or pass their batches on. A slow owner holds up only the nodes of its own jobs."""
        usual, now = msgpack.encode(reply.usual), time.monotonic()
        by_owner: defaultdict[str, list[tuple[OwnedBatch, _WithOwners]]] = defaultdict(list)
        for exporter, item in taken.items():
            if newer := self._waiting.get(exporter):  # it has stopped waiting for this reply, and sent the batch again
                if newer.received.body != item.received.body:
                    continue
                item = self._waiting.pop(exporter)
                self._waiting_bytes -= len(item.received.body)
            answer = reply.refusals.get(exporter) or reply.replies.get(exporter)
            if owned := self._reducer.for_owners(item.received, now):
                pending = _WithOwners(item, answer or reply.usual, len(owned))
                for batch in owned:
                    by_owner[batch.route.owner].append((batch, pending))
            elif answer:
                await self._respond(item, answer)
            else:
                await self._bus.respond(item.inbox, item.token, usual)
        for owner, own in by_owner.items():
            task = asyncio.create_task(self._pass_on(owner, own))
            self._owner_requests.add(task)
            task.add_done_callback(self._owner_requests.discard)

    async def _pass_on(self, owner: str, own: list[tuple[OwnedBatch, _WithOwners]]) -> None:
        subject, body = self._subjects.of_owner(owner, "batches"), msgpack.encode([batch for batch, _ in own])
        try:
            reply = _decode_owner_reply(await self._bus.request(subject, body, self._key, _OWNER_SECONDS))
        except BusError:
            refusal = RefusedBatch(503, f"detector {owner}, which analyses its job, does not answer")
            reply = OwnerReply({}, dict.fromkeys(range(len(own)), refusal))
        for place, (_, pending) in enumerate(own):
            answer = reply.refusals.get(place) or reply.replies[place]
            if isinstance(answer, RefusedBatch):
                self._reducer.note_lost_owner(pending.item.received.batch.exporter)
            pending.answer, pending.owners = joined_answer(pending.answer, answer), pending.owners - 1
            if not pending.owners:
                await self._respond(pending.item, pending.answer)

    async def _respond(self, item: _UnansweredBatch, answer: Reply | RefusedBatch) -> None:
        if isinstance(answer, RefusedBatch):
            await self._bus.respond(item.inbox, item.token, answer.message.encode(errors="replace"), answer.status)
        else:
            await self._bus.respond(item.inbox, item.token, msgpack.encode(answer))


def _text_and_status(error: Exception) -> tuple[bytes, int]:
    if isinstance(error, HTTPException):
        return error.detail.encode(errors="replace"), error.status_code
    return str(error).encode(errors="replace"), error.status if isinstance(error, Refusal) else 400

"""One detector on the bus: it keeps its connection, its share and its jobs, and as the leader answers the others."""

import asyncio
import contextlib
import gc
import logging
import re
import secrets
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from functools import partial
from typing import Any

from msgspec import msgpack
from nats import errors
from nats.aio.subscription import Subscription
from starlette.applications import Starlette

from stallwatch import __version__
from stallwatch.bus.connection import BusConnection, BusError, BusRequest, NoResponderError
from stallwatch.bus.subjects import Subjects
from stallwatch.config.settings import Settings
from stallwatch.errors import NotFoundError, StallwatchError
from stallwatch.protocol.replies import QuestionKind
from stallwatch.text.outage_log import OutageLog
from stallwatch.text.terminal import say

from ...shares.messages import Summary
from ...state import budget
from ...state.remote import RemoteAttempt
from ...store import Database
from ..api.endpoint import Endpoint
from ..auth.authenticator import Authenticator
from ..leader import LeaderElection
from ..metrics import Scrapes
from ..owners.messages import OwnerReport, encode
from ..service import Service
from . import relay
from .owner_link import OwnerLink
from .presence import LAPSE_SECONDS, Presence, slots_of
from .share import Share

_POLL_SECONDS = 0.5
_DRAIN_SECONDS = 1.0
_HELLO_SECONDS = 3.0
_API_SECONDS = 60.0
_SCRAPE_SECONDS = 7.0  # Prometheus waits for 10 s
_OWN_PATHS = ("/healthz", "/metrics")
_MAX_API_REQUESTS = 256
_REQUEST_BYTES = 1 << 30
_QUESTION_SECONDS = 15.0
_REPORT_SECONDS = 8.0
_IN_TURN = ("summaries", "reports", "batches")  # the other topics may take seconds, as for the stacks of a job
_OTHER_TOKEN = "the leader has another token; give all detectors the same STALLWATCH_TOKEN"

_decode_summary = msgpack.Decoder(Summary).decode
_decode_report = msgpack.Decoder(OwnerReport).decode

log = logging.getLogger(__name__)

Handler = Callable[[BusRequest], Awaitable[None]]
Answer = Callable[[Service, bytes], Awaitable[bytes]]


class BusMember:
    """Call `check` before the election begins, and keep `running` open while the detector serves."""

    def __init__(self, settings: Settings, authenticator: Authenticator, database: Database) -> None:
        self.name = f"{re.sub(r'[^A-Za-z0-9-]', '-', socket.gethostname())}-{secrets.token_hex(3)}"
        self._subjects = subjects = Subjects(settings.partition)
        self._key = None if settings.allow_anonymous and not settings.read_token() else authenticator.root()[0]
        # PostgreSQL may have several names, but one SQLite file has only one.
        self._store = f"{socket.gethostname()}:{database.folder.resolve()}" if database.folder else "PostgreSQL"
        self._bus = BusConnection(settings, f"stallwatch detector {self.name}", subjects.detector_inboxes)
        self._presence = Presence(self._bus, subjects.bucket, self.name)
        self._share = Share(self.name, self._bus, subjects, self._key, authenticator)
        report = partial(self._ask_leader, "reports", timeout_seconds=_REPORT_SECONDS)
        self._owner = OwnerLink(settings, self.name, database, report)
        self._subscriptions: dict[str, Subscription] = {}
        self._detectors: list[str] = []
        self._slots: set[int] = set()
        self._api_requests: set[asyncio.Task[None]] = set()
        self._outage = OutageLog()
        self._ran_at = self._drops_until = time.monotonic()

    @property
    def title(self) -> str:
        return self._bus.title

    def check(self) -> None:
        """Raise StallwatchError if the bus cannot be used, or if its leader has another token or database."""
        asyncio.run(self._check())

    def relaying(self, endpoints: list[Endpoint], election: LeaderElection, scrapes: Scrapes) -> list[Endpoint]:
        """Return the endpoints as ones that show the whole fleet, also while another detector is the leader."""
        scrapes.use_bus(partial(self._load, election), partial(self._ask_leader, "metrics", b"", _SCRAPE_SECONDS))
        ask = partial(self._ask_leader, "api")
        return [
            item if item.path in _OWN_PATHS else relay.relaying(item, lambda: election.service is not None, ask)
            for item in endpoints
        ]

    @contextlib.asynccontextmanager
    async def running(self, election: LeaderElection, api: Starlette, scrapes: Scrapes) -> AsyncIterator[None]:
        """Run the election and the share. As the leader, answer relayed requests with `api` and `scrapes`."""
        answers: dict[str, Answer] = {
            "summaries": _take_summary,
            "reports": _take_report,
            "hello": self._say_hello,
            "api": lambda _, body: relay.answer(api, body),
            "metrics": lambda service, _: scrapes.relayed_text(service),
        }
        served: dict[str, Handler] = {
            self._subjects.of_leader(topic): partial(self._serve_as_leader, election, topic, answer)
            for topic, answer in answers.items()
        }
        own: dict[str, Handler] = {
            self._subjects.of_owner(self.name, topic): partial(self._serve, topic, answer)
            for topic, answer in (("batches", self._owner.take_batches), ("questions", self._owner.answer))
        }
        owning = partial(self._owner.run, lambda: election.service is not None)
        loops = (partial(self._keep_up, election, served, own), self._share.run, owning, self._notice_freezes)
        self._ran_at = time.monotonic()
        async with election.running():
            tasks = [asyncio.create_task(_forever(loop)) for loop in loops]
            yield
            for task in tasks:
                task.cancel()
            with contextlib.suppress(errors.Error, OSError):
                await self._presence.leave()
            await self._bus.close()

    def _load(self, election: LeaderElection) -> tuple[int, int]:
        service = election.service
        return self._share.nodes, len(service.pipeline.registry.attempts if service else self._owner.jobs)

    async def _ask_owner(self, attempt: RemoteAttempt, kind: QuestionKind) -> bytes:
        subject, question = self._subjects.of_owner(attempt.owner, "questions"), (kind, attempt.outline.row.run)
        try:
            body = await self._bus.request(subject, msgpack.encode(question), self._key, _QUESTION_SECONDS)
        except BusError:
            raise NotFoundError(f"detector {attempt.owner}, which has this job, does not answer; try again") from None
        answer: bytes | str = msgpack.decode(body)
        if isinstance(answer, str):
            raise NotFoundError(answer)
        return answer

    async def _ask_leader(self, topic: str, body: bytes, timeout_seconds: float = _API_SECONDS) -> bytes:
        """Return the leader's response. Raises BusError."""
        if not self._bus.is_connected:
            raise BusError(self._outage.reason or f"the connection to the bus at {self.title} is lost")
        return await self._bus.request(self._subjects.of_leader(topic), body, self._key, timeout_seconds)

    async def _check(self) -> None:
        await self._bus.connect()
        try:
            await self._presence.renew(is_busy=True)
            store, version = msgpack.decode(await self._ask_leader("hello", b"", _HELLO_SECONDS))
        except BusError as error:
            if _OTHER_TOKEN in str(error):
                raise StallwatchError(f"cannot join the detectors at {self.title}: {_OTHER_TOKEN}") from None
            if isinstance(error, NoResponderError) or (self._presence.is_listed and not self._bus.denial):
                return  # there is no leader, or it is too busy to answer
            raise
        finally:
            await self._bus.close()
        if store != self._store:
            raise StallwatchError(
                f"cannot join the detectors at {self.title}: their database is {store}, "
                f"and this one's is {self._store}; "
                "give all the same --database, or give this one another --partition"
            )
        if version != __version__:
            say(f"the leader has version {version}, and this detector {__version__}; upgrade all of them")

    async def _keep_up(self, election: LeaderElection, served: dict[str, Handler], own: dict[str, Handler]) -> None:
        """Stay connected, listed, and subscribed to the slots, and to `served` as the leader or else to `own`."""
        while True:
            service = election.service
            if service:
                service.queries.live.ask_owner = self._ask_owner
            else:  # the leader's own loop sets it
                gc.set_threshold(budget.share_gc_threshold(self._share.nodes, self._owner.jobs))
            try:
                if not self._bus.is_connected:
                    self._subscriptions = {}
                    self._presence.forget_connection()
                    await self._bus.connect()
                try:
                    is_busy = service is not None and len(service.pipeline.registry.exporters) > budget.BUSY_EXPORTERS
                    self._spread_among(await self._presence.renew(is_busy))
                finally:  # while only JetStream fails, the slots stay where they are
                    await self._subscribe(served if service else own)
                if self._bus.denial:
                    raise BusError(self._bus.denial)
                if self._outage.record_success():
                    say(f"the bus at {self.title} works again")
            except (BusError, errors.Error, OSError) as error:
                problem = str(error) if isinstance(error, BusError) else f"the bus at {self.title} fails: {error}"
                if self._outage.record_failure(problem, time.monotonic()):
                    say(problem)
            await asyncio.sleep(_POLL_SECONDS)

    def _spread_among(self, detectors: list[str]) -> None:
        if detectors != self._detectors:
            self._detectors, self._slots = detectors, slots_of(self.name, detectors)

    async def _subscribe(self, served: dict[str, Handler]) -> None:
        """Subscribe to the slots and to `served`, and to nothing else.

        Two detectors may have a slot for a moment. Then both pass its batches on, and the leader takes each once.
        """
        subjects = self._subjects
        wanted = dict.fromkeys(map(subjects.batches, self._slots), self._receive) | served
        for subject in self._subscriptions.keys() - wanted.keys():
            await self._subscriptions.pop(subject).unsubscribe()
        for subject in wanted.keys() - self._subscriptions.keys():
            inboxes = subjects.detector_inboxes if subject in served else subjects.exporter_inboxes
            self._subscriptions[subject] = await self._bus.serve(subject, inboxes, wanted[subject])

    async def _notice_freezes(self) -> None:
        while True:
            self._note_turn()
            await asyncio.sleep(_POLL_SECONDS)

    def _note_turn(self) -> None:
        """After this process has stood still, drop the batches that have waited for it: they are old, and seem new."""
        now = time.monotonic()
        if now - self._ran_at > LAPSE_SECONDS + _POLL_SECONDS:
            self._drops_until = now + _DRAIN_SECONDS
        self._ran_at = now

    async def _receive(self, request: BusRequest) -> None:
        self._note_turn()
        if self._ran_at >= self._drops_until:
            await self._share.receive(request)

    async def _serve_as_leader(self, election: LeaderElection, topic: str, answer: Answer, request: BusRequest) -> None:
        if service := election.service:  # else another may be the leader by now
            await self._serve(topic, partial(answer, service), request)

    async def _serve(self, topic: str, answer: Callable[[bytes], Awaitable[bytes]], request: BusRequest) -> None:
        if (body := request.body(self._key, _REQUEST_BYTES)) is None:
            await self._bus.refuse_stranger(request.inbox, 401, _OTHER_TOKEN)
        elif topic in _IN_TURN:
            await self._respond(request, answer(body))
        elif len(self._api_requests) >= _MAX_API_REQUESTS:
            await self._bus.respond(request.inbox, self._key, b"it has too many requests", 503)
        else:
            task = asyncio.create_task(self._respond(request, answer(body)))
            self._api_requests.add(task)
            task.add_done_callback(self._api_requests.discard)

    async def _respond(self, request: BusRequest, answering: Awaitable[bytes]) -> None:
        try:
            body, status = await answering, 200
        except Exception as error:
            log.exception("a request of another detector has failed")
            body, status = f"it has failed: {type(error).__name__}".encode(), 500
        await self._bus.respond(request.inbox, self._key, body, status)

    async def _say_hello(self, service: Service, body: bytes) -> bytes:
        return msgpack.encode((self._store, __version__))


async def _take_summary(service: Service, body: bytes) -> bytes:
    assert service.summaries
    return msgpack.encode(service.summaries.take(_decode_summary(body), time.monotonic()))


async def _take_report(service: Service, body: bytes) -> bytes:
    assert service.summaries
    return encode(service.summaries.owners.take(_decode_report(body), time.monotonic()))


async def _forever(loop: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Start a loop again after an error. If it ended, this detector would keep its slots and pass nothing on."""
    while True:
        try:
            await loop()
        except Exception:
            log.exception("this detector's part on the bus has failed, and starts again")
        await asyncio.sleep(2 * _POLL_SECONDS)

"""A connection to NATS, with errors that name their cause."""

import asyncio
import contextlib
import itertools
import random
import secrets
import ssl
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import msgspec
from nats import errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from stallwatch.config.bus_address import BusAddress, addresses_of
from stallwatch.config.settings import Settings
from stallwatch.errors import StallwatchError
from stallwatch.process.listen import trusted_certificates

from . import sealing
from .frames import BusFrame, FrameJoiner, decode_frame, frames_of

_CONNECT_SECONDS = 4
_PING_SECONDS = 2
_BUFFER_BYTES = 64 << 20  # of each subscription. What does not fit is dropped, and its sender tries again
_RESPONSE_BYTES = 1 << 30  # the evidence of the largest job has a few hundred megabytes
_NO_RESPONDERS = "503"
_FAILURES = (OSError, errors.Error, asyncio.TimeoutError)
_UNREADABLE = (msgspec.MsgspecError, UnicodeError)


class BusError(StallwatchError):
    """A request failed. `status` is as in HTTP, or None if no detector has answered with the same token."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class NoResponderError(BusError):
    """Nobody is subscribed to the subject of a request."""


class BusRequest(NamedTuple):
    """A request that has yet to be opened."""

    sender: str
    data: bytes
    inbox: str

    def body(self, token: str | None, limit_bytes: int) -> bytes | None:
        """Return the body, or None if it was sealed with another token. Raises `sealing.TooLargeError`."""
        return sealing.opened(self.data, token, f"request {self.inbox}", limit_bytes)


class BusConnection:
    """Sends requests and responses. It never connects by itself, and a new connection has no subscriptions."""

    def __init__(self, settings: Settings, name: str, inboxes: str) -> None:
        """Responses arrive on subjects below `inboxes`. Raises StallwatchError if `tls_ca` is unusable."""
        assert settings.bus
        self._addresses = addresses_of(settings.bus.get_secret_value())
        self.title = ",".join(address.title for address in self._addresses)
        self._tls = trusted_certificates(settings) if any(item.is_tls for item in self._addresses) else None
        self._name, self._inbox = name, f"{inboxes}.{secrets.token_hex(12)}"
        self._numbers = itertools.count()
        self._awaited: dict[str, asyncio.Future[BusFrame | None]] = {}
        self._responses = FrameJoiner(_RESPONSE_BYTES)
        self.client = Client()
        self.denial = ""
        """What NATS has last forbidden this user on this connection."""

    @property
    def is_connected(self) -> bool:
        return self.client.is_connected

    async def connect(self) -> None:
        """Connect to any of the servers. Raises BusError."""
        await self.close()
        problems = []
        for address in random.sample(self._addresses, len(self._addresses)):
            self.client, self.denial = Client(), ""
            try:
                await asyncio.wait_for(self._connect_to(address), 2 * _CONNECT_SECONDS)
                return
            except (*_FAILURES, UnicodeError) as error:
                problems.append(f"cannot use the bus at {address.title}: {_reason(error, address)}")
                await self.close()
        raise BusError(min(problems))

    async def close(self) -> None:
        with contextlib.suppress(Exception):  # the library's own clean-up fails for a connection that was never made
            await asyncio.wait_for(self.client.close(), _PING_SECONDS)

    async def request(self, subject: str, body: bytes, token: str | None, timeout_seconds: float) -> bytes:
        """Return the body of the response. Raises BusError."""
        inbox = f"{self._inbox}.{next(self._numbers)}"
        data = sealing.sealed(body, token, f"request {inbox}")
        response = self._awaited[inbox] = asyncio.get_running_loop().create_future()
        try:
            for part in frames_of(data, self.client.max_payload, sealing.sender_of(token)):
                await asyncio.wait_for(self.client.publish(subject, part, inbox), timeout_seconds)
            frame = await asyncio.wait_for(response, timeout_seconds)
        except asyncio.TimeoutError:
            await self._close_if_dead()
            raise BusError(self.denial or f"no detector has answered on the bus at {self.title} in time") from None
        except _FAILURES:
            raise BusError(f"the connection to the bus at {self.title} is lost") from None
        finally:
            del self._awaited[inbox]
            self._responses.drop(inbox)
        if frame is None:
            raise NoResponderError(f"no detector listens to {subject} on the bus at {self.title}")
        return self._body_of(frame, token, inbox)

    async def serve(self, subject: str, inboxes: str, handle: Callable[[BusRequest], Awaitable[None]]) -> Subscription:
        """Call `handle` for one request after another, if it wants its response on a subject below `inboxes`.

        With any other subject, a sender could make this process publish where only this process may.
        """
        requests = FrameJoiner(_BUFFER_BYTES)

        async def receive(message: Msg) -> None:
            if message.reply.startswith(f"{inboxes}.") and (frame := _frame_in(message)):
                data = requests.add(message.reply, frame)
                if data is not None:
                    await handle(BusRequest(frame.sender, data, message.reply))

        return await self.client.subscribe(subject, cb=receive, pending_bytes_limit=_BUFFER_BYTES)

    async def respond(self, inbox: str, token: str | None, body: bytes, status: int = 200) -> None:
        """Send a response. With any status but 200, the body is the text of the error."""
        await self._send(inbox, sealing.sealed(body, token, f"response {status} {inbox}"), status, True)

    async def refuse_stranger(self, inbox: str, status: int, message: str) -> None:
        """Send an error to a sender whose token is not known."""
        await self._send(inbox, message.encode(errors="replace"), status, False)

    async def _send(self, inbox: str, data: bytes, status: int, is_sealed: bool) -> None:
        with contextlib.suppress(*_FAILURES):  # the sender asks again
            for part in frames_of(data, self.client.max_payload, "", status, is_sealed):
                await self.client.publish(inbox, part)

    async def _connect_to(self, address: BusAddress) -> None:
        options: dict[str, Any] = {"tls": self._tls} if address.is_tls else {}
        await self.client.connect(
            [address.title],
            error_cb=self._note_error,
            closed_cb=self._note_closed,
            name=self._name,
            allow_reconnect=False,
            max_reconnect_attempts=1,
            reconnect_time_wait=0,
            connect_timeout=_CONNECT_SECONDS,
            ping_interval=_PING_SECONDS,
            max_outstanding_pings=4,
            flush_timeout=_CONNECT_SECONDS,
            inbox_prefix=self._inbox,
            user=address.user,
            password=address.password,
            token=address.token,
            **options,
        )
        await self.client.subscribe(f"{self._inbox}.*", cb=self._take_response, pending_bytes_limit=_BUFFER_BYTES)

    async def _close_if_dead(self) -> None:
        try:
            await asyncio.wait_for(self.client.flush(_PING_SECONDS), _PING_SECONDS)
        except _FAILURES:
            await self.close()

    async def _note_error(self, error: Exception) -> None:
        if "permissions violation" in str(error).lower():
            self.denial = f"the bus at {self.title} does not allow this user that: {str(error).removeprefix('nats: ')}"

    async def _note_closed(self) -> None:
        for response in self._awaited.values():
            if not response.done():
                response.set_exception(errors.ConnectionClosedError())

    async def _take_response(self, message: Msg) -> None:
        response = self._awaited.get(message.subject)
        if response is None or response.done():
            return
        if message.headers and message.headers.get("Status") == _NO_RESPONDERS:
            response.set_result(None)
        elif (frame := _frame_in(message)) and (data := self._responses.add(message.subject, frame)) is not None:
            response.set_result(msgspec.structs.replace(frame, data=data))

    def _body_of(self, frame: BusFrame, token: str | None, inbox: str) -> bytes:
        body: bytes | None = frame.data
        if frame.is_sealed:
            try:
                body = sealing.opened(frame.data, token, f"response {frame.status} {inbox}", _RESPONSE_BYTES)
            except sealing.TooLargeError:
                raise BusError(f"an answer on the bus at {self.title} is over {_RESPONSE_BYTES:,} bytes") from None
        if body is None:
            raise BusError(f"an answer on the bus at {self.title} is not from a detector with this token")
        if frame.is_sealed and frame.status == 200:
            return body
        text = "".join(filter(str.isprintable, body[:300].decode(errors="replace")))
        # Anybody may have sent what is not sealed, so its status must not make an exporter drop its batch.
        status = frame.status if frame.is_sealed else None
        raise BusError(f"a detector on the bus at {self.title} answered {frame.status} {text}", status)


def _frame_in(message: Msg) -> BusFrame | None:
    try:
        return decode_frame(message.data)
    except _UNREADABLE:
        return None


def _reason(error: BaseException, address: BusAddress) -> str:
    """Return why a connection could not be made, and what to do."""
    text = str(error).removeprefix("nats: ").strip("'")
    if "authorization violation" in text.lower():
        has_any = address.user or address.token
        return (
            "it refuses this user or password" if has_any else "it needs a login: give nats://USER:PASSWORD@HOST:PORT"
        )
    if isinstance(error, errors.SecureConnWantedError):
        return "it does not offer TLS; give it a certificate, or use nats://"
    if isinstance(error, ssl.SSLCertVerificationError):
        advice = "set STALLWATCH_TLS_CA" if address.is_tls else "use tls://, and set STALLWATCH_TLS_CA"
        return f"its certificate is not trusted ({error.verify_message}); {advice}"
    if isinstance(error, errors.NoServersError):
        return "nothing answers there; check the host and the port, and that NATS runs"
    if isinstance(error, asyncio.TimeoutError) or "INFO" in text or "info message" in text:
        return "what answers there is not NATS, or it has stopped"
    return text or type(error).__name__

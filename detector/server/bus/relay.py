"""Passes the API's requests from any detector to the leader, which alone knows the whole fleet."""

from collections.abc import Awaitable, Callable
from dataclasses import replace

import httpx
from msgspec import Struct, msgpack
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from stallwatch.bus.connection import BusError, NoResponderError
from stallwatch.protocol.batch import BATCH_LIMIT_BYTES, STANDBY_HEADER
from stallwatch.protocol.tokens import Principal

from ..api.bodies import body_of
from ..api.endpoint import Endpoint

_REQUEST_HEADERS = ("authorization", "content-type", "host", "stallwatch-delay")

AskLeader = Callable[[bytes], Awaitable[bytes]]
"""Sends a request over the bus, and returns the response. Raises BusError."""


class _RelayedRequest(Struct, frozen=True):
    method: str
    path: str
    query: bytes
    headers: list[tuple[bytes, bytes]]
    body: bytes
    address: str


class _RelayedResponse(Struct, frozen=True):
    status: int
    headers: dict[str, str]
    body: bytes


def relaying(endpoint: Endpoint, is_leader: Callable[[], bool], ask: AskLeader) -> Endpoint:
    """Return the endpoint as one that the leader answers. Both detectors check the caller's token."""

    async def handle(request: Request, principal: Principal) -> object:
        if is_leader():
            return await endpoint.handle(request, principal)
        headers = [(name, value) for name, value in request.headers.raw if name.decode("latin-1") in _REQUEST_HEADERS]
        body = await body_of(request, BATCH_LIMIT_BYTES) if endpoint.body else b""
        address = request.client.host if request.client else ""
        relayed = _RelayedRequest(request.method, endpoint.path, request.scope["query_string"], headers, body, address)
        try:
            response = msgpack.decode(await ask(msgpack.encode(relayed)), type=_RelayedResponse)
        except NoResponderError:
            raise HTTPException(503, "no detector is the leader now", {STANDBY_HEADER: "1"}) from None
        except BusError as error:
            # With the header, a client tries another detector. A command may have been carried out, so it must not.
            may_repeat = request.method == "GET" or endpoint.checks_own_rate
            raise HTTPException(
                503, f"the leader cannot be asked: {error}", {STANDBY_HEADER: "1"} if may_repeat else None
            ) from None
        return Response(response.body, response.status, response.headers)

    return replace(endpoint, handle=handle)


async def answer(application: Starlette, body: bytes) -> bytes:
    """Return the leader's response to a relayed request."""
    request = msgpack.decode(body, type=_RelayedRequest)
    transport = httpx.ASGITransport(application, raise_app_exceptions=False, client=(request.address, 0))
    url = httpx.URL(scheme="http", host="localhost", path=request.path, query=request.query or None)
    response = await transport.handle_async_request(
        httpx.Request(request.method, url, headers=request.headers, content=request.body)
    )
    return msgpack.encode(_RelayedResponse(response.status_code, dict(response.headers), await response.aread()))

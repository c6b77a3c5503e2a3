"""The detector's HTTP routes."""

import asyncio
import contextlib
import hmac
import math
import time
from collections.abc import AsyncIterator

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from stallwatch.audit import Command
from stallwatch.errors import StallwatchError
from stallwatch.incident import REPORT_VERSION, Report
from stallwatch.messages import BATCH_LIMIT_BYTES, BATCH_VERSION, DELAY_HEADER, Batch

from .remediation.operators import Refused
from .scrape import DetectorCollector
from .service import Service


class _Versioned(msgspec.Struct):
    version: int


_decode_version = msgspec.msgpack.Decoder(_Versioned).decode
_decode_batch = msgspec.msgpack.Decoder(Batch).decode


def make_app(service: Service, token: str | None) -> Starlette:
    registry = CollectorRegistry()
    registry.register(DetectorCollector(service))

    def authorise(request: Request) -> None:
        given = request.headers.get("Authorization", "").encode("latin-1")
        if token and not hmac.compare_digest(given, f"Bearer {token}".encode()):
            raise HTTPException(401, "wrong or missing token: set STALLWATCH_TOKEN", {"WWW-Authenticate": "Bearer"})

    async def post_batch(request: Request) -> Response:
        try:
            authorise(request)
            now, delay = time.monotonic(), _delay(request)
            batch = _batch(await _body(request))
        except HTTPException:
            service.batches["refused"] += 1
            raise
        service.batches["accepted"] += 1
        return _json(service.take(batch, delay, now))

    async def get_incidents(request: Request) -> Response:
        authorise(request)
        return _json(Report(REPORT_VERSION, await service.incidents(request.query_params.get("id", ""))))

    async def get_news(request: Request) -> Response:
        authorise(request)
        return _json(service.news(request.query_params.get("exporter", "")))

    async def post_command(request: Request) -> Response:
        authorise(request)
        # A page in a browser cannot send this type to another site, and always names its origin.
        if (
            request.headers.get("Content-Type", "").partition(";")[0] != "application/json"
            or "Origin" in request.headers
        ):
            raise HTTPException(415, "a command is application/json, and does not come from a browser")
        try:
            return _json(await service.command(msgspec.json.decode(await _body(request), type=Command)))
        except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
            raise HTTPException(400, f"malformed command: {error}"[:500]) from None
        except Refused as error:
            raise HTTPException(409, str(error)) from None

    async def get_audit(request: Request) -> Response:
        authorise(request)
        after = request.query_params.get("after", "0")
        if not (after.isascii() and after.isdecimal() and len(after) < 18):
            raise HTTPException(400, "`after` must be the number of an entry")
        return _json(await service.audit(int(after)))

    async def get_status(request: Request) -> Response:
        authorise(request)
        return _json(service.status(request.query_params.get("exporter")))

    async def get_metrics(request: Request) -> Response:
        authorise(request)
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    async def get_health(request: Request) -> Response:
        return _json({"status": "up"})

    @contextlib.asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        loops = (service.judge_forever(), service.save_forever(), service.act_forever())
        tasks = [asyncio.create_task(loop) for loop in loops]
        yield
        for task in tasks:
            task.cancel()
        await service.finish()

    routes = [
        Route("/api/v1/batches", post_batch, methods=["POST"]),
        Route("/api/v1/incidents", get_incidents),
        Route("/api/v1/status", get_status),
        Route("/api/v1/news", get_news),
        Route("/api/v1/commands", post_command, methods=["POST"]),
        Route("/api/v1/audit", get_audit),
        Route("/metrics", get_metrics),
        Route("/healthz", get_health),
    ]
    return Starlette(
        routes=routes, lifespan=lifespan, exception_handlers={HTTPException: _error, StallwatchError: _error}
    )


def _json(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")


def _error(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return _json({"error": str(error)}, 503)
    response = _json({"error": error.detail}, error.status_code)
    response.headers.update(error.headers or {})
    return response


async def _body(request: Request) -> bytes:
    too_large = HTTPException(413, f"the batch is too large: the limit is {BATCH_LIMIT_BYTES:,} bytes")
    declared = request.headers.get("Content-Length", "")
    if declared.isdecimal() and int(declared) > BATCH_LIMIT_BYTES:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > BATCH_LIMIT_BYTES:
                raise too_large
    except ClientDisconnect:
        raise HTTPException(400, "the batch was cut short") from None
    return bytes(body)


def _delay(request: Request) -> float:
    with contextlib.suppress(ValueError):
        delay = float(request.headers.get(DELAY_HEADER, "0"))
        if math.isfinite(delay) and delay >= 0:
            return delay
    raise HTTPException(400, f"the {DELAY_HEADER} header must be a number of seconds")


def _batch(body: bytes) -> Batch:
    try:
        version = _decode_version(body).version
        if version != BATCH_VERSION:
            raise HTTPException(422, f"batch version {version} is unknown: this detector reads version {BATCH_VERSION}")
        return _decode_batch(body)
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise HTTPException(400, f"malformed batch (MessagePack is expected): {error}"[:500]) from None

"""The detector's HTTP routes."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from stallwatch.messages import BATCH_VERSION, DELAY_HEADER, Batch

from .people_api import Access, people_routes
from .scrape import DetectorCollector
from .service import Service
from .serving import ERROR_HANDLERS, as_json, body_of


class _Versioned(msgspec.Struct):
    version: int


_decode_version = msgspec.msgpack.Decoder(_Versioned).decode
_decode_batch = msgspec.msgpack.Decoder(Batch).decode


def make_app(service: Service, access: Access) -> Starlette:
    registry = CollectorRegistry()
    registry.register(DetectorCollector(service))

    async def post_batch(request: Request) -> Response:
        try:
            access.check(request)
            now, delay = time.monotonic(), _delay(request)
            batch = _batch(await body_of(request))
        except HTTPException:
            service.batches["refused"] += 1
            raise
        service.batches["accepted"] += 1
        return as_json(service.take(batch, delay, now))

    async def get_news(request: Request) -> Response:
        access.check(request)
        return as_json(service.news(request.query_params.get("exporter", "")))

    async def get_status(request: Request) -> Response:
        access.check(request)
        return as_json(service.status(request.query_params.get("exporter")))

    async def get_metrics(request: Request) -> Response:
        access.check(request)
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    async def get_health(request: Request) -> Response:
        return as_json({"status": "up"})

    @contextlib.asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        loops = (service.judge_forever(), service.act_forever(), service.post_bulletins_forever())
        watching = [asyncio.create_task(loop) for loop in loops]
        loops_of_telling = (service.save_forever(), *(courier.run() for courier in service.notifier.couriers))
        telling = [asyncio.create_task(loop) for loop in loops_of_telling]
        yield
        for task in watching:
            task.cancel()
        await service.finish()
        for task in telling:
            task.cancel()
        await service.save()

    routes = [
        Route("/api/v1/batches", post_batch, methods=["POST"]),
        Route("/api/v1/status", get_status),
        Route("/api/v1/news", get_news),
        *people_routes(service, access),
        Route("/metrics", get_metrics),
        Route("/healthz", get_health),
    ]
    return Starlette(routes=routes, lifespan=lifespan, exception_handlers=ERROR_HANDLERS)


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

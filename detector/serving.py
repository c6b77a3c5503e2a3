"""What the detector's routes share: bodies, errors, and the server."""

import socket
from collections.abc import Callable, Mapping
from typing import Any, Final

import msgspec
import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from stallwatch.errors import StallwatchError
from stallwatch.messages import BATCH_LIMIT_BYTES
from stallwatch.supervision import Supervisor


def as_json(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")


def _error(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return as_json({"error": str(error)}, 503)
    response = as_json({"error": error.detail}, error.status_code)
    response.headers.update(error.headers or {})
    return response


ERROR_HANDLERS: Final[Mapping[Any, Callable[[Request, Exception], Response]]] = {
    HTTPException: _error,
    StallwatchError: _error,
}


async def body_of(request: Request) -> bytes:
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


def serve(app: Starlette, listener: socket.socket, supervisor: Supervisor | None) -> None:
    config = uvicorn.Config(
        app,
        loop="uvloop",
        http="httptools",
        ws="none",
        log_config=None,
        access_log=False,
        timeout_keep_alive=60,
        timeout_graceful_shutdown=3,
    )
    server = uvicorn.Server(config)
    if supervisor:
        supervisor.when_gone(lambda: setattr(server, "should_exit", True))
    server.run([listener])

"""The routes that exporters, `run`, Prometheus and probes use."""

import contextlib
import math
import time

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from stallwatch.protocol.batch import BATCH_LIMIT_BYTES, DELAY_HEADER, STANDBY_HEADER, Batch
from stallwatch.protocol.overview import Status
from stallwatch.protocol.replies import Reply, RunStatus
from stallwatch.protocol.tokens import Principal

from ..auth.admission import Refusal, exporter_of, for_sender
from ..auth.authenticator import Authenticator
from ..leader import LeaderElection
from ..metrics import Scrapes
from ..service import Service
from .batches import decoded_batch
from .bodies import body_of, is_json
from .endpoint import READERS, Endpoint

_RUN = {"exporter": "The exporter of a `run`. A job's token must give it."}


def active_service(election: LeaderElection) -> Service:
    """Return the service if this detector is the leader. A standby raises HTTPException 503."""
    if service := election.service:
        return service
    # With a new connection, a client behind a load balancer may reach the active one.
    raise HTTPException(
        503, "this detector is a standby; use the active one", {STANDBY_HEADER: "1", "Connection": "close"}
    )


def ingest_endpoints(election: LeaderElection, authenticator: Authenticator, scrapes: Scrapes) -> list[Endpoint]:
    counts = scrapes.batches

    async def batches(request: Request, principal: Principal) -> Reply:
        now, delay = time.monotonic(), _delay(request)
        batch, service = (
            decoded_batch(await body_of(request, BATCH_LIMIT_BYTES), is_json(request)),
            active_service(election),
        )
        authenticator.check_rate((principal, batch.exporter))
        try:
            batch = service.admit(batch, principal, now)
        except Refusal as refusal:
            raise HTTPException(refusal.status, str(refusal)) from None
        counts["accepted"] += 1
        return for_sender(service.ingest(batch, delay, now))

    async def run_status(request: Request, principal: Principal) -> RunStatus:
        return active_service(election).run_status(_exporter(request, principal) or "")

    async def status(request: Request, principal: Principal) -> Status:
        return active_service(election).queries.status(_exporter(request, principal))

    async def metrics(request: Request, principal: Principal) -> Response:
        return Response(await scrapes.text(election.service), media_type=CONTENT_TYPE_LATEST)

    async def health(request: Request, principal: Principal) -> dict[str, str]:
        return {"status": "up", "role": "active" if election.service else "standby"}

    async def readiness(request: Request, principal: Principal) -> dict[str, str]:
        active_service(election)
        return {"role": "active"}

    return [
        Endpoint(
            "POST",
            "/api/v1/batches",
            "report",
            ("node", "job", "anonymous"),
            Reply,
            batches,
            body=Batch,
            checks_own_rate=True,
            on_refusal=lambda: counts.update(["refused"]),
        ),
        Endpoint("GET", "/api/v1/status", "read the monitoring status", (*READERS, "job"), Status, status, _RUN),
        Endpoint("GET", "/api/v1/news", "read a run's verdicts", (*READERS, "job"), RunStatus, run_status, _RUN),
        Endpoint("GET", "/metrics", "read metrics", READERS, str, metrics),
        Endpoint("GET", "/healthz", "see that it runs", (), dict[str, str], health),
        Endpoint("GET", "/readyz", "see that it is the active detector", (), dict[str, str], readiness),
    ]


def _exporter(request: Request, principal: Principal) -> str | None:
    """Return the detector's name for the exporter that the request asks about. A job's token must name one."""
    name = request.query_params.get("exporter")
    if principal.role == "job" and not name:
        raise HTTPException(403, "this is the token of a job, which may read only about its own `run`")
    return exporter_of(principal, name) if name else None


def _delay(request: Request) -> float:
    """Return for how many seconds the batch waited in its exporter."""
    with contextlib.suppress(ValueError):
        delay = float(request.headers.get(DELAY_HEADER, "0"))
        if math.isfinite(delay) and delay >= 0:
            return delay
    raise HTTPException(400, f"the {DELAY_HEADER} header must be a number of seconds")

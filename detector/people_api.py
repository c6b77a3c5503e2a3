"""The routes that commands and dashboards use. A detector and the reader of a state directory both serve them."""

import hmac
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from stallwatch.audit import AuditEntry, Command, Receipt, Standing
from stallwatch.exhibit import Exhibit
from stallwatch.incident import REPORT_VERSION, Incident, Report
from stallwatch.overview import Overview

from .remediation.operators import Refused
from .serving import as_json, body_of


class Records(Protocol):
    async def incidents(self, id_prefix: str) -> list[Incident]: ...
    async def audit(self, after: int) -> list[AuditEntry]: ...
    async def exhibit(self, incident_id: str) -> Exhibit: ...
    async def evidence(self, incident_id: str) -> bytes: ...
    async def overview(self) -> Overview: ...
    async def command(self, command: Command) -> Receipt: ...


@dataclass(frozen=True)
class Access:
    token: str | None
    operator: Callable[[], tuple[str | None, str]]  # the token, and where it is found
    only_operators_act: bool = False

    def is_operator(self, request: Request) -> bool:
        return _carries(request, self.operator()[0])

    def check(self, request: Request, acts: bool = False) -> None:
        is_enough = not (acts and self.only_operators_act) and (not self.token or _carries(request, self.token))
        if not is_enough and not self.is_operator(request):
            raise HTTPException(401, "wrong or missing token: set STALLWATCH_TOKEN", {"WWW-Authenticate": "Bearer"})


def _carries(request: Request, token: str | None) -> bool:
    given = request.headers.get("Authorization", "").encode("latin-1")
    return bool(token) and hmac.compare_digest(given, f"Bearer {token}".encode())


def people_routes(records: Records, access: Access) -> list[Route]:
    async def get_incidents(request: Request) -> Response:
        access.check(request)
        return as_json(Report(REPORT_VERSION, await records.incidents(request.query_params.get("id", ""))))

    async def get_exhibit(request: Request) -> Response:
        access.check(request)
        return as_json(await records.exhibit(request.query_params.get("id", "")))

    async def get_evidence(request: Request) -> Response:
        access.check(request)
        return Response(await records.evidence(request.query_params.get("id", "")), media_type="application/json")

    async def get_overview(request: Request) -> Response:
        access.check(request)
        return as_json(await records.overview())

    async def get_audit(request: Request) -> Response:
        access.check(request)
        after = request.query_params.get("after", "0")
        if not (after.isascii() and after.isdecimal() and len(after) < 18):
            raise HTTPException(400, "`after` must be the number of an entry")
        return as_json(await records.audit(int(after)))

    async def get_standing(request: Request) -> Response:
        access.check(request)
        return as_json(Standing(access.is_operator(request), access.operator()[1]))

    async def post_command(request: Request) -> Response:
        access.check(request, acts=True)
        # A page in a browser cannot send this type to another site, and always names its origin.
        is_json = request.headers.get("Content-Type", "").partition(";")[0] == "application/json"
        if not is_json or "Origin" in request.headers:
            raise HTTPException(415, "a command is application/json, and does not come from a browser")
        try:
            return as_json(await records.command(msgspec.json.decode(await body_of(request), type=Command)))
        except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
            raise HTTPException(400, f"malformed command: {error}"[:500]) from None
        except Refused as error:
            raise HTTPException(409, str(error)) from None

    return [
        Route("/api/v1/incidents", get_incidents),
        Route("/api/v1/exhibit", get_exhibit),
        Route("/api/v1/evidence", get_evidence),
        Route("/api/v1/overview", get_overview),
        Route("/api/v1/audit", get_audit),
        Route("/api/v1/standing", get_standing),
        Route("/api/v1/commands", post_command, methods=["POST"]),
    ]

"""Identifies the sender of a request, and refuses those who may not make it."""

import importlib
import time
from collections.abc import Awaitable, Callable, Collection
from typing import TYPE_CHECKING

from starlette.exceptions import HTTPException
from starlette.requests import Request

from stallwatch.bus.sealing import ROOT_SENDER
from stallwatch.config.settings import Settings
from stallwatch.errors import StallwatchError
from stallwatch.process.listen import is_loopback
from stallwatch.protocol import tokens
from stallwatch.protocol.tokens import Principal, Role

from ..problems import Problems
from .rate_limit import RateLimiter
from .revocation import Revocations

if TYPE_CHECKING:
    from .pods import PodTokens

_CHALLENGE = {"WWW-Authenticate": "Bearer"}
_MAX_VERIFIED = 65536
_WRONG_TOKEN = "wrong or missing token: set STALLWATCH_TOKEN to one from `stallwatch token`"


class Authenticator:
    """Checks a request's token, role and rate."""

    def __init__(
        self,
        settings: Settings,
        root: Callable[[], tuple[str | None, str]],
        is_local: bool,
        viewer: str | None = None,
        revoked_elsewhere: Callable[[], Awaitable[Collection[str]]] | None = None,
    ) -> None:
        """`root` returns the signing token, and a hint on where operators get theirs.

        `is_local` says that the server listens only on loopback. `viewer` is the token of the dashboard that started
        this server; with one, no request is anonymous. `revoked_elsewhere` returns the tokens that another process has
        revoked.
        """
        self.revocations = Revocations(settings)
        self._revoked_elsewhere = revoked_elsewhere
        self._given = settings.read_token() if viewer else None
        self.root = root
        self._verified: dict[tuple[str, str], Principal] = {}  # by the signing token and the given one
        self._is_local = is_local
        self._viewer = viewer
        self._is_open = viewer is None and settings.allow_anonymous
        self._rates = RateLimiter(settings.limits.requests_per_second)
        self._pods = _pod_tokens(settings.exporter_account) if settings.exporter_account and not viewer else None

    def show_problems_in(self, problems: Problems) -> None:
        """Show there when tokens cannot be checked."""
        if self._pods:
            self._pods.show_problems_in(problems)

    async def principal(self, request: Request, allowed: Collection[Role], purpose: str) -> Principal:
        """Return who sent the request.

        Raises HTTPException unless their role is `allowed` or they have the root token.
        """
        if "Origin" in request.headers or request.headers.get("Sec-Fetch-Site", "none") != "none":
            raise HTTPException(
                403, "the detector does not answer requests from a web page; use the explorer or a command"
            )
        principal = await self._identified(request)
        if not isinstance(principal, Principal):
            if not self._is_open:
                self.check_rate(("refused", _address(request)))
                message = f"this pod's token is refused: {principal}" if principal else _WRONG_TOKEN
                raise HTTPException(401, message, _CHALLENGE)
            principal = Principal("anonymous")
            # Any site can make its own name resolve to 127.0.0.1. Its pages then send that name.
            if self._is_local and not is_loopback(_host_of(request)):
                raise HTTPException(403, "without a token, this detector answers only as localhost or 127.0.0.1")
        if await self._is_revoked(principal):
            raise HTTPException(401, "this token is revoked", _CHALLENGE)
        if principal.role == "anonymous" and principal.role not in allowed:
            advice = f"{self.root()[1]} Set STALLWATCH_TOKEN, or give the command --state-dir."
            raise HTTPException(401, f"only an operator's token may {purpose}. {advice}", _CHALLENGE)
        if principal.role != "root" and principal.role not in allowed:
            raise HTTPException(403, f"this is the token of a {principal.role}, which may not {purpose}")
        return principal

    async def bus_sender(self, sender: str) -> tuple[Principal, str | None]:
        """Return whom a message on the bus names as its sender, and the token that it must be sealed with.

        Raises HTTPException if that is nobody's. Open the message, and then call `check_bus_sender`.
        """
        root = self.root()[0]
        if sender == "" and self._is_open:
            return Principal("anonymous"), None
        if root and sender == ROOT_SENDER:
            return Principal("root"), root
        if root and (token := tokens.completed(sender, root)) and (principal := self._signed_with(root, token)):
            return principal, token
        found = await self._pod_with(sender, "bus")
        if isinstance(found, Principal):
            return found, sender
        raise HTTPException(401, f"this pod's token is refused: {found}" if found else _WRONG_TOKEN)

    async def check_bus_sender(self, principal: Principal, is_proven: bool) -> None:
        """Raise HTTPException unless the message `is_proven` to be from `principal`, who may report on the bus."""
        if not is_proven:
            raise HTTPException(401, _WRONG_TOKEN)
        if await self._is_revoked(principal):
            raise HTTPException(401, "this token is revoked")
        if principal.role not in ("node", "root", "anonymous"):
            raise HTTPException(403, f"this is the token of a {principal.role}, which may not report on the bus")

    def check_rate(self, caller: tuple[object, ...]) -> None:
        """Count a request of this caller. Raises HTTPException 429 if they are over the rate limit."""
        if not self._rates.allow(caller, time.monotonic()):
            message = f"too many requests: limits.requests_per_second is {self._rates.per_second:g}"
            raise HTTPException(429, message, {"Retry-After": "1"})

    async def _is_revoked(self, principal: Principal) -> bool:
        if principal.role in ("root", "anonymous"):
            return False
        name = f"{principal.role}:{principal.name}"
        return name in self.revocations.current() or bool(
            self._revoked_elsewhere and name in await self._revoked_elsewhere()
        )

    def _signed_with(self, root: str, given: str) -> Principal | None:
        """Return whose token this is. A valid one is remembered, since each of thousands of nodes sends it often."""
        principal = self._verified.get((root, given))
        if principal is None and (principal := tokens.principal_of(given, root)):
            if len(self._verified) >= _MAX_VERIFIED:
                self._verified.clear()
            self._verified[root, given] = principal
        return principal

    async def _identified(self, request: Request) -> Principal | str | None:
        """Return whose token the request carries, why a pod's token is refused, or None if it has no valid one."""
        scheme, _, token = request.headers.get("Authorization", "").encode("latin-1").partition(b" ")
        given = token.decode(errors="replace").strip()
        if scheme.lower() != b"bearer" or not given:
            return None
        if self._viewer and tokens.are_equal(given, self._viewer):
            return Principal("viewer", "dashboard")
        if (root := self.root()[0]) and (principal := self._signed_with(root, given)):
            return principal
        if self._given and tokens.are_equal(given, self._given) and (principal := tokens.claimed_principal(given)):
            # A dashboard was given this token, and lacks the one that signed it. It may read while it is not revoked.
            return None if await self._is_revoked(principal) else Principal("viewer", principal.name)
        return await self._pod_with(given, _address(request))

    async def _pod_with(self, token: str, address: str | None) -> Principal | str | None:
        """Return the pod whose token this is, why it is refused, or None if it is no pod's."""
        if self._pods is None or token.count(".") != 2:  # not a JWT
            return None
        if principal := self._pods.known(token):
            return principal
        self.check_rate(("reviewed", address))
        return await self._pods.review(token)


def caller_of(request: Request, principal: Principal, is_about_a_run: bool) -> tuple[object, ...]:
    """Return the key by which a request is rate-limited.

    It includes the `run`, since many share a token and an address.
    """
    return principal, _address(request), request.query_params.get("exporter") if is_about_a_run else None


def _address(request: Request) -> str | None:
    return request.client.host if request.client else None


def _host_of(request: Request) -> str:
    host = request.headers.get("Host", "localhost").lower()
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]


def _pod_tokens(exporter_account: str) -> "PodTokens":
    try:
        reviewer: PodTokens = importlib.import_module(".pods", __package__).PodTokens(exporter_account)
    except ModuleNotFoundError as error:
        raise StallwatchError(f"exporter_account needs {error.name}: pip install 'stallwatch[kubernetes]'") from None
    return reviewer

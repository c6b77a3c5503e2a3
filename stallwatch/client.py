"""The client of the detector's HTTP API."""

import contextlib
import gzip
import ssl
import time
from collections.abc import Iterator
from datetime import datetime
from typing import Any, TypeVar

import httpx
import msgspec
from msgspec.structs import replace

from stallwatch.config.settings import Settings
from stallwatch.errors import NotFoundError, StallwatchError
from stallwatch.incident import Incident
from stallwatch.process import local_tokens
from stallwatch.process.listen import needs_no_proxy, trusted_certificates
from stallwatch.protocol.batch import BATCH_SECONDS, DELAY_HEADER, STANDBY_HEADER
from stallwatch.protocol.blame import Blame
from stallwatch.protocol.charts import IncidentCharts
from stallwatch.protocol.commands import ActionEffects, AuditEntry, Command, CommandResult, TokenInfo
from stallwatch.protocol.incident_query import IncidentPage, IncidentQuery
from stallwatch.protocol.node_tests import Figure, NodeStanding, NodeTest
from stallwatch.protocol.overview import Overview, Status
from stallwatch.protocol.replies import Reply, RunStatus
from stallwatch.protocol.runs import LostTime, RunDetails, RunPage, RunQuery
from stallwatch.protocol.stacks import JobStacks

Message = TypeVar("Message")

_PLAIN_BYTES_PER_SECOND = 8192  # below this rate, compression is not worth the detector's time to undo it
_FAILOVER_SECONDS = 8.0  # a frozen detector still accepts connections; after this long a standby has taken over
_STANDBY_TRIES = 12  # behind a load balancer, each new connection may reach another detector
_TOKEN_RELOAD_SECONDS = 30.0  # how often the token file is read again
_PAGE_INCIDENTS = 1000


class DetectorError(StallwatchError):
    """A request to the detector failed. `status` is the HTTP status, or None if there was no usable answer."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class ClientToken:
    """The token of the settings. Its file is read again now and then, so that a new token needs no restart."""

    def __init__(self, settings: Settings) -> None:
        """Raises StallwatchError if the token is unusable."""
        self._settings, self._token, self._read_at = settings, settings.read_token(), time.monotonic()

    def current(self) -> str | None:
        if time.monotonic() - self._read_at > _TOKEN_RELOAD_SECONDS:
            with contextlib.suppress(StallwatchError):  # keep the old token while the file is being replaced
                self._token, self._read_at = self._settings.read_token(), time.monotonic()
        return self._token


class DetectorClient:
    """Calls a detector, and fails over to its standbys. Every request raises `DetectorError` if it fails."""

    def __init__(self, url: str, settings: Settings, timeout_seconds: float = 5.0) -> None:
        """`url` may list a detector and its standbys. Raises StallwatchError if the token or `tls_ca` is unusable."""
        addresses = [httpx.URL(part.strip()) for part in url.split(",")]
        self.url = ",".join(str(address.copy_with(userinfo=b"")) for address in addresses)
        if len(addresses) > 1:
            timeout_seconds = min(timeout_seconds, _FAILOVER_SECONDS)
        self._detectors = [
            httpx.Client(
                base_url=address,
                timeout=timeout_seconds,
                verify=_tls_verification(address, settings),
                trust_env=not needs_no_proxy(address.host),  # clusters set HTTP_PROXY to reach the internet
            )
            for address in addresses
        ]
        self._active = 0
        self._batch_seconds = BATCH_SECONDS
        self._settings = settings
        self._token = ClientToken(settings)

    def send_batch(self, batch: bytes, delay_seconds: float) -> Reply:
        """Send an encoded batch that has waited `delay_seconds` in the exporter's buffer."""
        headers = {"Content-Type": "application/msgpack", DELAY_HEADER: f"{delay_seconds:.4f}"}
        body, encoding = batch_body(batch, self._batch_seconds)
        reply = self._call("POST", "batches", Reply, content=body, headers=headers | encoding)
        self._batch_seconds = reply.batch_seconds
        return reply

    def run_status(self, run_id: str) -> RunStatus:
        """Return the incidents and the directives for one `stallwatch run`."""
        return self._call("GET", "news", RunStatus, params={"exporter": run_id})

    def command(self, command: Command) -> CommandResult:
        headers = {"Content-Type": "application/json"}
        return self._call("POST", "commands", CommandResult, content=msgspec.json.encode(command), headers=headers)

    def audit(self, after: int = 0) -> list[AuditEntry]:
        """Return the audit log's entries whose number is above `after`."""
        return self._call("GET", "audit", list[AuditEntry], params={"after": after})

    def find(self, id_prefix: str) -> list[Incident]:
        """Return the incidents whose id starts with `id_prefix`."""
        return list(self.incidents(IncidentQuery(id_prefix)))

    def incidents(self, query: IncidentQuery) -> Iterator[Incident]:
        """Yield every incident that matches, page by page. The query's `limit` is ignored."""
        query = replace(query, limit=_PAGE_INCIDENTS)
        while True:
            yield from (page := self.page(query)).incidents
            if page.next is None:
                return
            query = replace(query, cursor=page.next)

    def page(self, query: IncidentQuery) -> IncidentPage:
        return self._call("GET", "incidents", IncidentPage, params=query.parameters())

    def blame(self, since: datetime | None) -> list[Blame]:
        """Return the incidents that name a node. With `since`, only those that may have changed since then."""
        return self._call("GET", "blame", list[Blame], params=IncidentQuery(since=since).parameters())

    def effects(self, incident_id: str) -> ActionEffects:
        return self._call("GET", "effects", ActionEffects, params={"id": incident_id})

    def status(self, exporter: str | None = None) -> Status:
        """Return what is monitored and what is not, for the fleet or for the `run` of one exporter."""
        return self._call("GET", "status", Status, params={"exporter": exporter} if exporter else {})

    def charts(self, incident_id: str) -> IncidentCharts:
        return self._call("GET", "exhibit", IncidentCharts, params={"id": incident_id})

    def evidence(self, incident_id: str) -> bytes:
        """Return an incident's evidence as raw JSON, whose types only the detector knows."""
        return bytes(self._call("GET", "evidence", msgspec.Raw, params={"id": incident_id}))

    def runs(self, query: RunQuery) -> RunPage:
        return self._call("GET", "runs", RunPage, params=query.parameters())

    def run(self, job: str) -> RunDetails:
        """Return the run with this id, or the newest of this job. Raises NotFoundError, as the next three do."""
        return self._call("GET", "run", RunDetails, params={"job": job})

    def stacks(self, job: str) -> JobStacks:
        return self._call("GET", "stacks", JobStacks, params={"job": job})

    def job_trace(self, job: str) -> bytes:
        """Return a running job's latest steps in the Chrome trace format."""
        return bytes(self._call("GET", "trace", msgspec.Raw, params={"job": job}))

    def incident_trace(self, incident_id: str) -> bytes:
        return bytes(self._call("GET", "trace", msgspec.Raw, params={"incident": incident_id}))

    def lost_time(self, query: RunQuery) -> LostTime:
        return self._call("GET", "losses", LostTime, params=query.parameters())

    def node_record(self, node: str) -> NodeStanding:
        return self._call("GET", "node", NodeStanding, params={"node": node})

    def past_figures(self, node: str) -> list[Figure]:
        return self._call("GET", "past-figures", list[Figure], params={"node": node})

    def save_node_test(self, test: NodeTest) -> None:
        headers = {"Content-Type": "application/json"}
        self._call("POST", "node-tests", dict[str, str], content=msgspec.json.encode(test), headers=headers)

    def overview(self) -> Overview:
        return self._call("GET", "overview", Overview)

    def token_info(self) -> TokenInfo:
        """Return the role and the name of this client's token."""
        return self._call("GET", "standing", TokenInfo)

    def _call(self, method: str, path: str, response_type: type[Message], **options: Any) -> Message:
        response = self._request(method, path, options.pop("headers", {}), **options)
        if not response.is_success:
            detail = response.text
            with contextlib.suppress(msgspec.MsgspecError, KeyError):
                detail = msgspec.json.decode(response.content, type=dict[str, str])["error"]
                if response.status_code == 409:  # a refused command, whose reason is a whole message
                    raise DetectorError(detail, 409)
                if response.status_code == 404 and detail != response.reason_phrase:  # else the route is unknown
                    raise NotFoundError(detail)
            reason = f"{response.status_code} {detail[:300].strip()}"
            raise DetectorError(f"the detector at {self.url} answered {reason}", response.status_code)
        try:
            return msgspec.json.decode(response.content, type=response_type)
        except msgspec.MsgspecError as error:
            raise DetectorError(f"{self.url} does not answer like a Stallwatch detector: {error}") from error

    def _request(self, method: str, path: str, headers: dict[str, Any], **options: Any) -> httpx.Response:
        """Send a request to the leader, trying the next detector when one is down or is a standby."""
        detectors, first = self._detectors, self._active
        standby, failures = None, {}
        for attempt in range(_STANDBY_TRIES * len(detectors)):
            if (index := (first + attempt) % len(detectors)) in failures:
                continue
            try:
                all_headers = headers | self._authorization(detectors[index].base_url)
                response = detectors[index].request(method, f"/api/v1/{path}", headers=all_headers, **options)
            except httpx.HTTPError as error:
                failures[index] = error
                if path == "commands" and not isinstance(error, httpx.ConnectError):
                    break  # the command may have been carried out, so do not send it twice
                continue
            if STANDBY_HEADER not in response.headers:
                self._active = index
                return response
            standby = response
            if len(detectors) > 1 and attempt >= len(detectors) - 1:
                break
        if failures or standby is None:
            self._active = (first + 1) % len(detectors)
            raise DetectorError(f"no answer from the detector at {self.url}: {next(iter(failures.values()))}")
        return standby

    def _authorization(self, address: httpx.URL) -> dict[str, Any]:
        token = self._token.current() or local_tokens.find(self._settings, address.host, address.port)
        return {"Authorization": f"Bearer {token}".encode()} if token else {}


def batch_body(batch: bytes, batch_seconds: float) -> tuple[bytes, dict[str, str]]:
    """Return a batch's request body, gzipped if it is large, and the headers that say so."""
    if len(batch) <= _PLAIN_BYTES_PER_SECOND * batch_seconds:
        return batch, {}
    return gzip.compress(batch, compresslevel=1), {"Content-Encoding": "gzip"}


def _tls_verification(address: httpx.URL, settings: Settings) -> ssl.SSLContext | bool:
    """Return httpx's `verify` option for this address."""
    if address.scheme != "https":
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # empty and unused: loading certificates would delay a job
    return trusted_certificates(settings) if settings.tls_ca else True

"""The detector's HTTP API, for the components that call it."""

import contextlib
import ssl
from typing import Any, TypeVar

import httpx
import msgspec

from stallwatch.audit import AuditEntry, Command, Receipt, Standing
from stallwatch.errors import StallwatchError
from stallwatch.exhibit import Exhibit
from stallwatch.incident import Incident, Report, Status
from stallwatch.messages import DELAY_HEADER, Reply, RunNews
from stallwatch.overview import Overview
from stallwatch.settings import Settings
from stallwatch.sockets import is_loopback

Message = TypeVar("Message")


class DetectorError(StallwatchError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class DetectorClient:
    def __init__(self, url: str, settings: Settings, timeout_seconds: float = 5.0) -> None:
        address = httpx.URL(url)
        self.url = str(address.copy_with(userinfo=b""))
        self._http = httpx.Client(
            base_url=url,
            headers={b"Authorization": f"Bearer {settings.token.get_secret_value()}".encode()}
            if settings.token
            else {},
            timeout=timeout_seconds,
            # Loading certificates would delay the job's start. Plain HTTP gets a context that trusts nobody.
            verify=address.scheme == "https" or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            trust_env=not is_loopback(address.host),  # clusters set HTTP_PROXY, and a proxy cannot reach our loopback
        )

    def send_batch(self, batch: bytes, delay_seconds: float) -> Reply:
        headers = {"Content-Type": "application/msgpack", DELAY_HEADER: f"{delay_seconds:.4f}"}
        return self._call("POST", "batches", Reply, content=batch, headers=headers)

    def news(self, run_id: str) -> RunNews:
        return self._call("GET", "news", RunNews, params={"exporter": run_id})

    def command(self, command: Command) -> Receipt:
        headers = {"Content-Type": "application/json"}
        return self._call("POST", "commands", Receipt, content=msgspec.json.encode(command), headers=headers)

    def audit(self, after: int = 0) -> list[AuditEntry]:
        return self._call("GET", "audit", list[AuditEntry], params={"after": after})

    def find(self, id_prefix: str) -> list[Incident]:
        return self._call("GET", "incidents", Report, params={"id": id_prefix}).incidents

    def status(self, exporter: str | None = None) -> Status:
        return self._call("GET", "status", Status, params={"exporter": exporter} if exporter else {})

    def exhibit(self, incident_id: str) -> Exhibit:
        return self._call("GET", "exhibit", Exhibit, params={"id": incident_id})

    def evidence(self, incident_id: str) -> bytes:
        """As JSON, which only the detector's own code can read."""
        return bytes(self._call("GET", "evidence", msgspec.Raw, params={"id": incident_id}))

    def overview(self) -> Overview:
        return self._call("GET", "overview", Overview)

    def standing(self) -> Standing:
        return self._call("GET", "standing", Standing)

    def _call(self, method: str, path: str, answer: type[Message], **options: Any) -> Message:
        try:
            response = self._http.request(method, f"/api/v1/{path}", **options)
        except httpx.HTTPError as error:
            raise DetectorError(f"no answer from the detector at {self.url}: {error}") from error
        if not response.is_success:
            said = response.text
            with contextlib.suppress(msgspec.MsgspecError, KeyError):
                said = msgspec.json.decode(response.content, type=dict[str, str])["error"]
                if response.status_code == 409:  # a command that it refuses, with the reason
                    raise DetectorError(said, 409)
            reason = f"{response.status_code} {said[:300].strip()}"
            raise DetectorError(f"the detector at {self.url} answered {reason}", response.status_code)
        try:
            return msgspec.json.decode(response.content, type=answer)
        except msgspec.MsgspecError as error:
            raise DetectorError(f"{self.url} does not answer like a Stallwatch detector: {error}") from error

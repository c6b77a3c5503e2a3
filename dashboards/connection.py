"""Finds the detector that a dashboard reads. For a state directory it starts one that only reads."""

import contextlib
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pydantic import SecretStr

from stallwatch.client import DetectorClient
from stallwatch.errors import StallwatchError
from stallwatch.helpers import Helper
from stallwatch.settings import Settings
from stallwatch.sockets import listen_on
from stallwatch.supervision import VIEWER_VARIABLE

_TIMEOUT_SECONDS = 10.0


@dataclass(frozen=True)
class Connection:
    title: str
    url: str
    settings: Settings

    def client(self, token: str | None = None) -> DetectorClient:
        settings = self.settings if token is None else self.settings.model_copy(update={"token": SecretStr(token)})
        return DetectorClient(self.url, settings, _TIMEOUT_SECONDS)


@contextlib.contextmanager
def connect(settings: Settings, state_dir: Path | None, detector: str | None) -> Iterator[Connection]:
    """The last two are the flags as given."""
    if state_dir and detector:
        raise StallwatchError("give --state-dir or --detector, not both")
    if settings.detector and not state_dir:
        yield Connection(DetectorClient(settings.detector, settings).url, settings.detector, settings)
        return
    directory, token = settings.state_directory, secrets.token_urlsafe(24)
    if settings.state_dir and not directory.is_dir():
        raise StallwatchError(f"{directory} is not a directory")
    variables = {VIEWER_VARIABLE: token, "STALLWATCH_STATE_DIR": str(directory) if settings.state_dir else ""}
    reader = Helper("_reader", "reader", listen_on("127.0.0.1:0"), variables)
    reader.start()
    try:
        yield Connection(str(directory), reader.url, settings.model_copy(update={"token": SecretStr(token)}))
    finally:
        reader.stop(patience_seconds=2)

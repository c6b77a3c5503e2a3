"""`stallwatch detector`"""

import logging
import sys
from pathlib import Path

import uvicorn

from stallwatch import wording
from stallwatch.audit import AuditEntry
from stallwatch.incident import Incident
from stallwatch.settings import BackendName, Mode, load_settings
from stallwatch.sockets import is_loopback, listen_on, url_of
from stallwatch.supervision import Supervisor
from stallwatch.terminal import say, show, wants_colour

from .api import make_app
from .service import Service
from .store import Database, presence


def detector(
    *,
    listen: str | None = None,
    state_dir: Path | None = None,
    mode: Mode | None = None,
    backend: BackendName | None = None,
) -> None:
    """Judge the jobs that exporters report, keep the incidents, and act on them.

    Parameters
    ----------
    listen
        HOST:PORT of the API. Default: 127.0.0.1:8747.
    state_dir
        Where incidents are kept. Default: ~/.local/state/stallwatch.
    mode
        Whether evictions are only recorded, wait for `stallwatch approve`, or go ahead. Default: dry-run.
    backend
        What carries them out. Default: local.
    """
    settings = load_settings(detector_listen=listen, state_dir=state_dir, mode=mode, backend=backend)
    supervisor = Supervisor.of_this_process()
    listener = supervisor.listener() if supervisor else listen_on(settings.detector_listen)
    logging.basicConfig(format="stallwatch: %(message)s", level=logging.WARNING)
    database = Database(settings.state_directory)
    presence.announce(settings.state_directory)
    if supervisor:
        service = Service(settings, database, supervisor.run_id)
    else:
        service = Service(settings, database, on_news=_announce, on_step=_tell_step)
    token = settings.token.get_secret_value() if settings.token else None
    config = uvicorn.Config(
        make_app(service, token),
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
    else:
        say(f"detector at {url_of(listener)}, keeping incidents in {database.path}")
        say(f"mode {settings.mode}, back end {settings.backend}")
        if token is None and not is_loopback(listener.getsockname()[0]):
            say("warning: with no STALLWATCH_TOKEN, anyone who can reach this address can read jobs and evict nodes")
    server.run([listener])


def _announce(incident: Incident) -> None:
    if incident.status == "open":
        show(wording.verdict(incident, colour=wants_colour(sys.stderr.fileno())))
    else:
        say(f"resolved {incident.id}: {incident.summary}")


def _tell_step(entry: AuditEntry) -> None:
    say(f"{entry.incident}: {entry.text}")

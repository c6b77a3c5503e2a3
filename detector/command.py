"""`stallwatch detector`"""

import logging
import os
import sys
from pathlib import Path

from stallwatch import wording
from stallwatch.audit import AuditEntry
from stallwatch.incident import Incident
from stallwatch.settings import BackendName, Mode, load_settings
from stallwatch.sockets import is_loopback, listen_on, url_of
from stallwatch.supervision import UNROUTED_VARIABLE, Supervisor
from stallwatch.terminal import say, show, wants_colour

from .api import make_app
from .operator_token import operator_token
from .people_api import Access
from .service import Service
from .serving import serve
from .store import Database, presence


def detector(
    *,
    listen: str | None = None,
    state_dir: Path | None = None,
    webhook: str | None = None,
    mode: Mode | None = None,
    backend: BackendName | None = None,
) -> None:
    """Judge the jobs that exporters report, keep the incidents, tell people, and act on them.

    Parameters
    ----------
    listen
        HOST:PORT of the API. Default: 127.0.0.1:8747.
    state_dir
        Where incidents are kept. Default: ~/.local/state/stallwatch.
    webhook
        Post every page and ticket to this URL, as JSON. STALLWATCH_WEBHOOK_SECRET signs it.
    mode
        Whether evictions are only recorded, wait for `stallwatch approve`, or go ahead. Default: dry-run.
    backend
        What carries them out. Default: local.
    """
    settings = load_settings(detector_listen=listen, state_dir=state_dir, webhook=webhook, mode=mode, backend=backend)
    if os.environ.get(UNROUTED_VARIABLE):
        settings = settings.model_copy(update={"webhook": None, "routes": {}})
    routes = settings.checked_routes()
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
    if not supervisor:
        say(f"detector at {url_of(listener)}, keeping incidents in {database.path}")
        told = f"routes {', '.join(routes)}" if routes else "no route, so nobody is told"
        say(f"mode {settings.mode}, back end {settings.backend}, {told}")
        if token is None and not is_loopback(listener.getsockname()[0]):
            say("warning: with no STALLWATCH_TOKEN, anyone who can reach this address can read jobs and evict nodes")
    operator = operator_token(settings)
    serve(make_app(service, Access(token, lambda: operator)), listener, supervisor)


def _announce(incident: Incident) -> None:
    if incident.status == "open":
        show(wording.verdict(incident, colour=wants_colour(sys.stderr.fileno())))
    else:
        say(f"resolved {incident.id}: {incident.summary}")


def _tell_step(entry: AuditEntry) -> None:
    say(f"{entry.incident}: {entry.text}")

"""`stallwatch detector`"""

import contextlib
import gc
import importlib
import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from stallwatch.config.settings import BackendName, Mode, Settings, load_settings
from stallwatch.errors import StallwatchError
from stallwatch.incident import Incident
from stallwatch.process import local_tokens
from stallwatch.process.extras import require_nats
from stallwatch.process.listen import (
    check_certificate,
    check_exposure,
    host_of,
    is_loopback,
    listen_on,
    raise_open_file_limit,
    url_of,
)
from stallwatch.process.supervision import RUN_TLS_VARIABLE, UNROUTED_VARIABLE, Supervisor
from stallwatch.protocol import tokens
from stallwatch.protocol.commands import AuditEntry
from stallwatch.text import verdict
from stallwatch.text.background_output import write_in_background
from stallwatch.text.terminal import say, show, wants_colour

from ..remediation.backends import make_backend
from ..server.api.endpoint import Endpoint
from ..server.api.ingest_routes import active_service, ingest_endpoints
from ..server.api.node_routes import node_endpoints, node_test_endpoints
from ..server.api.query_routes import query_endpoints
from ..server.api.run_routes import run_endpoints
from ..server.api.server import application, serve
from ..server.auth.authenticator import Authenticator
from ..server.auth.root_token import root_token
from ..server.leader import LeaderElection
from ..server.metrics import Scrapes
from ..server.service import Service
from ..store import Database, location_of, presence
from ..store.lease import NoLease, lease_on
from ..store.spool import Spool

if TYPE_CHECKING:
    from ..server.bus.member import BusMember


def detector(
    *,
    listen: str | None = None,
    state_dir: Path | None = None,
    database: str | None = None,
    partition: str | None = None,
    bus: str | None = None,
    webhook: str | None = None,
    mode: Mode | None = None,
    backend: BackendName | None = None,
    tls_cert: Path | None = None,
    tls_key: Path | None = None,
    allow_anonymous: bool | None = None,
) -> None:
    """Run the central service of a cluster, which finds faults, sends notifications and evicts nodes.

    `stallwatch exporter` on each node reports its ranks and devices to the detector. The detector analyses them, and
    stores and prints a verdict for each incident. To watch only one job, use `stallwatch run`, which starts both for
    you.

    Parameters
    ----------
    listen
        The address to serve on, as HOST:PORT. Default: 127.0.0.1:8747. Any address but loopback needs STALLWATCH_TOKEN.
    state_dir
        The folder where incidents are kept. Default: ~/.local/state/stallwatch.
    database
        Keep incidents at this postgresql:// URL instead. Of several detectors that use it, one is active and the rest
        stand by.
    partition
        A name for the part of the cluster that this detector watches, if several parts share the database.
    bus
        Share the fleet with the other detectors on this NATS server, given as nats://HOST:PORT or tls://HOST:PORT.
        Exporters take the same flag.
    webhook
        Post each incident of severity page or ticket to this URL, as JSON. STALLWATCH_WEBHOOK_SECRET signs it.
    mode
        Whether evictions of faulty nodes are only recorded (dry-run), wait for `stallwatch approve` (approve), or go
        ahead by themselves (auto). Default: dry-run.
    backend
        The scheduler or program that carries out evictions. Default: local.
    tls_cert
        Serve HTTPS with this PEM certificate chain.
    tls_key
        The private key of that certificate.
    allow_anonymous
        Require no token. Anyone who can reach the detector can then read incidents and report faults.
    """
    settings = load_settings(
        detector_listen=listen,
        state_dir=state_dir,
        database=database,
        partition=partition,
        bus=bus,
        webhook=webhook,
        mode=mode,
        backend=backend,
        tls_cert=tls_cert,
        tls_key=tls_key,
        allow_anonymous=allow_anonymous,
    )
    if os.environ.get(UNROUTED_VARIABLE):
        settings = settings.model_copy(update={"webhook": None, "routes": {}})
    settings.checked_routes()
    write_in_background()
    logging.basicConfig(format="stallwatch: %(message)s", level=logging.WARNING)
    raise_open_file_limit()
    if supervisor := Supervisor.of_this_process():
        pem = os.environ.get(RUN_TLS_VARIABLE) or None  # it holds the key and the certificate
        own = {"exporter_account": None, "allow_anonymous": False, "tls_cert": pem, "tls_key": pem}
        _serve_run(settings.on_state_directory().model_copy(update=own), supervisor)
    else:
        _serve_site(settings)


def _serve_run(settings: Settings, supervisor: Supervisor) -> None:
    """Serve as the private detector of one `stallwatch run`, on the socket that it provides."""
    database = Database(settings.state_directory)
    presence.announce(database)
    election = LeaderElection(NoLease(database), lambda held, _: Service(settings, held, supervisor.run_id))
    authenticator, tls = _authenticator(settings, is_local=True), settings if settings.tls_cert else None
    serve(
        _endpoints(election, authenticator, Scrapes(settings.partition)),
        authenticator,
        supervisor.listener(),
        supervisor,
        tls,
        election.running,
    )


def _serve_site(settings: Settings) -> None:
    """Serve as a cluster's detector: the active one if it gets the database's lease, else a standby."""
    host, token = host_of(settings.detector_listen), settings.read_token()
    if token and tokens.is_minted(token):
        raise StallwatchError(
            "STALLWATCH_TOKEN was made by `stallwatch token`, but a detector needs its own; "
            "make one with `openssl rand -hex 32`"
        )
    has_tls = check_certificate(settings)
    check_exposure("detector", host, settings, "read incidents, and report faults that get nodes evicted")
    make_backend(settings)  # a standby must fail on bad settings at its start, and not when it takes over
    listener, database = listen_on(settings.detector_listen), Database(location_of(settings))
    presence.announce(database)
    authenticator = _authenticator(settings, is_loopback(host))
    root, hint = authenticator.root()
    if root is None and not settings.allow_anonymous:
        raise StallwatchError(f"a detector needs a token. {hint} Set STALLWATCH_TOKEN, or give another --state-dir")
    if root and token is None and is_loopback(host):
        local_tokens.offer(settings, listener, root)
    member = _join_bus(settings, authenticator, database) if settings.bus else None

    def make_service(held: Database, is_leader: Callable[[], bool]) -> Service:
        service = Service(
            settings, held, None, _print_incident, _print_action_step, is_leader, authenticator.revocations.current
        )
        authenticator.show_problems_in(service.problems)
        return service

    spool = Spool(database, settings.state_directory_if_any)
    election, routes = LeaderElection(lease_on(database), make_service, spool.upload), settings.checked_routes()
    say(f"detector at {url_of(listener, has_tls)}, keeping incidents in {database.title}")
    notifying = f"routes {', '.join(routes)}" if routes else "no route, so nobody is notified"
    say(f"mode {settings.mode}, back end {settings.backend}, {notifying}")
    if member:
        say(f"on the bus at {member.title} as {member.name}{', and the leader' if election.service else ''}")
    elif election.service is None:
        say("another detector is active on this database, so this one stands by")
    if token is None and not settings.allow_anonymous:
        say("your own commands find its token; for Prometheus and other users, make one with `stallwatch token`")
    scrapes = Scrapes(settings.partition)
    endpoints, beside = _endpoints(election, authenticator, scrapes), election.running
    if member:
        beside = partial(member.running, election, application(endpoints, authenticator), scrapes)
        endpoints = member.relaying(endpoints, election, scrapes)
    gc.freeze()
    serve(endpoints, authenticator, listener, None, settings if has_tls else None, beside)


def _join_bus(settings: Settings, authenticator: Authenticator, database: Database) -> "BusMember":
    require_nats()
    member: BusMember = importlib.import_module("..server.bus.member", __package__).BusMember(
        settings, authenticator, database
    )
    member.check()
    return member


def _endpoints(election: LeaderElection, authenticator: Authenticator, scrapes: Scrapes) -> list[Endpoint]:
    return [
        *ingest_endpoints(election, authenticator, scrapes),
        *query_endpoints(lambda: active_service(election).queries, authenticator),
        *run_endpoints(lambda: active_service(election).queries),
        *node_endpoints(lambda: active_service(election).queries),
        *node_test_endpoints(lambda: active_service(election).queries),
    ]


def _authenticator(settings: Settings, is_local: bool) -> Authenticator:
    with contextlib.suppress(OSError):
        if settings.read_token() is None:
            settings.state_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    root = root_token(settings)
    return Authenticator(settings, lambda: root, is_local)


def _print_incident(incident: Incident) -> None:
    if incident.status == "open":
        show(verdict.render(incident, colour=wants_colour(2)))
    else:
        say(f"resolved {incident.id}: {verdict.title(incident)}")


def _print_action_step(entry: AuditEntry) -> None:
    say(f"{entry.incident}: {entry.text}")

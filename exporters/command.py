"""`stallwatch exporter`"""

import shutil
import signal
import sys
import time
from typing import Annotated

from cyclopts import Parameter
from prometheus_client import CollectorRegistry, generate_latest

from stallwatch.client import DetectorClient
from stallwatch.settings import Settings, load_settings
from stallwatch.sockets import listen_on, url_of
from stallwatch.supervision import Supervisor
from stallwatch.terminal import say

from . import scrape
from .ranks import Ranks
from .sender import Sender
from .service import Exporter

_DEFAULT_LISTEN = "127.0.0.1:8748"


def exporter(
    *,
    detector: str | None = None,
    listen: str | None = None,
    once: Annotated[bool, Parameter(negative=())] = False,
) -> None:
    """Read this node's ranks, serve /metrics, and report to a detector.

    Parameters
    ----------
    detector
        The detector's URL. Without one, only metrics are served.
    listen
        HOST:PORT for /metrics. Default: 127.0.0.1:8748.
    once
        Print one scrape and exit.
    """
    settings = load_settings(detector=detector, exporter_listen=listen)
    supervisor = Supervisor.of_this_process()
    ranks = Ranks(settings.ring_dir, settings.node, tidy=not once)
    sender = None if once else _sender(settings, is_supervised=supervisor is not None)
    service = Exporter(supervisor.run_id if supervisor else settings.node, settings.node, ranks, sender)
    registry = CollectorRegistry()
    registry.register(scrape.RankCollector(ranks, sender, service.lock))
    if once:
        ranks.discover(time.monotonic())
        service.report()
        sys.stdout.write(generate_latest(registry).decode())
        return

    def stop(*_: object) -> None:
        service.stopping = True

    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGINT, stop)
    listener = supervisor.listener() if supervisor else listen_on(settings.exporter_listen or _DEFAULT_LISTEN)
    scrape.serve(registry, listener)
    if supervisor:
        supervisor.when_gone(stop)
    else:
        alone = "" if sender else "; with no --detector, nothing judges the jobs"
        say(f"exporter of {settings.node} at {url_of(listener)}/metrics{alone}")
    service.run()
    service.finish(last=bool(supervisor and supervisor.is_gone()))
    if supervisor and supervisor.is_gone():
        shutil.rmtree(settings.ring_dir, ignore_errors=True)  # `run` cannot, if it was killed


def _sender(settings: Settings, is_supervised: bool) -> Sender | None:
    if not settings.detector:
        return None

    def on_outage(reason: str) -> None:
        if not is_supervised:  # `run` says it
            say(f"{reason}; batches are kept until it is back")

    return Sender(DetectorClient(settings.detector, settings, timeout_seconds=20), say, on_outage)

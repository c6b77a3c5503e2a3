"""The `stallwatch exporter` command."""

import importlib
import signal
import sys
import time
from pathlib import Path

from stallwatch.client import DetectorClient
from stallwatch.config.settings import Settings, load_settings
from stallwatch.process.extras import require_nats
from stallwatch.process.listen import listen_on, raise_open_file_limit, url_of
from stallwatch.process.supervision import Supervisor
from stallwatch.process.task_dirs import remove_abandoned
from stallwatch.text.background_output import write_in_background
from stallwatch.text.terminal import say

from .collectors.registry import NodeCollectors
from .metrics import endpoint
from .metrics.ranks import RankCollector
from .push.sender import BatchClient, Sender
from .ranks.monitor import RankMonitor
from .service import Exporter

_DEFAULT_LISTEN = "127.0.0.1:8748"


def exporter(
    *,
    detector: str | None = None,
    bus: str | None = None,
    listen: str | None = None,
    sysfs: Path | None = None,
    kmsg: Path | None = None,
    once: bool = False,
) -> None:
    """Read this node's GPUs, ports, kernel log and ranks, serve /metrics, and report to a detector.

    Run it as a service on every node. To see jobs that were not started with `stallwatch run`, it must run as their
    user or as root. `stallwatch run` starts an exporter of its own, which reads the devices too; both may report to one
    detector. Stop all exporters before a GPU reset, because they keep the driver open.

    Parameters
    ----------
    detector
        The detector's URL. Without it or a bus, only metrics are served.
    bus
        Report to the detectors on this NATS server instead, given as nats://HOST:PORT or tls://HOST:PORT.
    listen
        The address of /metrics, as HOST:PORT. Default: 127.0.0.1:8748.
    sysfs
        Where sysfs is mounted. Default: /sys.
    kmsg
        The kernel log, as a device or a file. Default: /dev/kmsg.
    once
        Print one scrape and exit.
    """
    settings = load_settings(detector=detector, bus=bus, exporter_listen=listen, sysfs=sysfs, kmsg=kmsg)
    supervisor = Supervisor.of_this_process()
    ranks = RankMonitor(
        settings.ring_dir,
        settings.node,
        removes_files=not once,
        saves_on_signal=bool(supervisor and settings.checkpoint_signal),
        pod_logs=None if supervisor else settings.pod_logs,
    )
    sender = None if once else _make_sender(settings, is_supervised=supervisor is not None)
    node = NodeCollectors(settings, ranks.local, "command" if once else "run" if supervisor else "site")
    service = Exporter(supervisor.run_id if supervisor else settings.node, settings.node, node, ranks, sender)
    page = endpoint.MetricsPage(RankCollector(ranks, sender, service.lock), node)
    if once:
        ranks.discover(time.monotonic())
        service.report()
        node.start()
        node.settle()
        sys.stdout.buffer.write(page.render())
        _print_blind_spots(node)
        node.stop()
        return

    def stop(*_: object) -> None:
        service.stopping = True

    write_in_background()
    raise_open_file_limit()
    # Slurm signals every process of a job, and `run` needs its exporter until the ranks have saved.
    signal.signal(signal.SIGTERM, (lambda *_: None) if supervisor else stop)
    signal.signal(signal.SIGINT, stop)
    listener = supervisor.listener() if supervisor else listen_on(settings.exporter_listen or _DEFAULT_LISTEN)
    node.start()
    if not supervisor:
        node.sample_now()  # so that the first scrape has the devices, and later kernel lines count as new
        _print_blind_spots(node)
    endpoint.serve(page, listener)
    if supervisor:
        supervisor.when_gone(stop)
    else:
        hint = "" if sender else "; with no --detector, jobs are not analysed"
        say(f"exporter of {settings.node} at {url_of(listener)}/metrics{hint}")
    service.run()
    service.finish(last=bool(supervisor and supervisor.is_gone()))
    node.stop()
    if supervisor and supervisor.is_gone():
        remove_abandoned(settings.ring_dir)  # `run` cannot, if it was killed


def _print_blind_spots(node: NodeCollectors) -> None:
    for spot in node.blind_spots(time.monotonic()):
        say(f"not monitored: {spot}")


def _make_sender(settings: Settings, is_supervised: bool) -> Sender | None:
    client: BatchClient
    if settings.bus and not is_supervised:
        require_nats()
        client = importlib.import_module(".push.bus_client", __package__).BusClient(settings)
    elif settings.detector:
        client = DetectorClient(settings.detector, settings, timeout_seconds=20)
    else:
        return None
    if is_supervised:
        return Sender(client, say, on_outage=lambda _: None)  # `run` reports an outage itself
    return Sender(
        client,
        say,
        on_outage=lambda reason: say(f"{reason}; batches are kept until it accepts them"),
        thin_backlog=True,
        on_recovery=lambda: say(f"the detector at {client.url} accepts batches again"),
    )

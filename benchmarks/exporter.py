"""What an exporter costs with 8 real ranks, alone and with 8 stand-in GPUs and 9 stand-in ports.

It is scraped every 15 s meanwhile.
Its scrape is timed in turns with that of node_exporter's InfiniBand collector, on the same sysfs tree.
"""

import argparse
import contextlib
import re
import shutil
import statistics
import subprocess
import time
import urllib.request
from collections.abc import Iterator

import psutil

from tests.support.stand_ins import StandInNode

from .harness import Figure, WatchedJob, publish, stand_in_node, watched

_WATCH_SECONDS = 45
_SCRAPE_SECONDS = 15
_SCRAPES = 200

_fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


@contextlib.contextmanager
def eight_ranks(collectives_per_step: int, node: StandInNode | None) -> Iterator[WatchedJob]:
    settings = {"ranks": 8, "steps": 100_000, "collectives": collectives_per_step}
    with watched("healthy.py", "many_collectives", node, gpus=",".join(node.uuids) if node else "", **settings) as job:
        job.mark()
        job.when(lambda: job.has_said("watching 8 ranks"), 60)
        yield job


def metrics_url(job: WatchedJob) -> str:
    return str(re.findall(r"metrics at (\S+)", (job.folder / "log").read_text())[0])


def load(
    job: WatchedJob, collectives_per_step: int, title: str, targets: tuple[float | None, float]
) -> Iterator[Figure]:
    (exporter,) = [child for child in psutil.Process(job.process.pid).children() if child.cmdline()[-1] == "exporter"]

    def totals() -> tuple[float, float, float]:
        seconds = sum(sum(process.cpu_times()[:4]) for process in (exporter, *exporter.children()))
        return time.monotonic(), seconds, float((job.folder / "steps").read_text())

    before = totals()
    for _ in range(_WATCH_SECONDS // _SCRAPE_SECONDS):
        time.sleep(_SCRAPE_SECONDS)
        with _fetch(metrics_url(job)) as answer:
            answer.read()
    seconds, cpu, steps = (end - begin for begin, end in zip(before, totals(), strict=True))
    rate = 8 * collectives_per_step * steps / seconds
    yield Figure(f"{title}, {rate:.0f} collectives/s", "% of a core", [100 * cpu / seconds], targets[0])
    memory = sum(process.memory_info().rss for process in (exporter, *exporter.children()))
    yield Figure("  its memory, with its children's", "MB", [memory / 1e6], targets[1])


@contextlib.contextmanager
def node_exporter(node: StandInNode) -> Iterator[str]:
    program = shutil.which("prometheus-node-exporter") or shutil.which("node_exporter")
    if program is None:
        raise SystemExit("the comparison needs node_exporter: apt-get install prometheus-node-exporter")
    flags = ["--collector.disable-defaults", "--collector.infiniband", "--web.disable-exporter-metrics"]
    command = [program, "--web.listen-address=127.0.0.1:0", f"--path.sysfs={node.sysfs}", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            address = next(found[1] for line in process.stderr if (found := re.search(r"address=(\S+)", line)))
            yield f"http://{address}/metrics"
        finally:
            process.terminate()


def scrape_ms(url: str, must_have: bytes) -> float:
    began = time.perf_counter()
    with _fetch(url) as answer:
        text = answer.read()
    elapsed = time.perf_counter() - began
    if text.count(must_have) != 9:
        raise RuntimeError(f"{url} does not show the 9 ports")
    return elapsed * 1000


def scrapes(job: WatchedJob, node: StandInNode) -> Iterator[Figure]:
    ours = metrics_url(job)
    with node_exporter(node) as theirs:
        pairs = [
            (scrape_ms(ours, b"infiniband_receive_bytes_total{"), scrape_ms(theirs, b"port_data_received_bytes_total{"))
            for _ in range(_SCRAPES)
        ]
    own, other = (list(column) for column in zip(*pairs, strict=True))
    yield Figure("Scrape of the GPUs, ports and ranks", "ms", own, None)
    yield Figure("node_exporter's scrape of the ports", "ms", other, None)
    yield Figure("  ratio of the medians", "ours over its", [statistics.median(own) / statistics.median(other)], 1)


def figures() -> Iterator[Figure]:
    for collectives, target in ((4, 2), (32, None)):
        with eight_ranks(collectives, None) as job:
            yield from load(job, collectives, "8 ranks", (target, 100))
    with stand_in_node(gpus=8, ports=9) as node, eight_ranks(4, node) as job:
        yield from scrapes(job, node)
        yield from load(job, 4, "8 ranks and stand-in devices", (2, 150))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    publish(figures(), parser.parse_args().json)


if __name__ == "__main__":
    main()

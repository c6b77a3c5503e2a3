"""The exporter's /metrics page and its HTTP server."""

import gzip
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prometheus_client import generate_latest
from prometheus_client.core import Metric as Family
from prometheus_client.registry import Collector

from stallwatch.metrics import Metric, Sample

from ..collectors.registry import NodeCollectors
from .devices import gpu_samples, other_samples, port_samples
from .ranks import RankCollector

_CLIENT_TIMEOUT_SECONDS = 30
_MAX_TEXT_AGE_SECONDS = 1.5  # a little more than the time between two samples


@dataclass
class _OneFamily(Collector):
    family: Family

    def collect(self) -> Iterable[Family]:
        return [self.family]


class _FamilyCache:
    """Turns samples into text, and reuses the text of each metric whose samples have not changed.

    prometheus-client escapes every label of every series each time, and most metrics rarely change.
    """

    def __init__(self) -> None:
        self._cached: dict[str, tuple[object, bytes]] = {}  # by metric name: the samples, and their text

    def render(self, samples: Iterable[Sample]) -> bytes:
        by_metric: defaultdict[Metric, list[tuple[tuple[str, ...], float]]] = defaultdict(list)
        for metric, labels, value in samples:
            by_metric[metric].append((labels, value))
        return b"".join(
            self._reuse(metric.name, series) or self._write(metric.name, series, metric.family(series))
            for metric, series in by_metric.items()
        )

    def render_families(self, families: Iterable[Family]) -> bytes:
        return b"".join(
            self._reuse(family.name, family.samples) or self._write(family.name, family.samples, family)
            for family in families
        )

    def _reuse(self, name: str, samples: object) -> bytes | None:
        old_samples, text = self._cached.get(name, (None, None))
        return text if samples == old_samples else None

    def _write(self, name: str, samples: object, family: Family) -> bytes:
        text = generate_latest(_OneFamily(family))
        self._cached[name] = (samples, text)
        return text


class _PrerenderedSection:
    """The text of one collector's metrics. It is rendered after the samples just before a scrape is due."""

    def __init__(
        self, samples: Callable[[NodeCollectors, float], Iterable[Sample]], node: NodeCollectors, collector: str
    ) -> None:
        self._samples = samples
        self._node = node
        self._cache = _FamilyCache()
        self._rendered = (float("-inf"), b"")  # the time and the text, replaced together for the other thread
        self._scraped_at = self._due_at = float("-inf")
        node.samplers[collector].listeners.append(self._after_sample)

    def text(self, now: float) -> bytes:
        self._scraped_at, self._due_at = now, 2 * now - self._scraped_at  # scrapes come at even intervals
        rendered = self._rendered
        if now - rendered[0] >= _MAX_TEXT_AGE_SECONDS:
            rendered = self._rendered = (now, self._render(now))
        return rendered[1]

    def _after_sample(self) -> None:
        now = time.monotonic()
        is_due = abs(now - self._due_at) < _MAX_TEXT_AGE_SECONDS
        self._rendered = (now, self._render(now)) if is_due else (float("-inf"), b"")

    def _render(self, now: float) -> bytes:
        return self._cache.render(self._samples(self._node, now))


class MetricsPage:
    """The body of /metrics, in Prometheus's text format."""

    def __init__(self, ranks: RankCollector, node: NodeCollectors) -> None:
        self._ranks = ranks
        self._node = node
        self._cache = _FamilyCache()
        self._gpus = _PrerenderedSection(gpu_samples, node, node.gpus.name)
        self._ports = _PrerenderedSection(port_samples, node, node.rdma.name)

    def render(self) -> bytes:
        now = time.monotonic()
        ranks = self._cache.render_families(self._ranks.collect())
        others = self._cache.render(other_samples(self._node, now))
        return b"".join((ranks, others, self._gpus.text(now), self._ports.text(now)))


def serve(page: MetricsPage, listener: socket.socket) -> None:
    """Serve /healthz, and the page at every other path, on a background thread.

    prometheus-client's own server cannot take over a listening socket or serve text that is already rendered.
    """

    class Handler(BaseHTTPRequestHandler):
        timeout = _CLIENT_TIMEOUT_SECONDS

        def do_GET(self) -> None:
            body = b"up\n" if self.path == "/healthz" else page.render()  # a probe must not depend on a GPU
            self.send_response(200)
            self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
            if "gzip" in self.headers.get("Accept-Encoding", ""):
                body = gzip.compress(body, compresslevel=1)
                self.send_header("Content-Encoding", "gzip")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            pass

    server = ThreadingHTTPServer(("", 0), Handler, bind_and_activate=False)
    server.socket.close()
    server.socket = listener
    threading.Thread(target=server.serve_forever, args=(3600,), name="metrics", daemon=True).start()

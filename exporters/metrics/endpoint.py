"""The exporter's /metrics page and its HTTP server."""

import gzip
import socket
import threading
import time
from collections.abc import Callable, Iterable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from stallwatch.metrics import Sample
from stallwatch.text.metrics_writer import MetricsWriter

from ..collectors.registry import NodeCollectors
from .devices import gpu_samples, other_samples, port_samples
from .ranks import RankCollector

_CLIENT_TIMEOUT_SECONDS = 30
_MAX_TEXT_AGE_SECONDS = 1.5  # a little more than the time between two samples


class _PrerenderedSection:
    """The text of one collector's metrics. It is rendered after the samples just before a scrape is due."""

    def __init__(
        self, samples: Callable[[NodeCollectors, float], Iterable[Sample]], node: NodeCollectors, collector: str
    ) -> None:
        self._samples = samples
        self._node = node
        self._writer = MetricsWriter()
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
        return self._writer.render_samples(self._samples(self._node, now))


class MetricsPage:
    """The body of /metrics, in Prometheus's text format."""

    def __init__(self, ranks: RankCollector, node: NodeCollectors) -> None:
        self._ranks = ranks
        self._node = node
        self._writer = MetricsWriter()
        self._gpus = _PrerenderedSection(gpu_samples, node, node.gpus.name)
        self._ports = _PrerenderedSection(port_samples, node, node.rdma.name)

    def render(self) -> bytes:
        now = time.monotonic()
        ranks = self._writer.render_families(self._ranks.collect())
        others = self._writer.render_samples(other_samples(self._node, now))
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

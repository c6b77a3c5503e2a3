"""What one real exporter sends for 8 real ranks, with stand-in devices, to a sink that only counts."""

import contextlib
import http.server
import threading
import time
from collections.abc import Iterator

from .harness import Figure, stand_in_node, watched

_WATCH_SECONDS = 10


class _Sink(http.server.ThreadingHTTPServer):
    received_bytes = 0


class _Counting(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: _Sink

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.received_bytes += len(self.requestline) + len(bytes(self.headers)) + len(body)
        self.do_GET()

    def do_GET(self) -> None:
        self.send_response(200)
        self.send_header("Content-Length", "2")
        self.end_headers()
        self.wfile.write(b"{}")

    def log_message(self, *_: object) -> None:
        pass


@contextlib.contextmanager
def _sink() -> Iterator[_Sink]:
    with _Sink(("127.0.0.1", 0), _Counting) as sink:
        threading.Thread(target=sink.serve_forever, daemon=True).start()
        yield sink
        sink.shutdown()


def real_traffic(collectives_per_step: int, most_kilobytes: float) -> Figure:
    with stand_in_node(gpus=8, ports=9) as node, _sink() as sink:
        node.environment["STALLWATCH_DETECTOR"] = f"http://127.0.0.1:{sink.server_port}"
        settings = {"ranks": 8, "steps": 100_000, "collectives": collectives_per_step, "gpus": ",".join(node.uuids)}
        with watched("healthy.py", "many_collectives", node, **settings) as job:
            job.mark()

            def totals() -> tuple[float, float, float]:
                return time.monotonic(), sink.received_bytes, float((job.folder / "steps").read_text())

            before = totals()
            time.sleep(_WATCH_SECONDS)
            seconds, sent, steps = (end - begin for begin, end in zip(before, totals(), strict=True))
    if not sent:
        raise RuntimeError("the exporter sent nothing")
    pace = f"{steps / seconds:.1f} steps/s of {collectives_per_step} collectives"
    return Figure(f"A real node's traffic, {pace}", "kB/s", [sent / seconds / 1000], most_kilobytes)

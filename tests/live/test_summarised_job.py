"""A real job's batches are reduced to summaries, as those of a very large job are on a bus."""

import gzip
import http.server
import threading
import time

import msgspec
import pytest
from msgspec.structs import replace

from benchmarks.shares import Shares
from stallwatch.config.settings import Settings
from stallwatch.detector.pipeline import Pipeline
from stallwatch.detector.server.api.batches import decoded_batch
from stallwatch.launcher.install_hooks import boot_folder
from tests.support.rigs import line_of, wait_for


class SummarisingDetector(http.server.HTTPServer):
    """A share that summarises jobs of any size, and its leader. It ticks at each batch."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), BatchHandler)
        self.pipeline = Pipeline(Settings(thresholds={"stall_seconds": 3, "quiet_seconds": 5}))
        self.shares = Shares(self.pipeline, 1, most_whole_ranks=0)
        self.were_brief = []  # for each batch of steady ranks
        self.pages = []

    def take(self, batch):
        now, briefs = time.monotonic(), self.shares.briefs
        reply = self.shares.deliver([(0.0, batch)], now)[batch.exporter]
        self.pipeline.tick(now)
        if batch.steady:
            self.were_brief.append(self.shares.briefs > briefs)
        self.pages = [item for item in self.pipeline.incidents() if item.severity == "page"]
        return replace(reply, is_compact=True)


class BatchHandler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        batch = decoded_batch(gzip.decompress(body) if self.headers["Content-Encoding"] else body, False)
        answer = msgspec.json.encode(self.server.take(batch))
        self.send_response(200)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def log_message(self, *_):
        pass


@pytest.fixture
def detector():
    with SummarisingDetector() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_real_job_trains_in_summaries_and_its_hang_is_named_with_its_line(bench, make_node, detector):
    node = make_node(ports=1)
    bench.exporter("--detector", f"http://127.0.0.1:{detector.server_port}", env=node.environment)
    job = bench.job("hangs.py", "stopped", steps=999, fault_step=150, gpus=",".join(node.uuids))
    bench.start(*job, env=node.environment | {"PYTHONPATH": str(boot_folder())})
    (hang,) = wait_for(lambda: detector.pages, "the page")
    assert (hang.cause, [culprit.rank for culprit in hang.culprits]) == ("process_stopped", [1])
    wait_for(lambda: detector.pages[0].culprits[0].location == line_of("hangs.py", "stopped"), lambda: detector.pages)
    assert sum(detector.were_brief) > len(detector.were_brief) / 2
    assert not detector.pipeline.errors

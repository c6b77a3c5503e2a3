"""A real exporter at the pace of a large fleet, and the benchmarks that feed one."""

import contextlib
import gzip
import http.server
import json
import subprocess
import sys
import threading

import httpx
import msgspec
import pytest

from benchmarks.scale import measured
from stallwatch.protocol.batch import Batch
from stallwatch.protocol.replies import Reply
from tests.support.call_cases import ATTACHED
from tests.support.model import batch
from tests.support.rigs import gist, need, scraped, served, wait_for
from tests.support.saving_job import SavingJob
from tests.support.services import start_exporter, wait_for_page


@contextlib.contextmanager
def detector_that_wants_compact_batches():
    """Gives its address, and the batches that it has got."""
    batches = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            body = gzip.decompress(body) if self.headers.get("Content-Encoding") else body
            batches.append(msgspec.msgpack.decode(body, type=Batch))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(msgspec.json.encode(Reply(is_compact=True)))

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", batches
        server.shutdown()


def test_real_ranks_that_train_are_steady_and_their_fixed_part_stays_the_same(bench):
    """Otherwise the scale benchmark would measure a path that no real job takes."""
    with detector_that_wants_compact_batches() as (url, batches):
        start_exporter(bench, url)
        bench.start(*SavingJob(bench.folder / "job").command(steps=100_000, every=100_000), env=ATTACHED)

        def alike():
            last = [item.steady[0] for item in batches[-4:] if item.steady and not item.ranks]
            return len(last) == 4 and len({ranks.fixed for ranks in last}) == 1 and last

        last = wait_for(alike, lambda: f"four alike. The last: {batches[-1:]}")
    assert {rank for ranks in last for table in ranks.tables for rank in table.ranks} == {0, 1, 2}
    assert {rank for ranks in last for rank in ranks.fingerprints} == {0, 1, 2}


def crowded_detector(bench, **options):
    detector = bench.detector(**options)
    with httpx.Client(headers=detector.headers, trust_env=False) as client:
        for number in range(1300):
            body = msgspec.msgpack.encode(batch([], f"other-{number}"))
            reply = client.post(f"{detector.url}/api/v1/batches", content=body)
    assert reply.json()["batch_seconds"] == 3
    return detector


@pytest.mark.thorough
@pytest.mark.guard
def test_hang_is_named_with_its_line_by_an_exporter_that_was_asked_for_fewer_batches(bench):
    detector = crowded_detector(bench)
    start_exporter(bench, detector.url)
    bench.start(*bench.job("hangs.py", "attaches_itself", culprit=2))
    incident = wait_for_page(detector)
    assert gist(incident) == ("hang", "user_code", "page", [2])
    assert incident["culprits"][0]["location"].startswith("hangs.py:")


@pytest.mark.thorough
@pytest.mark.guard
def test_order_to_save_reaches_steady_ranks_and_no_step_is_lost(bench, make_node):
    detector, node = crowded_detector(bench, flags=("--mode", "auto")), make_node(ports=0)
    job = SavingJob(bench.folder / "job")
    run = bench.run(*job.command(steps=100_000), flags=["--detector", detector.url], env=node.environment)
    job.go_on(20, lambda: run.err)
    job.overheat(node, 1)
    assert run.wait() == 75, run.err
    assert job.checkpoints() == [f"step-{len(job.steps()):08}"]


@pytest.mark.thorough
def test_straggler_is_found_in_steps_that_come_in_few_batches(bench):
    detector = crowded_detector(bench)
    bench.run(*bench.job("slow.py", "straggler", steps=100_000, slower=1.0), flags=["--detector", detector.url])

    def progress():
        (accepted,) = scraped(f"{detector.url}/metrics", "stallwatch_detector_batches_total", result="accepted")
        return accepted, max((job["step"] for job in served(detector, "status")["jobs"]), default=0)

    (incident,) = wait_for(lambda: [i for i in served(detector) if i["severity"] == "ticket"], "a ticket")
    assert (incident["kind"], [culprit["rank"] for culprit in incident["culprits"]]) == ("straggler", [1])
    batches, step = progress()
    wait_for(lambda: progress()[0] >= batches + 3, "three more batches")
    assert progress()[1] - step > 20  # at the quickest pace they would hold 15 steps at most


@pytest.mark.thorough
def test_scale_benchmark_feeds_a_detector_that_names_the_straggler_and_the_hang():
    result = measured(320, warm_seconds=11, seconds=2, after_hang_seconds=0)
    assert result.unseen_ranks == 0
    assert 15 <= result.straggler_seconds < float("inf")
    assert 10 <= result.hang_seconds < float("inf")
    assert min(result.cores, result.memory_bytes, result.node_bytes_per_second) > 0


@pytest.mark.thorough
@pytest.mark.alone
def test_fleet_benchmark_puts_a_larger_jobs_figures_together_from_stages():
    need("nats-server")
    options = ["--ranks", "4096", "--whole-ranks", "2048", "--steps", "64", "--seconds", "2", "--json"]
    done = subprocess.run([sys.executable, "-m", "benchmarks.fleet", *options], capture_output=True, text=True)
    assert done.stdout, done.stderr
    result = json.loads(done.stdout)
    assert (result["ranks"], result["whole_path_ranks"], result["measured"]) == (4096, 2048, "put together from stages")
    assert min(result["busiest_process_cores"], result["memory_bytes"]) > 0 and result["hang_seconds"] >= 10
    assert [row["values"] for row in result["figures"] if "not seen" in row["name"]] == [[0], [0]]

"""A real exporter at the pace of a large fleet, and the benchmark that feeds one."""

import httpx
import msgspec
import pytest

from benchmarks.scale import measured
from tests.support.model import batch
from tests.support.rigs import gist, scraped, served, wait_for
from tests.support.services import start_exporter, wait_for_page

pytestmark = pytest.mark.thorough


def crowded_detector(bench):
    detector = bench.detector()
    with httpx.Client(headers=detector.headers, trust_env=False) as client:
        for number in range(1300):
            body = msgspec.msgpack.encode(batch([], f"other-{number}"))
            reply = client.post(f"{detector.url}/api/v1/batches", content=body)
    assert reply.json()["batch_seconds"] == 3
    return detector


@pytest.mark.guard
def test_hang_is_named_with_its_line_by_an_exporter_that_was_asked_for_fewer_batches(bench):
    detector = crowded_detector(bench)
    start_exporter(bench, detector.url)
    bench.start(*bench.job("hangs.py", "attaches_itself", culprit=2))
    incident = wait_for_page(detector)
    assert gist(incident) == ("hang", "user_code", "page", [2])
    assert incident["culprits"][0]["location"].startswith("hangs.py:")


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


def test_scale_benchmark_feeds_a_detector_that_names_the_straggler_and_the_hang():
    result = measured(320, warm_seconds=11, seconds=2, after_hang_seconds=0)
    assert result.unseen_ranks == 0
    assert 15 <= result.straggler_seconds < float("inf")
    assert 10 <= result.hang_seconds < float("inf")
    assert min(result.cores, result.memory_bytes, result.node_bytes_per_second) > 0

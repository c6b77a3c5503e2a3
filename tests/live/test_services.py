"""A site's exporter and detector as services of their own."""

import json
import os
import signal
import subprocess

import httpx
import msgspec
import pytest

from stallwatch.client import DetectorError
from stallwatch.exporters.push.sender import Sender
from stallwatch.launcher.install_hooks import boot_folder
from stallwatch.protocol.batch import BATCH_LIMIT_BYTES
from stallwatch.protocol.replies import Reply
from tests.support.model import batch, report, waiting
from tests.support.rigs import (
    SHORT_LIMITS,
    TORCHRUN,
    blamed,
    gist,
    need,
    owners_headers,
    private_network,
    scraped,
    served,
    wait_for,
    without_load_notes,
)
from tests.support.services import get, start_exporter, wait_for_page


def edited(change):
    document = msgspec.to_builtins(batch([waiting(0, 2, 5)]))
    change(document)
    return msgspec.msgpack.encode(document)


def test_bad_batches_get_a_4xx_that_names_the_cause_and_the_service_goes_on(bench):
    detector = bench.detector()
    good = msgspec.msgpack.encode(batch([report(0, 1)]))
    bad = [
        (b"", 400, "malformed"),
        (b'{"version": 1}', 400, "MessagePack"),
        (good[:-9], 400, "truncated"),
        (b"\x91" * 100_000, 400, "malformed"),
        (edited(lambda d: d.update(version=2)), 422, "version 2"),
        (edited(lambda d: d.pop("node")), 400, "`node`"),
        (edited(lambda d: d["ranks"][0]["identity"].update(rank=5)), 400, "outside a world of 2"),
        (edited(lambda d: d["ranks"][0]["identity"].update(world_size=10**9)), 400, "world_size"),
        (edited(lambda d: d["ranks"][0].update(age=float("nan"))), 400, "age"),
        (edited(lambda d: d["ranks"][0]["frontier"].update(groups={})), 400, "undefined group"),
        (bytes(BATCH_LIMIT_BYTES + 1), 413, "too large"),
        (iter([bytes(1 << 20)] * 9), 413, "too large"),
    ]
    for body, status, said in bad:
        response = httpx.post(f"{detector.url}/api/v1/batches", content=body, headers=detector.headers, trust_env=False)
        assert (response.status_code, said in response.json()["error"]) == (status, True), response.text
    assert (
        httpx.post(
            f"{detector.url}/api/v1/batches", content=good, headers=detector.headers, trust_env=False
        ).status_code
        == 200
    )
    assert scraped(f"{detector.url}/metrics", "stallwatch_detector_batches_total") == [1, len(bad)]


def test_detector_with_a_token_serves_only_those_who_have_it(bench):
    detector = bench.detector(env={"STALLWATCH_TOKEN": "sesame"})
    assert httpx.post(f"{detector.url}/api/v1/batches", trust_env=False).status_code == 401
    assert "set STALLWATCH_TOKEN" in bench.stallwatch("incidents", "--detector", detector.url).err
    allowed = bench.stallwatch("incidents", "--json", "--detector", detector.url, env={"STALLWATCH_TOKEN": "sesame"})
    assert json.loads(allowed.out) == {"version": 1, "incidents": []}
    assert "no exporter reports" in allowed.err


def test_attached_job_is_judged_by_the_sites_services_and_their_metrics_pass_promtool(bench):
    promtool = need("promtool")
    detector = bench.detector()
    exporter = start_exporter(bench, detector.url)
    bench.start(*bench.job("hangs.py", "attaches_itself", culprit=2), env={"STALLWATCH_JOB": 'a "job"\nname'})
    incident = wait_for_page(detector)
    assert gist(incident) == ("hang", "user_code", "page", [2])
    assert (incident["job"], incident["culprits"][0]["node"]) == ('a "job"\nname', "node-a")
    assert incident["id"] in bench.stallwatch("incidents", "--detector", detector.url).out
    assert scraped(f"{detector.url}/metrics", "stallwatch_open_incidents", kind="hang", severity="page") == [1]
    for url in (exporter.url, f"{detector.url}/metrics"):
        text = httpx.get(url, headers=owners_headers(url), trust_env=False).text
        checked = subprocess.run([promtool, "check", "metrics"], input=text, capture_output=True, text=True)
        assert checked.returncode == 0, checked.stderr


def test_exporter_buffers_while_the_detector_is_away_and_a_crash_in_that_time_is_not_lost(bench):
    detector = bench.detector()
    exporter = start_exporter(bench, detector.url)
    detector.kill()
    job = bench.start(*bench.job("crashes.py", "attaches_itself_and_is_killed"))
    assert job.wait() == 1
    wait_for(lambda: not list(bench.rings.iterdir()), "the exporter to let go of the rings")
    assert scraped(exporter.url, "stallwatch_detector_up") == [0]
    assert exporter.err.count("batches are kept") == 1
    detector = bench.detector(listen=detector.url.removeprefix("http://"))
    wait_for(lambda: scraped(exporter.url, "stallwatch_exporter_buffered_batches") == [0], "it to catch up")
    (incident,) = wait_for(lambda: get(detector, "incidents")["incidents"], "the incident")
    assert gist(incident) == ("crash", "process_died", "ticket", [1])


def test_buffer_is_bounded_and_keeps_the_newest():
    class Client:
        is_up = False

        def send_batch(self, body, delay):
            if not self.is_up:
                raise DetectorError("away")
            delivered.append(body[0])
            return Reply()

    delivered, client = [], Client()
    sender = Sender(client, print, print, buffer_bytes=1000)
    for number in range(50):
        client.is_up = number == 49
        sender.send(bytes([number]) * 100, 0.0)
        sender.flush(10)
    assert (delivered, sender.dropped) == (list(range(40, 50)), 40)


def job_on_two_nodes(bench):
    detector = bench.detector()
    exporters = []
    for rank in range(2):
        (bench.rings / str(rank)).mkdir()
        exporters.append(start_exporter(bench, detector.url, f"node-{rank}", bench.rings / str(rank)))
    bench.start(*bench.job("hangs.py", "one_rank_per_node", ranks=2, steps=5000))
    for exporter in exporters:
        wait_until_training_is_reported(exporter)
    return detector, exporters


def wait_until_training_is_reported(exporter):
    """A node that was last seen starting up may pause. An exporter sends each report before it makes the next."""

    def steps():
        return max(scraped(exporter.url, "stallwatch_rank_steps_total"), default=0)

    seen = wait_for(lambda: steps() > 5 and steps(), "training")
    wait_for(lambda: steps() > seen and scraped(exporter.url, "stallwatch_exporter_buffered_batches") == [0], "a batch")


@pytest.mark.thorough
@pytest.mark.guard
def test_node_that_freezes_whole_is_named_with_no_rank_and_no_action(bench):
    detector, exporters = job_on_two_nodes(bench)
    exporters[1].popen.send_signal(signal.SIGSTOP)
    (bench.folder / "hang-now").touch()
    incident = wait_for_page(detector)
    assert (incident["cause"], incident["action"]) == ("unknown", "none")
    assert [(culprit["rank"], culprit["node"]) for culprit in incident["culprits"]] == [(None, "node-1")]
    assert "exporter of node-1" in incident["blind_spots"][0]


@pytest.mark.parametrize("is_hung", [False, True])
@pytest.mark.thorough(but=("True",))
@pytest.mark.guard
def test_silent_exporter_is_a_blind_spot_and_never_a_guilty_rank(bench, is_hung):
    detector, exporters = job_on_two_nodes(bench)
    exporters[1].popen.send_signal(signal.SIGSTOP)
    wait_for(
        lambda: "exporter of node-1" in bench.stallwatch("incidents", "--detector", detector.url).err, "a blind spot"
    )
    assert scraped(f"{detector.url}/metrics", "stallwatch_exporter_up", node="node-1") == [0]
    assert scraped(f"{detector.url}/metrics", "stallwatch_blind_ranks") == [1]
    assert [item for item in get(detector, "incidents")["incidents"] if item["kind"] == "hang"] == []
    if is_hung:
        (bench.folder / "hang-now").touch()
        incident = wait_for_page(detector)
        assert (incident["cause"], incident["culprits"], incident["action"]) == ("unknown", [], "none")
        assert "exporter of node-1" in incident["blind_spots"][0]
        exporters[1].popen.send_signal(signal.SIGCONT)
        wait_for(lambda: blamed(wait_for_page(detector)) == [1], "the culprit, once it is seen")
        assert wait_for_page(detector)["id"] == incident["id"]
    else:
        exporters[1].popen.send_signal(signal.SIGCONT)
        wait_for(lambda: get(detector, "status")["blind_spots"] == [], "sight to return")


@pytest.mark.thorough
@pytest.mark.guard
def test_crash_while_the_detector_is_down_is_blamed_on_its_rank_although_that_node_reports_last(bench):
    detector, exporters = job_on_two_nodes(bench)
    detector.kill()
    (ring,) = (bench.rings / "1").rglob("*.ring")
    os.kill(int(ring.name.split("-")[1]), signal.SIGKILL)
    bench.processes[-1].wait()

    def batches():
        return sum(scraped(f"{detector.url}/metrics", "stallwatch_detector_batches_total"))

    wait_for(lambda: not any(bench.rings.rglob("*.ring")), "the exporters to be done with the ranks")
    exporters[1].popen.send_signal(signal.SIGSTOP)
    detector = bench.detector(detector.url.removeprefix("http://"))
    wait_for(lambda: scraped(exporters[0].url, "stallwatch_exporter_buffered_batches") == [0], "its backlog")
    backlog = batches()
    wait_for(lambda: batches() > backlog + 1, "time for a verdict on that node alone")
    exporters[1].popen.send_signal(signal.SIGCONT)
    wait_for(lambda: any(blamed(item) == [1] for item in served(detector)), lambda: served(detector))
    assert [gist(item) for item in without_load_notes(served(detector))] == [("crash", "process_died", "ticket", [1])]


@pytest.mark.thorough
@pytest.mark.guard
def test_killed_rank_is_blamed_only_once_the_silent_node_shows_that_it_did_not_fail_first(bench):
    detector, exporters = job_on_two_nodes(bench)
    exporters[1].popen.send_signal(signal.SIGSTOP)
    wait_for(lambda: scraped(f"{detector.url}/metrics", "stallwatch_blind_ranks") == [1], "a blind spot")
    (ring,) = (bench.rings / "0").rglob("*.ring")
    os.kill(int(ring.name.split("-")[1]), signal.SIGKILL)
    (first,) = wait_for(lambda: [item for item in served(detector) if item["kind"] == "crash"], "a crash")
    assert gist(first) == ("crash", "unknown", "ticket", [])
    exporters[1].popen.send_signal(signal.SIGCONT)
    wait_for(lambda: any(item["kind"] == "crash" and blamed(item) for item in served(detector)), "its culprit")
    (last,) = without_load_notes(served(detector))
    assert (last["id"], gist(last)) == (first["id"], ("crash", "process_died", "ticket", [0]))


def test_two_jobs_with_one_name_and_port_are_both_watched(bench):
    detector, runs = bench.detector(), []
    for node in ("a", "b"):
        job = bench.job("healthy.py", "steady", [*TORCHRUN, "--nproc-per-node=2", "--master-port=29500"], steps=50000)
        variables = SHORT_LIMITS | {"SLURM_JOB_ID": "77", "SLURM_JOB_NAME": "pretrain", "STALLWATCH_NODE": node}
        # Each has a network of its own, so it reaches the detector through a site's exporter.
        (rings := bench.rings / node).mkdir()
        start_exporter(bench, detector.url, node, rings)
        hooks = {"PYTHONPATH": str(boot_folder()), "STALLWATCH_RING_DIR": str(rings)}
        runs.append(bench.start(*private_network(), *job, env=variables | hooks))
        wait_for(lambda: [job["step"] > 3 for job in get(detector, "status")["jobs"]] == [True] * len(runs), "training")
    next(rank for rank in runs[0].descendants() if rank.environ().get("RANK") == "1").suspend()
    incident = wait_for_page(detector)
    assert (gist(incident), incident["culprits"][0]["node"]) == (("hang", "process_stopped", "page", [1]), "a")
    assert (incident["job"], incident["name"]) == ("77", "pretrain")

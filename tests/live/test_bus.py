"""Several detectors that share a fleet over a real NATS server, with PostgreSQL."""

import contextlib
import json
import signal
import sys
import time

import httpx
import pytest

from stallwatch.bus.subjects import slot_of
from stallwatch.client import DetectorClient
from stallwatch.config.settings import Settings
from stallwatch.detector.server.bus.presence import slots_of
from stallwatch.detector.server.owners.ownership import KEPT_JOBS
from stallwatch.launcher.install_hooks import boot_folder
from stallwatch.protocol import tokens
from stallwatch.protocol.commands import Command
from tests.support.bus import PASSWORDS, BusJob, Nats
from tests.support.credentials import OPERATOR, ROOT, command_lines, make_certificate
from tests.support.receivers import SECRET
from tests.support.rigs import PLAIN_HTTP, SHORT_LIMITS, STALLWATCH, blamed, line_of, samples, served, wait_for
from tests.support.saving_job import SavingJob
from tests.support.site_command import SCRIPT, calls

TAKEOVER_SECONDS = 15
OWNED = {"leader": (1, 0), "other": (KEPT_JOBS, 1)}  # jobs of each of two detectors, by the owner of the last job


class Fleet:
    def __init__(self, bench, postgres, receiver, count, certificate=None, env=None):
        self.bench, self.receiver, self.database = bench, receiver, postgres.new_database()
        self.nats = Nats(bench, has_logins=True, certificate=certificate)
        self.trust = {"STALLWATCH_TLS_CA": str(certificate[0])} if certificate else {}
        self._client_settings = {"tls_ca": certificate[0]} if certificate else {}
        self._variables = SHORT_LIMITS | self.trust | (env or {})
        self.detectors = [self._detector(number) for number in range(count)]
        self.leader = self.detectors[0]
        wait_for(lambda: self.metric(self.leader, "stallwatch_detector_shares") == [count], self.logs)

    def _detector(self, number):
        variables = {"TOKEN": ROOT, "WEBHOOK": self.receiver.url, "WEBHOOK_SECRET": SECRET, "DATABASE": self.database}
        environment = self._variables | {f"STALLWATCH_{key}": value for key, value in variables.items()}
        flags = ("--listen=127.0.0.1:0", f"--state-dir={self.bench.folder}/state-{number}", "--bus", self.nats.url())
        process = self.bench.start(STALLWATCH, "detector", *flags, env=environment)
        process.url, process.name = (
            process.find(r"detector at (http\S+),"),
            process.find(r"on the bus at \S+ as ([\w-]+)"),
        )
        process.headers = {"Authorization": f"Bearer {ROOT}"}
        return process

    def job(self, stack, name="job"):
        """It has nodes in the share of every detector."""
        job = stack.enter_context(contextlib.closing(BusJob(self.nats.url("exporter"), ROOT, name, nodes=40)))
        self.until_watched(job)
        assert all(self.ranks_in_share(job, detector) for detector in self.detectors)
        return job

    def small_jobs(self, stack, count, nodes=2, prefix="small"):
        jobs = []
        for number in range(count):
            job = BusJob(self.nats.url("exporter"), ROOT, f"{prefix}-{number}", nodes, **self._client_settings)
            jobs.append(stack.enter_context(contextlib.closing(job)))
        wait_for(lambda: all(self.watched(job) == nodes for job in jobs), self.logs)
        return jobs

    def owned_jobs(self):
        return [self.metric(detector, "stallwatch_detector_owned_jobs")[0] for detector in self.detectors]

    def ranks_in_share(self, job, detector):
        slots = slots_of(detector.name, [item.name for item in self.detectors])
        return [rank for rank, node in enumerate(job.nodes) if slot_of(node) in slots]

    def watched(self, job, detector=None):
        jobs = served(detector or self.leader, "status").get("jobs", [])
        return next((item["watched_ranks"] for item in jobs if item["job"] == job.name), 0)

    def until_watched(self, job, detector=None):
        wait_for(lambda: self.watched(job, detector) == len(job.nodes), self.logs)

    def until_owned(self, *counts):
        wait_for(lambda: self.owned_jobs() == list(counts), lambda: f"{counts} jobs, not {self.owned_jobs()}")

    def until_blind(self, words):
        wait_for(lambda: any(words in spot for spot in served(self.leader, "status")["blind_spots"]), self.logs)

    def metric(self, detector, name, **labels):
        page = httpx.get(f"{detector.url}/metrics", headers=detector.headers, timeout=30, **PLAIN_HTTP).text
        return [item.value for item in samples(page) if item.name == name and labels.items() <= item.labels.items()]

    def told(self):
        bodies = [request.json for request in self.receiver.accepted]
        events = [(body["type"].removeprefix("incident."), blamed(body["data"])) for body in bodies]
        return [event for event in events if event[0] != "updated"]

    def until_told(self, *events):
        wait_for(lambda: len(self.told()) >= len(events), self.logs)
        assert self.told() == list(events)

    def logs(self):
        return "\n".join(process.err[-2000:] for process in self.detectors)


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def make_fleet(bench, postgres, make_receiver):
    return lambda count, **options: Fleet(bench, postgres, make_receiver(), count, **options)


@pytest.mark.thorough(but=("other",))
@pytest.mark.parametrize("owner", ["leader", "other"])
def test_real_hang_is_named_over_tls_and_any_detector_shows_it(bench, make_fleet, stack, owner):
    fleet = make_fleet(2, certificate=make_certificate(bench.folder))
    other = fleet.detectors[1]
    fleet.small_jobs(stack, KEPT_JOBS if owner == "other" else 0, nodes=1)
    own = {"STALLWATCH_NODE": "n1", "STALLWATCH_TOKEN": tokens.mint(ROOT, "node", "n1"), **fleet.trust}
    exporter = bench.exporter("--bus", fleet.nats.url("exporter"), env=own)
    hooks = {"PYTHONPATH": str(boot_folder()), "STALLWATCH_JOB": "pretrain"}
    bench.start(*bench.job("losses.py", "one_lingers", steps=999, fault_step=8, seconds=600), env=hooks)
    fleet.until_told(("opened", [1]))
    fleet.until_owned(*OWNED[owner])

    def command(*words):
        return bench.stallwatch(*words, "--detector", other.url, env={"STALLWATCH_TOKEN": OPERATOR})

    (hang,) = [item for item in json.loads(command("incidents", "--json").out)["incidents"] if item["kind"] == "hang"]
    assert hang["culprits"][0]["node"] == "n1"
    assert line_of("losses.py", "lingering") in command("stacks", "pretrain").out
    assert "pretrain" in command("top", "--once").out
    pages = {"kind": "hang", "severity": "page", "relayed": "true"}
    wait_for(lambda: fleet.metric(other, "stallwatch_open_incidents", **pages) == [1], "the leader's metrics")
    assert [fleet.metric(item, "stallwatch_detector_active") for item in fleet.detectors] == [[1], [0]]
    assert httpx.get(f"{other.url}/readyz", **PLAIN_HTTP).status_code == 200
    DetectorClient(other.url, Settings(token=OPERATOR)).command(Command("pause", "someone", reason="over the bus"))
    assert DetectorClient(fleet.leader.url, Settings(token=OPERATOR)).audit()[-1].actor == "kim"
    shown = [text for process in (*fleet.detectors, exporter) for text in (process.err, *command_lines(process))]
    assert not any("-pass" in text or "%2Fpass" in text for text in shown) and "-pass" in PASSWORDS["exporter"]


@pytest.mark.guard
@pytest.mark.thorough(but=("SIGKILL",))
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=lambda how: how.name)
def test_others_take_a_lost_share_and_its_silence_resolves_nothing(make_fleet, stack, how):
    fleet = make_fleet(3)
    job, lost = fleet.job(stack), fleet.detectors[2]
    culprit = fleet.ranks_in_share(job, lost)[0]
    job.hang(culprit)
    fleet.until_told(("opened", [culprit]))
    lost.popen.send_signal(how)
    began = time.monotonic()
    fleet.until_blind(lost.name)
    wait_for(lambda: job.senders[culprit].buffered > 2, "batches to wait")
    wait_for(lambda: all(sender.buffered <= 1 for sender in job.senders), fleet.logs)
    fleet.until_watched(job)
    print(f"{how.name}: taken over after {(seconds := time.monotonic() - began):.1f} s")
    assert seconds < TAKEOVER_SECONDS
    assert fleet.told() == [("opened", [culprit])]
    lost.popen.send_signal(signal.SIGCONT)
    job.recover()
    fleet.until_told(("opened", [culprit]), ("resolved", [culprit]))


@pytest.mark.guard
@pytest.mark.thorough(but=("other",))
@pytest.mark.parametrize("owner", ["leader", "other"])
def test_restart_of_nats_and_loss_of_the_leader_lose_no_incident_and_page_once(make_fleet, stack, owner):
    fleet = make_fleet(2)
    fleet.small_jobs(stack, KEPT_JOBS if owner == "other" else 0, nodes=1)
    job, other = fleet.job(stack), fleet.detectors[1]
    fleet.until_owned(*OWNED[owner])
    fleet.nats.kill()
    job.hang(3)
    wait_for(lambda: fleet.watched(job) == 0, "the job to be shown as not monitored")
    fleet.until_blind("nothing arrives over the bus")
    assert "the leader cannot be asked" in served(other, "status")["error"]
    wait_for(lambda: fleet.metric(other, "stallwatch_open_incidents") == [], "the leader's metrics to be dropped")
    fleet.nats.start()
    fleet.until_told(("opened", [3]))
    wait_for(lambda: fleet.metric(fleet.leader, "stallwatch_outbox_messages") == [0], "the delivery to be noted")
    (incident,) = served(other)
    wait_for(lambda: "stopped" in json.dumps(served(other, f"evidence?id={incident['id']}")), "its evidence")
    fleet.leader.kill()
    fleet.until_watched(job, other)
    job.recover()
    fleet.until_told(("opened", [3]), ("resolved", [3]))
    assert [item["id"] for item in served(other)] == [incident["id"]]


@pytest.mark.guard
@pytest.mark.thorough(but=("SIGKILL",))
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=lambda how: how.name)
def test_others_take_the_jobs_of_a_lost_owner_and_its_incidents_go_on(make_fleet, stack, how):
    fleet = make_fleet(3)
    fleet.small_jobs(stack, KEPT_JOBS, nodes=1, prefix="kept")
    jobs, lost = fleet.small_jobs(stack, 2, nodes=4), fleet.detectors[2]
    fleet.until_owned(KEPT_JOBS, 1, 1)
    for job in jobs:
        job.hang(1)
    fleet.until_told(("opened", [1]), ("opened", [1]))
    ids = {item["id"] for item in served(fleet.leader)}
    lost.popen.send_signal(how)
    began = time.monotonic()
    wait_for(lambda: min(map(fleet.watched, jobs)) == 0, "a job to be shown as not monitored")
    wait_for(lambda: min(map(fleet.watched, jobs)) == 4, fleet.logs)
    print(f"{how.name}: taken over after {(seconds := time.monotonic() - began):.1f} s")
    assert seconds < TAKEOVER_SECONDS and len(fleet.told()) == 2
    lost.popen.send_signal(signal.SIGCONT)
    for job in jobs:
        job.recover()
    fleet.until_told(*[("opened", [1])] * 2, *[("resolved", [1])] * 2)
    assert {item["id"] for item in served(fleet.leader)} == ids


@pytest.mark.guard
@pytest.mark.thorough
@pytest.mark.alone
def test_real_job_of_another_owner_is_saved_and_evicted_once(bench, make_fleet, make_node, stack):
    (bench.folder / "calls").touch()
    command = json.dumps([sys.executable, "-c", SCRIPT, str(bench.folder)])
    rules = {"MODE": "auto", "BACKEND": "command", "REMEDIATION__COMMAND": command}
    fleet = make_fleet(2, env={f"STALLWATCH_{name}": value for name, value in rules.items()})
    fleet.small_jobs(stack, KEPT_JOBS, nodes=1)
    node, job = make_node(ports=0), SavingJob(bench.folder / "job")

    def launch(node):
        name = node.environment["STALLWATCH_NODE"]
        (rings := bench.rings / name).mkdir()
        variables = node.environment | {"STALLWATCH_RING_DIR": str(rings)}
        token = {"STALLWATCH_TOKEN": tokens.mint(ROOT, "node", name)}
        bench.exporter("--bus", fleet.nats.url("exporter"), env=variables | token)
        hooks = {"PYTHONPATH": str(boot_folder()), "STALLWATCH_JOB": "pretrain"}
        return bench.start(*job.command(ranks=2), env=variables | hooks)

    ranks = launch(node)
    job.go_on(30, lambda: ranks.err)
    fleet.until_owned(*OWNED["other"])
    job.overheat(node, 1)
    wait_for(lambda: len(calls(bench)) == 2, fleet.logs)
    assert calls(bench) == [["cordon", "node-0", "thermal"], ["restart", "node-0", "thermal"]]
    assert ranks.wait() == 75, ranks.err

    launch(make_node("spare", ports=0))
    client = DetectorClient(fleet.detectors[1].url, Settings(token=OPERATOR))
    wait_for(lambda: any("Step time has recovered" in entry.text for entry in client.audit()), fleet.logs)
    assert (job.has_lost_no_step(), len(job.checkpoints()), len(calls(bench))) == (True, 1, 2)
    assert [(item["cause"], blamed(item)) for item in served(fleet.leader)] == [("thermal", [1])]

"""Two detectors, a database, two nodes' exporters and one real job, in namespaces of their own."""

import contextlib
import json
import sys
from collections import Counter
from pathlib import Path

import httpx

from stallwatch.client import DetectorClient, DetectorError
from stallwatch.config.settings import Settings
from stallwatch.detector.server.owners.ownership import KEPT_JOBS
from stallwatch.exporters.push.bus_client import BusClient
from stallwatch.launcher.install_hooks import boot_folder
from stallwatch.protocol import tokens
from tests.chaos.clock import build_clock, set_clock
from tests.chaos.network import Relay
from tests.support import mounts
from tests.support.bus import BusJob, Nats
from tests.support.postgres import Postgres
from tests.support.receivers import SECRET, Receiver
from tests.support.rigs import JOBS, PLAIN_HTTP, STALLWATCH, Bench, wait_for
from tests.support.schedulers import own_network

ROOT_TOKEN = "the token of this site's detectors"
PORTS = (8701, 8702)
JOB = "bystander"


class Site:
    def __init__(self, stack, folder, store, seed=0):
        """`store` is "sqlite", "postgres", or "bus" for PostgreSQL with both detectors on NATS."""
        stack.enter_context(own_network())
        stack.enter_context(mounts.own_mounts())
        self.bench, self.folder = Bench(folder), folder
        self.refusals, self.catch_up_seconds = [], []
        mounts.empty(self.bench.state, "64m")
        mounts.empty(self.bench.rings, "32m")
        mounts.empty(Path("/dev/shm"), "256m")
        self.postgres = Postgres(stack) if store != "sqlite" else None
        self.database = self.postgres.new_database() if self.postgres else ""
        stack.callback(self.bench.close)
        self.nats = Nats(self.bench, has_logins=True) if store == "bus" else None
        self.receiver = stack.enter_context(contextlib.closing(Receiver()))
        urls = [f"http://127.0.0.1:{port}" for port in PORTS]
        self.relays = [stack.enter_context(contextlib.closing(Relay(url, seed))) for url in urls]
        self.relayed = ",".join(relay.url for relay in self.relays)
        self.viewer = DetectorClient(",".join(urls), self.client_settings("viewer", "test"), 30)
        self._clock = build_clock(folder)
        self.detectors = [self.start_detector(index) for index in range(2)]
        self.exporters = [self.start_exporter(index) for index in range(2)]
        self.ranks = []
        if self.nats:
            self._fill_leader(stack)

    def _fill_leader(self, stack):
        """The leader keeps the first jobs for itself. These make the other detector the owner of the later ones."""
        for number in range(KEPT_JOBS):
            stack.enter_context(contextlib.closing(BusJob(self.nats.url("exporter"), ROOT_TOKEN, f"kept-{number}", 1)))
        wait_for(lambda: (status := self.status()) and len(status.jobs) == KEPT_JOBS, self.logs)

    @staticmethod
    def client_settings(role, name):
        return Settings(token=tokens.mint(ROOT_TOKEN, role, name))

    def batch_client(self, node):
        if self.nats is None:
            return DetectorClient(self.relayed, self.client_settings("node", node))
        return BusClient(
            Settings(bus=self.nats.url("exporter"), node=node, token=tokens.mint(ROOT_TOKEN, "node", node))
        )

    def start_detector(self, index):
        note = f'echo "$1 $STALLWATCH_ACTION_NODE" >> {self.folder}/actions'
        rules = {"command": ["sh", "-c", note, "sh"], "capacity_floor": 0, "budget_seconds": 0.1, "retry_seconds": 3}
        variables = {
            "STALLWATCH_TOKEN": ROOT_TOKEN,
            "STALLWATCH_DATABASE": self.database,
            "STALLWATCH_BUS": self.nats.url() if self.nats else "",
            "STALLWATCH_WEBHOOK": self.receiver.url,
            "STALLWATCH_WEBHOOK_SECRET": SECRET,
            "STALLWATCH_REMEDIATION": json.dumps(rules),
        }
        flags = [f"--listen=127.0.0.1:{PORTS[index]}", f"--state-dir={self.bench.state}", "--backend=command"]
        return self.bench.start(STALLWATCH, "detector", *flags, "--mode=auto", env=variables)

    def start_exporter(self, index):
        name = f"node-{index}"
        own = {"STALLWATCH_TOKEN": tokens.mint(ROOT_TOKEN, "node", name), "STALLWATCH_NODE": name}
        flags = [
            f"--listen=127.0.0.1:{8711 + index}",
            f"--bus={self.nats.url('exporter')}" if self.nats else f"--detector={self.relayed}",
        ]
        return self.bench.start(STALLWATCH, "exporter", *flags, env=own | self.on_node(index))

    def on_node(self, index):
        (rings := self.bench.rings / str(index)).mkdir(exist_ok=True)
        return {"STALLWATCH_RING_DIR": str(rings), **(self._clock if index else {})}

    def hooked(self, index):
        return self.on_node(index) | {"PYTHONPATH": str(boot_folder())}

    def start_job(self):
        self.ranks = self._train(lambda rank: self.hooked(rank) | {"STALLWATCH_JOB": JOB})
        self.wait_until_whole()

    def finish_job(self):
        """Whether both ranks end well, with the weights that the same steps give with no Stallwatch."""
        (self.folder / "finish").touch()
        if any(rank.wait() for rank in self.ranks):
            return False
        steps = self.ranks[0].out.split()[0]
        alone = self._train(lambda rank: {}, f"--steps={steps}")
        return not any(rank.wait(600) for rank in alone) and len({rank.out for rank in (*alone, *self.ranks)}) == 1

    def set_clock(self, seconds):
        """Of node-1."""
        set_clock(self.folder, seconds)

    def roles(self, seconds=5):
        found = []
        for port in PORTS:
            try:
                found.append(
                    httpx.get(f"http://127.0.0.1:{port}/healthz", timeout=seconds, **PLAIN_HTTP).json()["role"]
                )
            except httpx.HTTPError:
                found.append("away")
        return found

    def active(self):
        return wait_for(lambda: "active" in (roles := self.roles()) and roles, self.logs).index("active")

    def likely_active(self):
        """Without waiting, since another fault may have left none active."""
        roles = self.roles(seconds=0.5)
        return min(range(2), key=lambda index: ("active", "standby", "away").index(roles[index]))

    def restart_ended_detectors(self):
        """As systemd would. One that starts while the database is away exits."""
        for index, process in enumerate(self.detectors):
            if process.popen.poll() is not None:
                self.detectors[index] = self.start_detector(index)

    def wait_until_whole(self):
        """One detector is active and has written all that it knows, the other stands by, and the job is seen."""
        wait_for(lambda: self.restart_ended_detectors() or sorted(self.roles()) == ["active", "standby"], self.logs)
        wait_for(
            lambda: (status := self.status()) and not any("are spooled" in spot for spot in status.blind_spots),
            self.logs,
        )
        if self.ranks:
            wait_for(
                lambda: (status := self.status()) and any(j.job == JOB and j.watched_ranks == 2 for j in status.jobs),
                self.logs,
            )

    def status(self):
        """None while a detector on the bus has yet to find the leader again."""
        with contextlib.suppress(*[DetectorError] * bool(self.nats)):
            return self.viewer.status()
        return None

    def messages(self, name=None):
        """With their ids, by which a receiver knows one that it has had."""
        found = [(item.headers["webhook-id"], item.json) for item in self.receiver.accepted]
        return [(key, body) for key, body in found if name in (None, subject_of(body["data"]))]

    def actions(self):
        path = self.folder / "actions"
        return Counter(path.read_text().splitlines() if path.exists() else ())

    def logs(self):
        return "\n".join(process.err[-1500:] for process in (*self.detectors, *self.exporters, *self.ranks))

    def _train(self, variables_of, *flags):
        shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(29500 + len(flags))}
        command = [sys.executable, JOBS / "endless.py", "one_job", self.folder, *flags]
        return [self.bench.start(*command, env=shared | {"RANK": str(rank)} | variables_of(rank)) for rank in range(2)]


def subject_of(incident):
    return incident["job"] or incident["culprits"][0]["node"]

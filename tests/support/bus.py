"""A NATS server on loopback, and simulated nodes that report over it as exporters do."""

import itertools
import threading
import time

import msgspec
from msgspec.structs import replace

from stallwatch.config.settings import Settings
from stallwatch.devices.status import Devices
from stallwatch.exporters.push.bus_client import BusClient
from stallwatch.exporters.push.sender import Sender
from stallwatch.protocol import tokens
from stallwatch.protocol.batch import BATCH_VERSION, Batch
from tests.support.model import report, waiting
from tests.support.rigs import ROOT, free_port, need, wait_for

PASSWORDS = {"detector": "0123abc detector/pass", "exporter": "45e6-exporter-pass"}


class Nats:
    """With `has_logins` it has the shipped settings, and else only JetStream. `certificate` is a pair of files."""

    def __init__(self, bench, has_logins=False, certificate=None, flags=("-js",)):
        self._bench, self.port, self.has_logins = bench, free_port(), has_logins
        self._scheme = "tls" if certificate else "nats"
        self._flags = ["-a", "127.0.0.1", "-p", self.port, "-sd", bench.folder / "nats"]
        self._flags += ["--config", ROOT / "deploy" / "nats.conf"] if has_logins else flags
        self._flags += ["--tls", "--tlscert", certificate[0], "--tlskey", certificate[1]] if certificate else []
        self.start()

    def url(self, user="detector", password=None):
        password = (password or PASSWORDS[user]).replace("/", "%2F").replace(" ", "%20")
        return f"{self._scheme}://{f'{user}:{password}@' if self.has_logins else ''}127.0.0.1:{self.port}"

    def start(self):
        variables = {f"NATS_{user.upper()}_PASSWORD": f'"{password}"' for user, password in PASSWORDS.items()}
        self.process = self._bench.start(need("nats-server"), *self._flags, env=variables)
        wait_for(self._is_ready, lambda: f"NATS:\n{self.process.err}", 30)

    def kill(self):
        self.process.kill()

    def _is_ready(self):
        return "Server is ready" in self.process.err


class BusJob:
    """A job with one rank on each of its nodes, which runs or hangs on a stopped rank."""

    def __init__(self, url, root, name="job", nodes=8, **settings):
        self.name, self.nodes = name, [f"{name}-node-{number}" for number in range(nodes)]
        self.culprit = self.hung_since = None
        self.silent, self.problems = set(), []
        self._stop, self._numbers = threading.Event(), itertools.count(1)
        owns = (Settings(bus=url, node=node, token=tokens.mint(root, "node", node), **settings) for node in self.nodes)
        self.senders = [Sender(BusClient(own), self.problems.append, self.problems.append) for own in owns]
        threading.Thread(target=self._run, daemon=True).start()

    def hang(self, culprit):
        self.culprit, self.hung_since = culprit, time.monotonic() - 3

    def recover(self):
        self.hung_since = None

    def close(self):
        self._stop.set()

    def _run(self):
        while not self._stop.wait(0.5):
            now, number = time.monotonic(), next(self._numbers)
            for rank, (node, sender) in enumerate(zip(self.nodes, self.senders, strict=True)):
                own = self._report(rank, now)
                own = replace(own, ring=f"{self.name}-{own.ring}", identity=replace(own.identity, job=self.name))
                if rank not in self.silent:
                    batch = Batch(BATCH_VERSION, node, node, "life", number, [own], devices=Devices(is_site=True))
                    sender.send(msgspec.msgpack.encode(batch), now)

    def _report(self, rank, now):
        size, since = len(self.nodes), self.hung_since
        if since is None:
            return report(rank, size, reached=20)
        if rank == self.culprit:
            return report(rank, size, idle=now - since, stopped_seconds=now - since)
        return waiting(rank, size, now - since)

"""Simulated nodes with real trouble. Whatever happens to the site meanwhile, each must be told of exactly once."""

import itertools
import threading
import time

import msgspec
from msgspec.structs import replace

from stallwatch.exporters.push.sender import Sender
from stallwatch.protocol.batch import BATCH_VERSION, Batch, ExitInfo
from tests.support.cluster import ECC, SimulatedNode
from tests.support.model import report, waiting


class Patient:
    """By turns a job that hangs, which pages, and an idle node with an ECC error, which is evicted."""

    def __init__(self, site, number):
        self.name, self.has_job = f"patient-{number}", bool(number % 2)
        self._node, self._ill_since, self._stop = SimulatedNode(number), None, threading.Event()
        self._began_at = time.monotonic()
        self._sender = Sender(site.batch_client(self.name), site.refusals.append, lambda _: None, thin_backlog=True)
        self._lock, self._numbers = threading.Lock(), itertools.count(1)
        self._report()
        threading.Thread(target=self._run, daemon=True).start()

    def fall_ill(self):
        with self._lock:
            self._ill_since = time.monotonic()
            self._node.gpus[0].values.update({} if self.has_job else ECC)

    def recover(self):
        with self._lock:
            self._ill_since = None
            if not self.has_job:
                self._node.gpus[0].values.update(dict.fromkeys(ECC, 0))
                self._node.boot = "after the repair"
                self._node.restart_exporter()

    def close(self):
        if not self._stop.is_set():
            self._stop.set()
            self._report(last=True)

    def _run(self):
        while not self._stop.wait(0.5):
            self._report()

    def _report(self, last=False):
        with self._lock:
            now, node = time.monotonic(), self._node
            node.look(now)
            head = (BATCH_VERSION, self.name, self.name, node.life, next(self._numbers))
            batch = Batch(*head, self._ranks(now, last) if self.has_job else [], [], last, node.devices(now))
            self._sender.send(msgspec.msgpack.encode(batch), now, self._ill_since)

    def _ranks(self, now, last):
        if self._ill_since:
            seconds = now - self._ill_since + 3
            ranks = [waiting(0, 2, seconds), report(1, 2, idle=seconds, stopped_seconds=seconds)]
        else:
            ranks = [report(rank, 2, reached=20, ending=FINISHED if last else None) for rank in range(2)]
        return [named(item, self.name) for item in ranks]


FINISHED = ExitInfo(0.0, 0.0, exit_code=0)


def named(item, job):
    return replace(item, ring=f"{job}-{item.ring}", identity=replace(item.identity, job=job))

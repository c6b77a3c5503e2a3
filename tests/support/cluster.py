"""A simulated cluster: made-up readings and rank reports go through the real health rules and the real engine."""

import itertools
import signal
from collections import defaultdict
from datetime import timedelta

import msgspec
from msgspec.structs import replace

from stallwatch.config.settings import Settings
from stallwatch.detector.evidence.redaction import redacted
from stallwatch.detector.evidence.snapshot import Export
from stallwatch.detector.offline.replay import replay_export, verdict_key
from stallwatch.detector.pipeline import Pipeline
from stallwatch.devices.kernel_lines import KernelLines
from stallwatch.devices.node_health import NodeHealth
from stallwatch.devices.readings import GpuReading, PortReading
from stallwatch.devices.status import Devices
from stallwatch.protocol.batch import BATCH_VERSION, Batch, ExceptionInfo, ExitInfo
from stallwatch.protocol.charts import IncidentCharts
from tests.support.model import noisy, report, summary, waiting

TICK = 0.5
STEPS_PER_TICK = 4
GPU = {
    "temperature_celsius": 60,
    "sm_clock_hertz": 1.98e9,
    "power_watts": 600,
    "power_limit_watts": 700,
    "utilization_ratio": 1,
    "ecc_errors_total/uncorrected": 0,
    "ecc_errors_total/corrected": 0,
    "energy_joules_total": 1e6,
    "pcie_link_width": 16,
    "pcie_link_max_width": 16,
    "nvlink_up/0": 1,
}
COUNTERS = ("link_downed", "symbol_error", "packet_seq_err", "rp_cnp_handled", "port_xmit_data")
HOT = {"throttled/hw_thermal": 1, "temperature_celsius": 91, "sm_clock_hertz": 1.1e9}
BRAKED = {"throttled/hw_power_brake": 1, "sm_clock_hertz": 86e6}
ECC = {"ecc_errors_total/uncorrected": 1}

_lives = itertools.count()


class SimulatedNode:
    """Two GPUs, which NVML numbers the other way round than the ranks, and two ports."""

    def __init__(self, number):
        self.name, self.boot, self.is_silent, self.is_site = f"node-{number}", "boot", False, True
        self.gpus = [GpuReading(i, f"GPU-{2 * number + 1 - i}", f"0000:{i}b:00.0", values=dict(GPU)) for i in range(2)]
        self.ports = [
            PortReading(f"mlx5_{i}", "1", None, "", "", "", "InfiniBand", 4, 5, 50e9, dict.fromkeys(COUNTERS, 0))
            for i in range(2)
        ]
        self.rising = {}  # by port and counter, in each look
        self.restart_exporter()

    def restart_exporter(self):
        self.health, self.life = NodeHealth(), f"life-{next(_lives)}"

    def set_port(self, index, **fields):
        self.ports[index] = replace(self.ports[index], **fields)

    def look(self, now):
        for (index, name), rise in self.rising.items():
            self.ports[index].counters[name] += rise
        for gpu in self.gpus:
            self.health.record_gpu(replace(gpu, values=dict(gpu.values)), now)
        self.health.record_ports([replace(port, counters=dict(port.counters)) for port in self.ports], (), now)

    def devices(self, now):
        gpus = [gpu.status(now, gpu.reading.error is None, "@0", []) for gpu in self.health.gpus.values()]
        ports = [port.status(now) for port in self.health.ports.values()]
        return Devices(gpus, ports, self.health.faults(now), boot=self.boot, is_site=self.is_site)


class Cluster:
    def __init__(self, nodes=4, **thresholds):
        self.pipeline = Pipeline(Settings(thresholds=thresholds))
        self.nodes = [SimulatedNode(number) for number in range(nodes)]
        self.world, self.now = 2 * nodes, 1000.0
        self.extras = lambda rank: {}  # further fields of a rank's report
        self.seat = None
        self.shares = None  # with `Shares`, the batches and ticks go through them
        self._settings = Settings()
        self._numbers, self._step = itertools.count(1), 0
        self._noise = noisy(1, 20_000 if nodes < 100 else 400, self.world, 0.02)
        self._job_began, self._attempt = None, 0

    def keep_wall_clock(self, start):
        """Incidents then open at simulated times, as their pictures expect."""
        began = self.now
        self.pipeline.tracker.wall_clock = lambda: start + timedelta(seconds=self.now - began)

    def node_of(self, rank):
        return self.nodes[rank // 2]

    def set_gpu(self, rank, values=(), **fields):
        gpus, index = self.node_of(rank).gpus, 1 - rank % 2
        gpus[index] = replace(gpus[index], values=gpus[index].values | dict(values), **fields)

    def log(self, rank, line):
        self.node_of(rank).health.record_event(KernelLines().parse(line), self.now)

    def xid(self, rank, code, text="details"):
        self.log(rank, f"NVRM: Xid (PCI:0000:{1 - rank % 2}b:00): {code}, {text}")

    def idle(self, seconds):
        return self.play(seconds, lambda elapsed: [])

    def train(self, seconds, slow=(), transfer=0.002, **slow_fields):
        def reports(elapsed):
            steps = {rank: [] for rank in range(self.world)}
            for _ in range(STEPS_PER_TICK):
                own = [
                    value * (1.4 if rank in slow else 1) for rank, value in enumerate(self._noise[self._step].tolist())
                ]
                slowest = max(own)
                for rank, done in steps.items():
                    fields = slow_fields if rank in slow else {}
                    done.append(summary(self._step, own[rank], slowest, self.world, transfer, **fields))
                self._step += 1
            return [report(rank, self.world, steps=done) for rank, done in steps.items()]

        return self.play(seconds, reports)

    def hang(self, seconds, culprit=None, already=0, **activity):
        """With no culprit, every rank is inside the collective."""

        def reports(elapsed):
            elapsed += already
            return [
                report(rank, self.world, idle=elapsed, **activity)
                if rank == culprit
                else waiting(rank, self.world, elapsed)
                for rank in range(self.world)
            ]

        return self.play(seconds, reports)

    def crash(self, culprit, message=None):
        """The culprit raises, or is killed, and the launcher ends the rest."""
        how = (
            {"raised": ExceptionInfo("RuntimeError", message), "exit_code": 1}
            if message
            else {"signal": signal.SIGKILL}
        )

        def reports(elapsed):
            endings = (ExitInfo(elapsed - 0.4, elapsed - 0.4, signal=signal.SIGTERM), ExitInfo(elapsed, elapsed, **how))
            return [report(rank, self.world, ending=endings[rank == culprit]) for rank in range(self.world)]

        found = self.play(4, reports)
        self._job_began, self._attempt = None, self._attempt + 1
        return found

    def play(self, seconds, reports_at):
        for tick in range(1, round(seconds / TICK) + 1):
            self.now += TICK
            reports = defaultdict(list)
            for item in reports_at(tick * TICK):
                reports[self.node_of(item.identity.rank)].append(self._placed(item))
            batches = []
            for node in self.nodes:
                if self.now % 1 or not node.health.gpus:
                    node.look(self.now)
                head = (BATCH_VERSION, node.name, node.name, node.life, next(self._numbers))
                sent = msgspec.msgpack.encode(Batch(*head, reports[node], devices=node.devices(self.now)))
                if not node.is_silent:
                    batches.append(msgspec.msgpack.decode(sent, type=Batch))
            self._deliver_and_tick(batches)
            self._check_replays()
        assert not self.pipeline.errors
        return self.verdicts()

    def _deliver_and_tick(self, batches):
        if self.shares:
            self.last_replies = self.shares.deliver([(0.0, batch) for batch in batches], self.now)
            self.shares.tick(self.now)
        else:
            self.last_replies = {batch.exporter: self.pipeline.ingest(batch, 0.0, self.now) for batch in batches}
            self.pipeline.tick(self.now)

    def _check_replays(self):
        """So every scenario also shows that an export gives the verdict of its incident."""
        for name, snapshot in self.pipeline.recorder._snapshots.items():
            if snapshot.now == self.now and self.world <= 64:
                incident = self.pipeline.tracker[name].incident
                sent = msgspec.json.encode(Export("", 1, "", False, incident, IncidentCharts(), snapshot))
                export = msgspec.json.decode(sent, type=Export)
                plain, hidden = (replay_export(item, self._settings) for item in (export, redacted(export)))
                assert (verdict_key(incident), incident.culprits) in [
                    (verdict_key(item), item.culprits) for item in plain
                ]
                assert list(map(verdict_key, hidden)) == list(map(verdict_key, plain))

    def _placed(self, item):
        self._job_began = self._job_began or self.now
        rank = item.identity.rank
        identity = replace(item.identity, gpu_uuid=f"GPU-{rank}", node=self.node_of(rank).name, seat=self.seat)
        ring = f"ring-{self._attempt}-{rank}"
        return replace(item, identity=identity, ring=ring, age=self.now - self._job_began, **self.extras(rank))

    @property
    def incident(self):
        (only,) = self.pipeline.incidents()
        return only

    def verdicts(self):
        return [(item.kind, item.cause, item.owner, item.severity, item.action) for item in self.pipeline.incidents()]

    def places(self):
        return [(culprit.rank, culprit.node, culprit.gpu_uuid or culprit.port) for culprit in self.incident.culprits]

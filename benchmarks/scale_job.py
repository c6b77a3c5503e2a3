"""A simulated 3D-parallel job, as the exporters of its nodes would report it.

A node is one tensor-parallel group of 8 GPUs, and 8 nodes, if it has that many, are one pipeline.
Every step is summarised.
"""

import hashlib
import itertools
import random
from collections.abc import Collection
from dataclasses import dataclass
from typing import Final, NamedTuple

import numpy as np
from msgspec import msgpack
from msgspec.structs import replace

from stallwatch.devices.status import Devices, GpuStatus, PortStatus
from stallwatch.exporters.push.compact import KEPT_OPERATIONS, Compactor
from stallwatch.exporters.ranks.reduction.rank import PAUSED_SECONDS
from stallwatch.protocol.batch import (
    BATCH_VERSION,
    Activity,
    Batch,
    CheckpointStatus,
    Frame,
    Frontier,
    Group,
    Identity,
    Network,
    Operation,
    RankReport,
    SchedulerIdentity,
    Stack,
    SteadyRanks,
    StepSummary,
    StepTable,
    Transfer,
    Wait,
    channel_key,
)
from stallwatch.protocol.numerics import Numerics
from stallwatch.protocol.progress import RankProgress
from stallwatch.protocol.steady import MovingPart
from stallwatch.protocol.step_blocks import INTEGER, MEASURES, NUMBER
from stallwatch.ring import WARM_UP_STEPS, WORLD_TITLE, Lane, StepSource

GPUS: Final = 8
STAGES: Final = 8
STEP_SECONDS: Final = 1.0
SLOWNESS: Final = 0.3

_PORTS = 9
_MICROBATCHES = 16
_LAYER_CALLS = 384
_RECENT = 32  # the operations that a paused rank sends
_SAMPLES_PER_SECOND = 20
_TITLES_SECONDS = 10.0
_NOISE = 0.01
_DRAWS = 4093
_LINES = [
    f"{name}.py:{line}" for name in ("layers", "attention", "mappings", "schedules") for line in range(90, 900, 97)
]
_SETTINGS = {"NCCL_IB_HCA": "mlx5", "NCCL_SOCKET_IFNAME": "eth0"}
_STACKS = [Stack("MainThread", [Frame("layers.py", 90 + depth, "forward", True) for depth in range(24)], "training")]

_dice = random.Random(0)
# Drawn once, since the feed must leave its core to nothing but encoding. A prime length keeps ranks out of step.
_normal = [_dice.gauss(0, 1) for _ in range(_DRAWS)]
_bulk_dice, _bulk_normal = np.random.default_rng(0), np.array(_normal)
_sampled = [_dice.sample(_LINES, len(_LINES)) for _ in range(61)]


class _Call(NamedTuple):
    """One step's operations of one channel, name and size."""

    group: Group
    lane: str
    name: str
    size: int
    times: int
    seconds: float


def _group(title: str, start: int, stop: int, stride: int) -> Group:
    key = hashlib.blake2s(f"{title} {start}".encode(), digest_size=5).hexdigest()
    return Group(key, title, [(start, stop, stride)], 600.0)


@dataclass
class Job:
    """Times are seconds since it began."""

    world_size: int
    hung_at: float = float("inf")
    slow_from: float = float("inf")  # then the culprit's compute time grows, within the time that it used to wait
    name: str = "8841203"
    first_node: int = 0

    @property
    def culprit(self) -> int:
        """In the third stage of the middle pipeline."""
        return (self.world_size // (2 * STAGES * GPUS) * STAGES * GPUS + 2 * GPUS + 3) % self.world_size

    def steps_done(self, now: float) -> int:
        return int(min(now, self.hung_at) / STEP_SECONDS)


class _Rank:
    def __init__(self, job: Job, rank: int, node: str, uuid: str) -> None:
        self._job, self._rank = job, rank
        self.ring = f"stallwatch-{40000 + rank}-{_dice.getrandbits(32):08x}.ring"
        self._identity = Identity(
            *(job.name, rank, job.world_size, node, "29500", False, uuid, "NVIDIA H100 80GB HBM3", "2.13.0+cu128"),
            labels={"cluster": "main", "account": "pretraining", "user": "ada"},
            seat=SchedulerIdentity(job.name, 0, "0.0.0", node, user="ada"),
        )
        self._calls = self._calls_of_a_step()
        self._channels = [channel_key(call.group.key, call.lane) for call in self._calls]
        self._per_step = dict.fromkeys(self._channels, 0)
        self._shapes = []
        for channel, call in zip(self._channels, self._calls, strict=True):
            self._per_step[channel] += call.times
            ends_at = self._per_step[channel]
            self._shapes.append((channel, call.name, call.size, call.group.size, call.times, ends_at, call.seconds))
        self._titles = {call.group.key: call.group.title for call in self._calls}
        self._made = {channel_key(key, Lane.MAKE): 1 for key in self._titles}
        self._draws = itertools.count(_dice.randrange(_DRAWS), 1 + _dice.randrange(_DRAWS - 1))

    def _calls_of_a_step(self) -> list[_Call]:
        rank, world, width = self._rank, self._job.world_size, min(STAGES * GPUS, self._job.world_size)
        tensor = _group("group TENSOR_MODEL_PARALLEL_GROUP", rank - rank % GPUS, rank - rank % GPUS + GPUS, 1)
        first = rank - rank % width + rank % GPUS
        pipeline = _group("group PIPELINE_MODEL_PARALLEL_GROUP", first, first + width, GPUS)
        data = _group("group DATA_PARALLEL_GROUP", rank % width, world, width)
        peers = [peer for peer in (rank - GPUS, rank + GPUS) if peer // width == rank // width]
        return [
            _Call(tensor, Lane.COLLECTIVES, "all_gather_into_tensor", 1 << 23, _LAYER_CALLS, 2e-4),
            _Call(tensor, Lane.COLLECTIVES, "reduce_scatter_tensor", 1 << 23, _LAYER_CALLS * 2 // 3, 2e-4),
            _Call(tensor, Lane.COLLECTIVES, "all_reduce", 1 << 17, 1, 3e-5),
            *(
                _Call(pipeline, f"{lane}{peer}", name, 1 << 23, _MICROBATCHES, 5e-4)
                for peer in peers
                for lane, name in ((Lane.RECEIVE, "recv"), (Lane.SEND, "send"))
            ),
            _Call(data, Lane.COLLECTIVES, "reduce_scatter_tensor", 1 << 20, 4, 0.011),
            _Call(data, Lane.COLLECTIVES, "all_gather_into_tensor", 1 << 20, 4, 0.009),
            _Call(_group(WORLD_TITLE, 0, world, 1), Lane.COLLECTIVES, "all_reduce", 1, 1, 4e-4),
        ]

    def report(self, since: float, now: float, network: Network | None, with_stacks: bool, recent: int) -> RankReport:
        """If the rank has paused, the report has so many `recent` operations."""
        job = self._job
        done, idle = job.steps_done(now), now - job.hung_at
        steps = [self._step(number) for number in range(job.steps_done(since) + 1, done + 1)]
        reached = self._made | {channel: count * done for channel, count in self._per_step.items()}
        is_paused, draw = idle >= PAUSED_SECONDS, next(self._draws)
        idle = max(idle, 0.002 * abs(_normal[draw % _DRAWS]))
        lines, count = _sampled[draw % len(_sampled)], int((now - since) * _SAMPLES_PER_SECOND)
        # Half of the samples fall into waits, and few lines are met twice.
        samples = {"": count // 2 + 1} | dict.fromkeys(lines[: count // 4 + 1], 2)
        has_titles = steps and since // _TITLES_SECONDS != now // _TITLES_SECONDS
        warm_age = now - WARM_UP_STEPS * STEP_SECONDS if done >= WARM_UP_STEPS else None
        return RankReport(
            self.ring,
            self._identity,
            now,
            40000 + self._rank,
            self._paused(reached, idle, done, recent) if is_paused else Frontier(reached),
            Activity(done, False, 0.9, idle, idle, "", 0.03, location=_LINES[0] if is_paused else lines[0]),
            steps=steps,
            samples={} if is_paused else samples,
            stacks=_STACKS if with_stacks else [],
            nccl_settings=_SETTINGS,
            network=network,
            group_titles=self._titles if has_titles else {},
            saver=CheckpointStatus(step=done, saved_step=0, saved_age=now, save_seconds=14.2, counts_from_start=True),
            numerics=Numerics(done),  # its optimizer is sharded, so it has no replicas and sends no fingerprints
            progress=RankProgress(now, StepSource.OPTIMIZER, done, now - done * STEP_SECONDS, warm_age),
        )

    def moving(self, now: float, network: Network | None) -> MovingPart:
        """What changes in its report while it trains."""
        done, draw = self._job.steps_done(now), next(self._draws)
        idle, line = 0.002 * abs(_normal[draw % _DRAWS]), _LINES[draw % len(_LINES)]
        return MovingPart(
            now,
            [*self._made.values(), *[count * done for count in self._per_step.values()]],
            Activity(done, False, 0.9, idle, idle, "", 0.03, location=line),
            done,
            now,
            Numerics(done),
            RankProgress(
                now, StepSource.OPTIMIZER, done, now - done * STEP_SECONDS, now - WARM_UP_STEPS * STEP_SECONDS
            ),
            network,
        )

    def _step(self, number: int) -> StepSummary:
        noise, per_step = _normal[next(self._draws) % _DRAWS], self._per_step
        seconds, jitter = STEP_SECONDS * (1 + 0.003 * _normal[number % _DRAWS] + 1e-5 * noise), 1.1 + 0.02 * noise
        transfers = [
            Transfer(channel, name, size, members, times, per_step[channel] * (number - 1) + ends_at, took * jitter)
            for channel, name, size, members, times, ends_at, took in self._shapes
        ]
        own = 0.6 * STEP_SECONDS * (1 + _NOISE * noise)
        if number * STEP_SECONDS > self._job.slow_from and self._rank == self._job.culprit:
            own *= 1 + SLOWNESS
        usage = (0.002 * jitter, 0.0, 3e-4 * jitter, 2e-4 * jitter, 0.0, 0.15 * jitter)
        return StepSummary(
            number, StepSource.OPTIMIZER, seconds, seconds - own, *usage, 8192, _MICROBATCHES, True, transfers
        )

    def _paused(self, reached: dict[str, int], idle: float, step: int, operations: int) -> Frontier:
        """The culprit holds up its node, that its pipeline, and that every other replica."""
        gather, scatter = self._calls[:2]
        last, key = reached[self._channels[0]], gather.group.key
        recent = [
            Operation(
                *(key, Lane.COLLECTIVES, seq, (gather, scatter)[seq % 2].name, idle + 0.001 * (last - seq + 1)),
                *(gather.size, "bfloat16", step, _LINES[seq % 4], "finished"),
            )
            for seq in range(last - operations + 1, last + 1)
        ]
        if (call := self._awaited()) is None:
            return Frontier(reached, recent=recent, groups={key: gather.group})
        channel = channel_key(call.group.key, call.lane)
        reached[channel] += 1
        operation = Operation(
            call.group.key, call.lane, reached[channel], call.name, idle, call.size, "bfloat16", step, _LINES[-1]
        )
        groups = {key: gather.group, call.group.key: call.group}
        return Frontier(reached, Wait([operation], idle), recent=[*recent[1:], operation], groups=groups)

    def _awaited(self) -> _Call | None:
        rank, culprit = self._rank, self._job.culprit
        if rank // GPUS == culprit // GPUS:
            return None if rank == culprit else self._calls[0]
        if rank // (STAGES * GPUS) == culprit // (STAGES * GPUS):
            lane = f"{Lane.RECEIVE}{rank - GPUS if rank > culprit else rank + GPUS}"
            return next(call for call in self._calls if call.lane == lane)
        return self._calls[-3]


class Node:
    def __init__(self, job: Job, number: int) -> None:
        place = job.first_node + number
        self.name = f"node-{place:04}"
        self._uuids = [
            "GPU-{:08x}-{:04x}-{:04x}-{:04x}-{:012x}".format(*_bits(32, 16, 16, 16, 48)) for _ in range(GPUS)
        ]
        self._ranks = [_Rank(job, number * GPUS + index, self.name, uuid) for index, uuid in enumerate(self._uuids)]
        self._address = f"10.1.{place // 250}.{place % 250 + 1}"
        self._boot = "{:08x}-{:04x}-{:04x}-{:04x}-{:012x}".format(*_bits(32, 16, 16, 16, 48))
        self._job, self._numbers, self._reported_at = job, itertools.count(1), 0.0
        self._compactor = Compactor()

    def batch(self, now: float, is_compact: bool = False, wanted_stacks: Collection[str] = ()) -> Batch:
        """With all that has happened since the last one."""
        since, self._reported_at = self._reported_at, now
        network = Network(int(2e5 * now), 0, [self._address], interfaces=["eth0", "ib0"])
        recent = KEPT_OPERATIONS + 1 if is_compact else _RECENT  # the feed has no time to make those that are dropped
        reports = [
            rank.report(since, now, None if index else network, rank.ring in wanted_stacks, recent)
            for index, rank in enumerate(self._ranks)
        ]
        head = (BATCH_VERSION, self.name, self.name, self._boot[:8], next(self._numbers))
        batch = Batch(*head, reports, devices=self._devices(now))
        return self._compactor.compact(batch) if is_compact else batch

    def _devices(self, now: float) -> Devices:
        first, busy = int(now * 1000) % (_DRAWS - _PORTS), min(now, self._job.hung_at)
        noises, rest = _normal[first : first + _PORTS], now - busy + 0.3
        gpus = [
            GpuStatus(
                index,
                uuid,
                f"0000:{index + 1}8:00.0",
                is_up=True,
                celsius=float(round(66 + 2 * noise)),
                sm_hertz=1.98e9,
                watts=round(620 + 15 * noise, 3),
                limit_watts=700.0,
                joules=round(620 * now + noise + 1e7, 3),
                utilisation=1.0,
                processes=1,
                resting_seconds=rest,
                nvlink_domain="@0",
                nics=[f"mlx5_{index}"],
            )
            for index, (uuid, noise) in enumerate(zip(self._uuids, noises, strict=False))
        ]
        ports = [
            PortStatus(
                *(f"mlx5_{index}:1", f"0000:{index + 1}9:00.0", "MT4129", "InfiniBand", True, 50e9),
                *(float(int(6e9 * busy + 1e6 * (9 + noise))), rest, 0.0, 0.0, 0.0, 0.0),
            )
            for index, noise in enumerate(noises)
        ]
        return Devices(gpus, ports, boot=self._boot, is_site=True)


class QuickNode(Node):
    """Makes the same compact batches five times as fast, as copies of an earlier one with new counts and times."""

    def __init__(self, job: Job, number: int) -> None:
        super().__init__(job, number)
        self._has_culprit = number == job.culprit // GPUS
        self._template: SteadyRanks | None = None

    def batch(self, now: float, is_compact: bool = True, wanted_stacks: Collection[str] = ()) -> Batch:
        first, done = self._job.steps_done(self._reported_at) + 1, self._job.steps_done(now)
        if self._template is None or self._has_culprit or now > self._job.hung_at or wanted_stacks:
            has_titles = done >= first and self._reported_at // _TITLES_SECONDS != now // _TITLES_SECONDS
            batch = super().batch(now, is_compact, wanted_stacks)
            self._template = batch.steady[0] if has_titles and batch.steady else None
            return batch
        self._reported_at, network = now, Network(int(2e5 * now), 0, [self._address], interfaces=["eth0", "ib0"])
        moving = [rank.moving(now, None if index else network) for index, rank in enumerate(self._ranks)]
        tables = [_with_steps(self._template.tables[0], np.arange(first, done + 1))] if done >= first else []
        steady = [replace(self._template, moving=msgpack.encode(moving), tables=tables)]
        head = (BATCH_VERSION, self.name, self.name, self._boot[:8], next(self._numbers))
        return Batch(*head, [], devices=self._devices(now), steady=steady)


def _with_steps(table: StepTable, numbers: np.ndarray) -> StepTable:
    """Return a table of the same ranks and calls, with these steps."""
    shape, noise = (GPUS, table.counts[0], -1), _bulk_dice.standard_normal((GPUS, len(numbers)))
    first = np.frombuffer(table.numbers, INTEGER)[0]
    measures, shortest = (
        np.frombuffer(data, NUMBER).reshape(shape)[:, :1] for data in (table.measures, table.shortest)
    )
    positions = np.frombuffer(table.positions, INTEGER).reshape(shape)[:, :1] // first * numbers[:, None]
    seconds = np.zeros((*noise.shape, 2))
    seconds[..., 0] = STEP_SECONDS * (1 + 0.003 * _bulk_normal[numbers % _DRAWS] + 1e-5 * noise)
    measures = np.repeat(measures, len(numbers), axis=1)
    measures[..., MEASURES.index("blocked")] = seconds[..., 0] - 0.6 * STEP_SECONDS * (1 + _NOISE * noise)
    return replace(
        table,
        counts=[len(numbers)] * GPUS,
        numbers=numbers.astype(INTEGER).tobytes() * GPUS,
        seconds=seconds.tobytes(),
        positions=positions.tobytes(),
        measures=measures.tobytes(),
        shortest=(shortest * (1 + 0.02 * noise[..., None])).tobytes(),
    )


def _bits(*widths: int) -> list[int]:
    return [_dice.getrandbits(width) for width in widths]

"""Builds the reports that exporters would send, for tests of the pure parts."""

import itertools

import msgspec
import numpy as np
from msgspec.structs import replace

from stallwatch.config.thresholds import Thresholds
from stallwatch.detector.analysis.slow.detect import find_slowness
from stallwatch.detector.state.job import JobState
from stallwatch.protocol.batch import (
    BATCH_VERSION,
    Activity,
    Batch,
    Frontier,
    Group,
    Identity,
    Operation,
    RankReport,
    StepSummary,
    Transfer,
    Wait,
)
from stallwatch.ring import StepSource, to_ranges

_numbers = itertools.count(1)


def report(rank, world, reached=9, idle=0.0, ring=None, ending=None, steps=(), **activity):
    identity = Identity("job", rank, world, node=f"node-{rank // 2}")
    fields = {"step": 9, "idle_seconds": idle, "quiet_seconds": idle, "location": "train.py:7"} | activity
    frontier = Frontier({"g/all": reached})
    return RankReport(
        ring or f"ring-{rank}", identity, 100.0, 1000 + rank, frontier, Activity(**fields), ending, list(steps)
    )


def waiting(rank, world, seconds, name="all_reduce", size=8, timeout=1800, **others):
    """In operation 10 of the world group."""
    operation = Operation("g", "all", 10, name, seconds, size, "float32")
    group = Group("g", "the default group", to_ranges(list(range(world))), timeout)
    frontier = Frontier({"g/all": 10}, Wait([operation], seconds), recent=[operation], groups={"g": group})
    return replace(report(rank, world, idle=seconds, **others), frontier=frontier)


def job_of(reports, seen_at=0.0):
    job = JobState("job", reports[0].identity.world_size)
    for item in reports:
        job.update(item, seen_at)
    return job


def batch(reports, exporter="exporter", number=None, **others):
    return Batch(BATCH_VERSION, exporter, exporter, "life", number or next(_numbers), list(reports), **others)


def sent(message):
    """As the detector gets it."""
    return msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=type(message))


def noisy(seed, steps, world, noise=0.03, level=0.1):
    """Own seconds, by step and rank."""
    return level * np.exp(np.random.default_rng(seed).normal(0, noise, (steps, world)))


def summary(index, own, slowest, world, transfer=0.002, **fields):
    transfers = [Transfer("g/all", "all_reduce", 8, world, 1, index + 1, slowest - own + transfer)]
    seconds = slowest + transfer
    return StepSummary(index + 10, StepSource.OPTIMIZER, seconds, seconds - own, transfers=transfers, **fields)


def slowness(own, every=5, fields=lambda step, rank: {}):
    """Plays data-parallel steps to the analysis, and yields (steps so far, finding) as it goes."""
    world = own.shape[1]
    job = job_of([report(rank, world) for rank in range(world)])
    for index, row in enumerate(own.tolist()):
        slowest = max(row)
        for rank, seconds in enumerate(row):
            job.history.add(rank, summary(index, seconds, slowest, world, **fields(index, rank)), 0.0)
        if (index + 1) % every == 0:
            yield from ((index + 1, finding) for finding in find_slowness(job, Thresholds()))

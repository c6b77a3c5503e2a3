"""Real detectors and a real NATS server under the traffic of one simulated job of 131,072 ranks.

The whole path is run at the size of one share: its nodes' batches go over NATS to a detector, and that one's summaries
to a leader. That gives a share's figures at its full load. Then a leader is given the summaries of all shares at their
true pace, which gives the figures of the job's owner. With `--whole-ranks` as large as `--ranks`, which takes about 8
cores, nothing is put together from stages. The default takes about 17 minutes, 10 GB of memory and 1.2 GB of disk.
"""

import argparse
import asyncio
import contextlib
import itertools
import math
import multiprocessing
import tempfile
import time
from collections.abc import AsyncIterator, Coroutine, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import uvloop
from msgspec import msgpack

from stallwatch.bus.batches import packed_batch
from stallwatch.bus.connection import BusConnection, BusError
from stallwatch.bus.subjects import Subjects, slot_of
from stallwatch.detector.shares.messages import SummaryReply
from stallwatch.protocol import tokens
from stallwatch.protocol.batch import BATCH_SECONDS, SLOWEST_BATCH_SECONDS
from stallwatch.protocol.replies import Reply

from .fleet_recording import Timeline, record, recorded
from .fleet_site import CpuMeter, Site, site, sleep_until
from .harness import Figure, publish
from .scale_job import GPUS, SLOWNESS, STAGES, Job, QuickNode
from .scale_reader import Reader

_SHARE_RANKS = 16384
_LEAST_RANKS = 2048
_MOST_CORES, _MOST_GIGABYTES, _MOST_HANG_SECONDS, _MOST_CPU_RATIO = 0.7, 2, 15, 10
_SETTLE_SECONDS, _SLOW_SECONDS, _HUNG_SECONDS = 6.0, 22.4, 23.6
_ANSWER_SECONDS = 60.0
_FILLED_AT_ONCE = 512
_LATE_STEPS = 2 * SLOWEST_BATCH_SECONDS


class Cores(NamedTuple):
    """Of NATS, and then of each detector."""

    training: list[float]
    slow: list[float]
    hung: list[float]


@dataclass
class Stage:
    """The figures of one run."""

    cores: Cores
    peak_bytes: list[int]  # of each detector
    unseen_ranks: int
    straggler_seconds: float
    hang_seconds: float
    scrape_seconds: float


@dataclass
class Feed:
    """The traffic of one run. `zero` is when the history is full, from which the timeline counts."""

    timeline: Timeline
    zero: "asyncio.Future[float]" = field(default_factory=lambda: asyncio.get_running_loop().create_future())
    longest_seconds: float = 0.0  # from when a message was due until its reply, in the first 10 s of the hang

    def note(self, due: float) -> None:
        if self.zero.done() and 0 < due - self.zero.result() - self.timeline.hung_at < 10:
            self.longest_seconds = max(self.longest_seconds, time.monotonic() - due)


@contextlib.asynccontextmanager
async def _connection(place: Site, inboxes: str) -> AsyncIterator[BusConnection]:
    bus = BusConnection(place.settings, "benchmark", inboxes)
    await bus.connect()
    try:
        yield bus
    finally:
        await bus.close()


async def _feed_batches(place: Site, job: Job, feed: Feed) -> None:
    """Be the exporters of all nodes, on one connection. Each keeps the pace that it is asked for."""
    subjects, root, timeline = Subjects(place.settings.partition), place.settings.read_token() or "", feed.timeline
    nodes = [QuickNode(job, number) for number in range(job.world_size // GPUS)]
    job.slow_from, job.hung_at = timeline.job_age(timeline.slow_from), timeline.job_age(timeline.hung_at)
    offsets = [index * SLOWEST_BATCH_SECONDS / len(nodes) for index in range(len(nodes))]

    async def send(bus: BusConnection, node: QuickNode, moment: float, wanted: list[str]) -> Reply:
        taken_at, token = time.monotonic(), tokens.mint(root, "node", node.name)
        batch, subject = (
            msgpack.encode(node.batch(timeline.job_age(moment), True, wanted)),
            subjects.batches(slot_of(node.name)),
        )
        while True:
            try:
                answer = await bus.request(subject, packed_batch(batch, time.monotonic() - taken_at), token, 5.0)
                return msgpack.decode(answer, type=Reply)
            except BusError as error:  # as when its slot is between two detectors
                if error.status not in (None, 503):
                    raise
                await asyncio.sleep(BATCH_SECONDS)

    async def export(bus: BusConnection, node: QuickNode, zero: float, due: float) -> None:
        reply = Reply()
        while True:
            await sleep_until(due)
            taken_at = time.monotonic()
            reply = await send(bus, node, taken_at - zero, [request.ring for request in reply.stack_requests])
            feed.note(taken_at)
            due += BATCH_SECONDS if reply.stack_requests else reply.batch_seconds
            while due < time.monotonic():  # a round in which the last batch was still unanswered is passed over
                due += BATCH_SECONDS

    async with _connection(place, subjects.exporter_inboxes) as bus:
        # While the history is filled, the nodes go as fast as they are answered.
        for turn in range(math.ceil(timeline.start / SLOWEST_BATCH_SECONDS) - 1, 0):
            moments = [max(timeline.start, turn * SLOWEST_BATCH_SECONDS + offset) for offset in offsets]
            for first in range(0, len(nodes), _FILLED_AT_ONCE):
                some = itertools.islice(zip(nodes, moments, strict=True), first, first + _FILLED_AT_ONCE)
                await asyncio.gather(*(send(bus, node, moment, []) for node, moment in some))
        feed.zero.set_result(zero := time.monotonic())
        await asyncio.gather(
            *(export(bus, node, zero, zero + offset) for node, offset in zip(nodes, offsets, strict=True))
        )


async def _feed_summaries(place: Site, path: Path, shares: int, feed: Feed) -> None:
    """Be all shares. While the history is filled, they go as fast as the leader answers."""
    subjects, root = Subjects(place.settings.partition), place.settings.read_token()
    async with _connection(place, subjects.detector_inboxes) as bus:

        async def send(message: bytes) -> None:
            reply = await bus.request(subjects.of_leader("summaries"), message, root, _ANSWER_SECONDS)
            if (answer := msgpack.decode(reply, type=SummaryReply)).unknown or answer.refusals:
                raise RuntimeError(f"the leader has not taken a summary: {answer.unknown[:3]} {answer.refusals}")

        async def be_share(queue: "asyncio.Queue[tuple[float, bytes]]") -> None:
            while True:
                due, message = await queue.get()
                await send(message)
                feed.note(due)
                queue.task_done()

        async def read() -> None:
            await asyncio.sleep(2)  # for the leader to subscribe
            for moment, share, message in recorded(path):
                if moment >= 0 and not feed.zero.done():
                    await asyncio.gather(*(queue.join() for queue in queues))
                    feed.zero.set_result(time.monotonic() - moment)
                due = feed.zero.result() + moment if moment >= 0 else 0.0
                await sleep_until(due)
                while moment < 0 and queues[share].qsize():
                    await asyncio.sleep(0.01)
                queues[share].put_nowait((due, message))

        queues: list[asyncio.Queue[tuple[float, bytes]]] = [asyncio.Queue() for _ in range(shares)]
        await asyncio.gather(read(), *map(be_share, queues))


async def _measure(place: Site, job: Job, feed: Feed, readers: list[Reader]) -> Stage:
    timeline, zero, reader = feed.timeline, await feed.zero, readers[-1]
    await sleep_until(zero + timeline.measured_from)
    meter = CpuMeter([place.nats, *place.detectors])
    await sleep_until(zero + timeline.slow_from)
    training = meter.lap()
    unseen = await reader.unseen_ranks(job.steps_done(timeline.job_age(timeline.slow_from) - _LATE_STEPS))
    hung_at = zero + timeline.hung_at
    straggler_seconds = await reader.named_at(("straggler", "unknown"), hung_at + 5) - zero - timeline.slow_from
    await sleep_until(hung_at)
    slow = meter.lap()
    hang_seconds = await reader.named_at(("hang", "user_code"), zero + timeline.end + 30) - hung_at
    await sleep_until(zero + timeline.end)
    cores = Cores(training, slow, meter.lap())
    await readers[0].check_for_errors()
    peaks, scrape = [server.peak_bytes() for server in place.detectors], max(max(r.scrape_seconds) for r in readers)
    return Stage(cores, peaks, unseen, straggler_seconds, hang_seconds, scrape)


async def _run(place: Site, job: Job, timeline: Timeline, recording: Path | None) -> tuple[Stage, float]:
    """Return the figures, and the feed's longest delay. Every detector is scraped."""
    feed, token = Feed(timeline), place.settings.read_token() or ""
    readers = [Reader(job, server.port, token) for server in place.detectors]
    beside: list[Coroutine[Any, Any, None]] = [reader.scrape_forever() for reader in readers]
    beside.append(
        _feed_summaries(place, recording, _shares(job.world_size), feed)
        if recording
        else _feed_batches(place, job, feed)
    )
    measuring, tasks = asyncio.create_task(_measure(place, job, feed, readers)), list(map(asyncio.create_task, beside))
    try:
        for ended in (await asyncio.wait([measuring, *tasks], return_when=asyncio.FIRST_COMPLETED))[0]:
            ended.result()
        return measuring.result(), feed.longest_seconds
    finally:
        for task in (measuring, *tasks):
            task.cancel()
        await asyncio.wait([measuring, *tasks])
        for reader in readers:
            await reader.close()


def _whole_path(ranks: int, timeline: Timeline, database: str | None) -> tuple[Stage, float]:
    with site(1 + _shares(ranks), database) as place:
        return uvloop.run(_run(place, Job(ranks), timeline, None))


def _owner_alone(ranks: int, timeline: Timeline, database: str | None, kept: Path | None) -> tuple[Stage, float]:
    with tempfile.TemporaryDirectory() as folder:
        path = kept or Path(folder, "summaries")
        if not path.exists():  # in a process of its own, which gives its memory back
            recorder = multiprocessing.Process(target=record, args=(path, ranks, _shares(ranks), timeline))
            recorder.start()
            recorder.join()
            if recorder.exitcode:
                path.unlink(missing_ok=True)
                raise SystemExit("the summaries could not be recorded")
        with site(1, database) as place:
            return uvloop.run(_run(place, Job(ranks), timeline, path))


def _shares(ranks: int) -> int:
    return -(-ranks // _SHARE_RANKS)


def _of_detector(title: str, stage: Stage, number: int) -> Iterator[Figure]:
    yield Figure(title, "cores", [stage.cores.training[1 + number]], _MOST_CORES)
    yield Figure("  while a rank is slow", "cores", [stage.cores.slow[1 + number]], None)
    yield Figure("  while the job hangs", "cores", [stage.cores.hung[1 + number]], None)
    yield Figure("  its peak memory", "GB", [stage.peak_bytes[number] / 1e9], _MOST_GIGABYTES)


def _of_verdicts(stage: Stage) -> Iterator[Figure]:
    yield Figure("  not seen after that", "ranks", [stage.unseen_ranks], 0)
    yield Figure(f"  a rank {SLOWNESS:.0%} slower named", "s", [stage.straggler_seconds], None)
    yield Figure("  a quiet culprit named", "s", [stage.hang_seconds], _MOST_HANG_SECONDS)
    yield Figure("  slowest scrape", "s", [stage.scrape_seconds], None)
    yield Figure("  NATS", "cores", [stage.cores.training[0]], None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=131072)
    parser.add_argument("--whole-ranks", type=int, help=f"for the whole path; {_SHARE_RANKS} by default")
    parser.add_argument("--steps", type=int, default=256, help="with which the history is filled first")
    parser.add_argument("--seconds", type=float, default=30, help="over which the CPU is measured in training")
    parser.add_argument("--database", help="a postgresql:// URL, where each run makes a schema; SQLite by default")
    parser.add_argument("--recording", type=Path, help="keep the summaries in this file, or take them from it")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    ranks, whole_ranks = options.ranks, min(options.whole_ranks or _SHARE_RANKS, options.ranks)
    if any(size < _LEAST_RANKS or size % (GPUS * STAGES) for size in (ranks, whole_ranks)):
        parser.error(f"a number of ranks must be a multiple of {GPUS * STAGES}, and at least {_LEAST_RANKS}")
    slow_from = _SETTLE_SECONDS + round(options.seconds)
    hung_at = slow_from + _SLOW_SECONDS
    timeline = Timeline(options.steps, _SETTLE_SECONDS, slow_from, hung_at, hung_at + _HUNG_SECONDS)
    whole, share_seconds = _whole_path(whole_ranks, timeline, options.database)
    share = max(range(1, len(whole.peak_bytes)), key=lambda number: whole.cores.training[1 + number])
    figures = [
        *_of_detector(f"Whole path, {whole_ranks:,} simulated ranks: the owner", whole, 0),
        *_of_verdicts(whole),
        *_of_detector("The same run: the busiest share", whole, share),
        Figure("  a batch's longest wait for its reply as the job hangs", "s", [share_seconds], None),
    ]
    stages, hang_seconds = [whole], whole.hang_seconds
    if whole_ranks < ranks:
        owner, late_seconds = _owner_alone(ranks, timeline, options.database, options.recording)
        stages.append(owner)
        hang_seconds, multiple = owner.hang_seconds + share_seconds, ranks / whole_ranks
        total = owner.cores.training[1] + multiple * sum(whole.cores.training[2:])
        ratio = total / sum(whole.cores.training[1:])
        figures += [
            *_of_detector(f"One stage, {ranks:,} simulated ranks: the owner, on recorded summaries", owner, 0),
            *_of_verdicts(owner),
            Figure("  the most that it fell behind as the job hangs", "s", [late_seconds], None),
            Figure(
                "Put together: a quiet culprit named, with a share's longest wait",
                "s",
                [hang_seconds],
                _MOST_HANG_SECONDS,
            ),
            Figure("Put together: all detectors", "cores", [total], None),
            Figure(
                f"Put together: CPU for {multiple:g} times the ranks", "times", [ratio], multiple * _MOST_CPU_RATIO / 8
            ),
        ]
    headline = {
        "ranks": ranks,
        "busiest_process_cores": max(cores for stage in stages for cores in stage.cores.training[1:]),
        "busiest_process_cores_while_hung": max(cores for stage in stages for cores in stage.cores.hung[1:]),
        "memory_bytes": max(size for stage in stages for size in stage.peak_bytes),
        "hang_seconds": hang_seconds,
        "measured": "whole" if whole_ranks == ranks else "put together from stages",
        "whole_path_ranks": whole_ranks,
    }
    publish(iter(figures), options.json, headline)


if __name__ == "__main__":
    main()

"""One run of a fleet benchmark: it feeds a site's detectors over NATS, and measures them."""

import asyncio
import contextlib
import itertools
import math
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import msgpack

from stallwatch.bus.batches import packed_batch
from stallwatch.bus.connection import BusConnection, BusError
from stallwatch.bus.subjects import Subjects, slot_of
from stallwatch.detector.server.owners.owner import DIGEST_SECONDS
from stallwatch.detector.shares.messages import SummaryReply
from stallwatch.protocol import tokens
from stallwatch.protocol.batch import BATCH_SECONDS, SLOWEST_BATCH_SECONDS
from stallwatch.protocol.replies import Reply

from .fleet_recording import Timeline, recorded
from .fleet_site import CpuMeter, Site, sleep_until
from .scale_job import GPUS, Job, QuickNode
from .scale_reader import Reader

_SETTLE_SECONDS, _SLOW_SECONDS, _HUNG_SECONDS = 6.0, 22.4, 23.6
_ANSWER_SECONDS, _PATIENCE_SECONDS = 30.0, 120.0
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
    owned_jobs: list[int]  # of each detector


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


async def _request(
    bus: BusConnection, subject: str, body: Callable[[], bytes], key: str | None, timeout_seconds: float
) -> bytes:
    """Return the reply. As exporters and shares do, send again while no detector can answer."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            reply: bytes = await bus.request(subject, body(), key, timeout_seconds)
            return reply
        except BusError as error:  # as when a slot is between two detectors, or the leader is too busy for its lease
            if error.status not in (None, 503) or time.monotonic() > deadline:
                raise
            await asyncio.sleep(BATCH_SECONDS)


async def feed_batches(place: Site, jobs: Sequence[Job], feed: Feed) -> None:
    """Be the exporters of all nodes, on one connection. Each keeps the pace that it is asked for.

    The last job has the faults.
    """
    subjects, root, timeline = Subjects(place.settings.partition), place.settings.read_token() or "", feed.timeline
    nodes = [QuickNode(job, number) for job in jobs for number in range(job.world_size // GPUS)]
    jobs[-1].slow_from, jobs[-1].hung_at = timeline.job_age(timeline.slow_from), timeline.job_age(timeline.hung_at)
    offsets = [index * SLOWEST_BATCH_SECONDS / len(nodes) for index in range(len(nodes))]

    async def send(bus: BusConnection, node: QuickNode, moment: float, wanted: list[str]) -> Reply:
        taken_at, token = time.monotonic(), tokens.mint(root, "node", node.name)
        batch, subject = (
            msgpack.encode(node.batch(timeline.job_age(moment), True, wanted)),
            subjects.batches(slot_of(node.name)),
        )
        answer = await _request(bus, subject, lambda: packed_batch(batch, time.monotonic() - taken_at), token, 5.0)
        return msgpack.decode(answer, type=Reply)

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


async def feed_summaries(place: Site, path: Path, shares: int, feed: Feed) -> None:
    """Be all shares. While the history is filled, they go as fast as the leader answers."""
    subjects, root = Subjects(place.settings.partition), place.settings.read_token()
    async with _connection(place, subjects.detector_inboxes) as bus:

        async def send(message: bytes) -> None:
            reply = await _request(bus, subjects.of_leader("summaries"), lambda: message, root, _ANSWER_SECONDS)
            if (answer := msgpack.decode(reply, type=SummaryReply)).unknown or answer.refusals:
                raise RuntimeError(f"the leader has not taken a summary: {answer.unknown[:3]} {answer.refusals}")

        async def be_share(queue: "asyncio.Queue[tuple[float, bytes]]") -> None:
            while True:
                due, message = await queue.get()
                await send(message)
                feed.note(due)
                queue.task_done()

        async def read() -> None:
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


async def _measure(place: Site, job: Job, feed: Feed, readers: list[Reader], has_owners: bool) -> Stage:
    timeline, zero, reader = feed.timeline, await feed.zero, readers[-1]
    await sleep_until(zero + timeline.measured_from)
    meter = CpuMeter([place.nats, *place.detectors])
    await sleep_until(zero + timeline.slow_from)
    training = meter.lap()
    late_steps = _LATE_STEPS + (DIGEST_SECONDS[1] if has_owners else 0)
    unseen = await reader.unseen_ranks(job.steps_done(timeline.job_age(timeline.slow_from) - late_steps))
    hung_at = zero + timeline.hung_at
    straggler_seconds = await reader.named_at(("straggler", "unknown"), hung_at + 5) - zero - timeline.slow_from
    await sleep_until(hung_at)
    slow = meter.lap()
    hang_seconds = await reader.named_at(("hang", "user_code"), zero + timeline.end + 30) - hung_at
    await sleep_until(zero + timeline.end)
    cores = Cores(training, slow, meter.lap())
    await readers[0].check_for_errors()
    peaks, scrape = [server.peak_bytes() for server in place.detectors], max(max(r.scrape_seconds) for r in readers)
    owned = [await item.owned_jobs() for item in readers]
    return Stage(cores, peaks, unseen, straggler_seconds, hang_seconds, scrape, owned)


async def run(
    place: Site, jobs: Sequence[Job], timeline: Timeline, send: Callable[[Feed], Coroutine[Any, Any, None]]
) -> tuple[Stage, float]:
    """Return the figures, and the feed's longest delay. Every detector is scraped."""
    feed, token, job = Feed(timeline), place.settings.read_token() or "", jobs[-1]
    readers = [Reader(job, server.port, token, jobs[:-1]) for server in place.detectors]
    beside = [*(reader.scrape_forever() for reader in readers), send(feed)]
    measuring = asyncio.create_task(_measure(place, job, feed, readers, len(jobs) > 1))
    tasks = list(map(asyncio.create_task, beside))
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


def timeline_of(steps: int, seconds: float, slow_seconds: float = _SLOW_SECONDS) -> Timeline:
    """Return that of a run whose history is filled with `steps`, and whose training is measured for `seconds`."""
    slow_from = _SETTLE_SECONDS + round(seconds)
    hung_at = slow_from + slow_seconds
    return Timeline(steps, _SETTLE_SECONDS, slow_from, hung_at, hung_at + _HUNG_SECONDS)

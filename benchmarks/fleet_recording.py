"""Records what the shares of a very large job send, for a leader to be given later at the true pace.

Every node's batches pass through the product's own shares and leader, on a simulated clock. That takes several times
as long as the job would, since few machines have the cores for all shares at once.
"""

import gc
import heapq
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from msgspec import msgpack

from stallwatch.config.settings import Settings
from stallwatch.detector.evidence.recorder import EvidenceRecorder
from stallwatch.detector.pipeline import Pipeline
from stallwatch.process.compression import zstd
from stallwatch.protocol.batch import BATCH_SECONDS, SLOWEST_BATCH_SECONDS

from .scale_job import GPUS, Job, QuickNode
from .shares import Shares

_GATHER_SECONDS = 0.25  # as a share in a large fleet does
_STARTED_SECONDS = 11.0  # the job's age at its first batches
_SPEED = 8  # while the history is filled, the job's clock runs so much faster


class Timeline(NamedTuple):
    """What happens when, in seconds since the history was full."""

    filled_steps: float
    measured_from: float
    slow_from: float
    hung_at: float
    end: float

    @property
    def start(self) -> float:
        return -self.filled_steps / _SPEED

    def job_age(self, time: float) -> float:
        """Return what the job's own clock shows at this time."""
        return _STARTED_SECONDS + self.filled_steps + min(time, time * _SPEED)


class RecordedSummary(NamedTuple):
    time: float  # negative while the history is filled
    share: int
    message: bytes


class _NoEvidence(EvidenceRecorder):  # type: ignore[misc]
    """This leader only answers the shares. The one that is measured does everything."""

    def record(self, *_: object) -> int:
        return 0


def record(path: Path, ranks: int, shares: int, timeline: Timeline) -> None:
    gc.disable()  # the simulated nodes are millions of objects, and nothing here makes cycles
    job, settings = Job(ranks), Settings.model_construct()
    nodes = [QuickNode(job, number) for number in range(ranks // GPUS)]
    job.slow_from, job.hung_at = timeline.job_age(timeline.slow_from), timeline.job_age(timeline.hung_at)
    pipeline, began_at = Pipeline(settings, recorder=_NoEvidence(settings)), timeline.start
    due = [(began_at + index * SLOWEST_BATCH_SECONDS / len(nodes), index) for index in range(len(nodes))]
    wanted: dict[int, list[str]] = {}
    now = began_at
    with zstd.open(path, "wb", level=1) as file:

        def write(share: int, message: bytes) -> None:
            entry = msgpack.encode(RecordedSummary(now, share, message))
            file.write(len(entry).to_bytes(8, "little") + entry)

        fleet = Shares(pipeline, shares, on_summary=write)
        for turn in itertools.count(1):
            if (now := began_at + turn * _GATHER_SECONDS) > timeline.end:
                return
            taken = []
            while due and due[0][0] <= now:
                taken.append(heapq.heappop(due))
            batches = [(now - at, nodes[i].batch(timeline.job_age(at), True, wanted.pop(i, ()))) for at, i in taken]
            replies = fleet.deliver(batches, now)
            for at, index in taken:
                reply = replies[nodes[index].name]
                wanted |= {index: [request.ring for request in reply.stack_requests]} if reply.stack_requests else {}
                seconds = SLOWEST_BATCH_SECONDS if at < 0 else reply.batch_seconds
                heapq.heappush(due, (at + (BATCH_SECONDS if reply.stack_requests else seconds), index))
            if turn % round((1 if now > 0 else SLOWEST_BATCH_SECONDS) / _GATHER_SECONDS) == 0:
                pipeline.tick(now)
                print(f"recorded {now - began_at:.0f} of {timeline.end - began_at:.0f} s", end="\r", file=sys.stderr)


def recorded(path: Path) -> Iterator[RecordedSummary]:
    with zstd.open(path, "rb") as file:
        while size := int.from_bytes(file.read(8), "little"):
            yield msgpack.decode(file.read(size), type=RecordedSummary)

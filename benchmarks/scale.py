"""One real detector under the traffic of a simulated job: its CPU, its memory, and how soon it names a culprit.

The job trains until the detector's history is full, and is measured. Then one rank becomes slow, and later falls quiet.
The same is done with a tenth of the ranks, and the slow rank is also timed in a job of 8. The default takes 14 minutes.
"""

import argparse
import asyncio
import contextlib
import random
import re
import secrets
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
import uvloop

from stallwatch.detector.state.budget import batch_seconds
from stallwatch.process.listen import raise_open_file_limit
from stallwatch.protocol import tokens
from stallwatch.protocol.batch import SLOWEST_BATCH_SECONDS

from .harness import STALLWATCH, Figure, clean_environment, publish
from .scale_feed import Exporter
from .scale_job import GPUS, SLOWNESS, STAGES, STEP_SECONDS, Job, Node
from .scale_reader import Reader
from .scale_traffic import real_traffic

_WARM_SECONDS = 260.0  # a detector keeps 256 steps
_SHORT_WARM_SECONDS = 15.0
_PATIENCE_SECONDS = 90.0
_AFTER_HANG_SECONDS = 16.0  # its evidence is stored and drawn in that time, which needs memory too
_MOST_KILOBYTES = 20
_MOST_LAG = 1.05
_MOST_CORES, _MOST_GIGABYTES, _MOST_HANG_SECONDS, _MOST_LATER_SECONDS = 0.35, 0.8, 12, 3
_PIPELINE = GPUS * STAGES


@dataclass(frozen=True)
class Result:
    ranks: int
    cores: float
    memory_bytes: int  # the most that it ever held, the hang included
    hang_seconds: float
    hung_cores: float
    unseen_ranks: int
    batch_seconds: float
    node_bytes_per_second: float
    slowest_scrape_seconds: float
    feed_cores: float
    straggler_seconds: float | None  # from the start of its first slow step
    slow_cores: float


@contextlib.contextmanager
def detector(token: str) -> Iterator[tuple[psutil.Process, int]]:
    """At default settings. Gives its process and its port."""
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        command = [*STALLWATCH, "detector", "--listen", "127.0.0.1:0", "--state-dir", folder]
        environment = clean_environment() | {"STALLWATCH_TOKEN": token}
        with subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log) as process:
            try:
                while not (found := re.search(r"detector at \S+:(\d+),", said := Path(log.name).read_text())):
                    if process.poll() is not None:
                        raise RuntimeError(f"the detector did not start: {said}")
                    time.sleep(0.05)
                yield psutil.Process(process.pid), int(found[1])
            finally:
                process.kill()


class Trial:
    def __init__(self, ranks: int, process: psutil.Process, port: int, token: str, with_straggler: bool) -> None:
        self._job, self._process, self._with_straggler = Job(ranks), process, with_straggler
        nodes = [Node(self._job, number) for number in range(ranks // GPUS)]
        self._exporters = [Exporter(node, port, tokens.mint(token, "node", node.name)) for node in nodes]
        self._reader = Reader(self._job, port, token)
        self._began_at = time.monotonic()

    async def run(self, warm_seconds: float, seconds: float, after_hang_seconds: float) -> Result:
        # Exporters come up one after another, and so their rounds are spread.
        spread = SLOWEST_BATCH_SECONDS / len(self._exporters)
        beside = [item.run(self._began_at, index * spread) for index, item in enumerate(self._exporters)]
        tasks = [asyncio.create_task(work) for work in (*beside, self._reader.scrape_forever())]
        measuring = asyncio.create_task(self._measure(warm_seconds, seconds, after_hang_seconds))
        try:
            for ended in (await asyncio.wait([measuring, *tasks], return_when=asyncio.FIRST_COMPLETED))[0]:
                ended.result()
            return measuring.result()
        finally:
            for task in (measuring, *tasks):
                task.cancel()
            await asyncio.wait([measuring, *tasks])
            await self._reader.close()

    async def _measure(self, warm_seconds: float, seconds: float, after_hang_seconds: float) -> Result:
        await asyncio.sleep(warm_seconds)
        before = self._totals()
        await asyncio.sleep(seconds)
        elapsed, cpu, feed_cpu, batches, sent = (b - a for a, b in zip(before, self._totals(), strict=True))
        least_step = self._job.steps_done(time.monotonic() - self._began_at - SLOWEST_BATCH_SECONDS)
        unseen_ranks = await self._reader.unseen_ranks(least_step)
        straggler_seconds = await self._slow_down() if self._with_straggler else None
        slow_at, slow_cpu = self._totals()[:2]
        await asyncio.sleep(after_hang_seconds * self._with_straggler + random.random() * SLOWEST_BATCH_SECONDS)
        hung_at, hung_cpu = self._totals()[:2]
        self._job.hung_at = hung_at - self._began_at
        hang_seconds = await self._reader.named_at(("hang", "user_code"), hung_at + _PATIENCE_SECONDS) - hung_at
        await asyncio.sleep(after_hang_seconds)
        ended_at, ended_cpu = self._totals()[:2]
        await self._reader.check_for_errors()
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return Result(
            ranks=self._job.world_size,
            cores=cpu / elapsed,
            memory_bytes=1024 * int(status.partition("VmHWM:")[2].split()[0]),
            hang_seconds=hang_seconds,
            hung_cores=(ended_cpu - hung_cpu) / (ended_at - hung_at),
            unseen_ranks=unseen_ranks,
            batch_seconds=elapsed * len(self._exporters) / batches,
            node_bytes_per_second=sent / elapsed / len(self._exporters),
            slowest_scrape_seconds=max(self._reader.scrape_seconds),
            feed_cores=feed_cpu / elapsed,
            straggler_seconds=straggler_seconds,
            slow_cores=(hung_cpu - slow_cpu) / (hung_at - slow_at),
        )

    async def _slow_down(self) -> float:
        """Returns how long the straggler took to name. It is slow from the next step on."""
        self._job.slow_from = (self._job.steps_done(time.monotonic() - self._began_at) + 1) * STEP_SECONDS
        slowed_at = self._began_at + self._job.slow_from
        return await self._reader.named_at(("straggler", "unknown"), slowed_at + _PATIENCE_SECONDS) - slowed_at

    def _totals(self) -> tuple[float, float, float, int, int]:
        batches, sent = sum(e.batches for e in self._exporters), sum(e.sent_bytes for e in self._exporters)
        return time.monotonic(), sum(self._process.cpu_times()[:4]), time.process_time(), batches, sent


def measured(
    ranks: int, warm_seconds: float, seconds: float, after_hang_seconds: float, with_straggler: bool = True
) -> Result:
    token = secrets.token_hex(32)
    with detector(token) as (process, port):
        return uvloop.run(
            Trial(ranks, process, port, token, with_straggler).run(warm_seconds, seconds, after_hang_seconds)
        )


def figures_of(results: list[Result], straggler_seconds_of_8: float | None) -> Iterator[Figure]:
    """Of runs of one size. Each must meet the targets."""

    def figure(name: str, unit: str, field: str, target: float | None = None, per: float = 1) -> Figure:
        return Figure(name, unit, [getattr(result, field) / per for result in results], target)

    ranks = results[0].ranks
    yield figure(f"Detector, {ranks:,} simulated ranks", "cores", "cores", _MOST_CORES)
    yield figure("  not seen at the end of that", "ranks", "unseen_ranks", 0)
    yield figure("  its peak memory", "GB", "memory_bytes", _MOST_GIGABYTES, 1e9)
    yield figure("  a quiet culprit named", "s", "hang_seconds", _MOST_HANG_SECONDS)
    if straggler_seconds_of_8 is not None:
        latest = round(straggler_seconds_of_8 + _MOST_LATER_SECONDS, 1)
        yield figure(f"  a rank {SLOWNESS:.0%} slower named", "s", "straggler_seconds", latest)
        yield figure("  while that rank is slow", "cores", "slow_cores")
    yield figure("  while the job hangs", "cores", "hung_cores")
    yield figure("  slowest scrape", "s", "slowest_scrape_seconds")
    # One process can hardly pass one core. A detector that needs more shows it by answering late.
    asked_seconds = batch_seconds(ranks // GPUS)
    yield figure("  between a node's batches", "s", "batch_seconds", round(_MOST_LAG * asked_seconds, 2))
    yield figure("  a node's traffic", "kB/s", "node_bytes_per_second", _MOST_KILOBYTES, 1000)
    yield figure("  the feed's own load", "cores", "feed_cores")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=16384, help=f"a multiple of {_PIPELINE}")
    parser.add_argument("--warm-seconds", type=float, default=_WARM_SECONDS)
    parser.add_argument("--seconds", type=float, default=60, help="over which CPU and traffic are measured")
    parser.add_argument("--skip", choices=["tenth", "real-node"], action="append", default=[])
    parser.add_argument("--straggler", action=argparse.BooleanOptionalAction, default=True, help="before the hang")
    parser.add_argument("--runs", type=int, default=1, help="at the full size")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if options.ranks < 2 * _PIPELINE or options.ranks % _PIPELINE:
        parser.error(f"--ranks must be a multiple of {_PIPELINE}, and at least {2 * _PIPELINE}")
    raise_open_file_limit()
    times = (options.warm_seconds, options.seconds, _AFTER_HANG_SECONDS, options.straggler)
    runs = [measured(options.ranks, *times) for _ in range(options.runs)]
    of_8 = measured(GPUS, _SHORT_WARM_SECONDS, 1, 0).straggler_seconds if options.straggler else None
    large = max(runs, key=lambda run: run.cores)

    def figures() -> Iterator[Figure]:
        if of_8 is not None:
            yield Figure(f"A rank {SLOWNESS:.0%} slower named among {GPUS}", "s", [of_8], None)
        yield from figures_of(runs, of_8)
        if "tenth" not in options.skip and (tenth := options.ranks // 10 // _PIPELINE * _PIPELINE) > _PIPELINE:
            small = measured(tenth, *times)
            yield from figures_of([small], of_8)
            title = f"{large.ranks / small.ranks:.1f} times the ranks"
            yield Figure(f"{title}: CPU", "times", [large.cores / small.cores], 12)
            yield Figure(f"{title}: memory", "times", [large.memory_bytes / small.memory_bytes], 12)
        if "real-node" not in options.skip:
            yield from (real_traffic(collectives, _MOST_KILOBYTES) for collectives in (4, 256))

    headline = {
        name: max(getattr(run, name) for run in runs) for name in ("ranks", "cores", "memory_bytes", "hang_seconds")
    }
    publish(figures(), options.json, headline)


if __name__ == "__main__":
    main()

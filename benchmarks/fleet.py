"""Real detectors and a real NATS server under the traffic of one simulated job of 131,072 ranks.

The whole path is run at the size of one share: its nodes' batches go over NATS to a detector, and that one's summaries
to a leader. That gives a share's figures at its full load. Then a leader is given the summaries of all shares at their
true pace, which gives the figures of the job's owner. With `--whole-ranks` as large as `--ranks`, which takes about 8
cores, nothing is put together from stages. The default takes 12 to 18 minutes, 10 GB of memory and 1.2 GB of disk.
"""

import argparse
import multiprocessing
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import uvloop

from .fleet_recording import Timeline, record
from .fleet_run import Stage, feed_batches, feed_summaries, run, timeline_of
from .fleet_site import site
from .harness import Figure, publish
from .scale_job import GPUS, SLOWNESS, STAGES, Job

_SHARE_RANKS = 16384
_LEAST_RANKS = 2048
_MOST_CORES, _MOST_GIGABYTES, _MOST_HANG_SECONDS, _MOST_CPU_RATIO = 0.7, 2, 15, 10


def _whole_path(ranks: int, timeline: Timeline, database: str | None) -> tuple[Stage, float]:
    with site(1 + _shares(ranks), database) as place:
        jobs = [Job(ranks)]
        return uvloop.run(run(place, jobs, timeline, partial(feed_batches, place, jobs)))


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
            return uvloop.run(run(place, [Job(ranks)], timeline, partial(feed_summaries, place, path, _shares(ranks))))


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
    timeline = timeline_of(options.steps, options.seconds)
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

"""Real detectors and a real NATS server under the traffic of many small simulated jobs.

The whole path is run once for each number of detectors, so the figures show how much work the others take from the
leader. One job has a slow rank and then hangs. The default takes about 6 minutes.
"""

import argparse
from collections.abc import Iterator
from functools import partial

import uvloop

from .fleet_recording import Timeline
from .fleet_run import feed_batches, run, timeline_of
from .fleet_site import site
from .harness import Figure, publish
from .scale_job import GPUS, SLOWNESS, STAGES, Job

_MOST_HANG_SECONDS = 15
_SLOW_SECONDS = 70.4  # jobs take turns in the search for slowness


def _figures(count: int, ranks: int, detectors: int, timeline: Timeline, database: str | None) -> Iterator[Figure]:
    jobs = [Job(ranks, name=str(8841203 + number), first_node=number * ranks // GPUS) for number in range(count)]
    with site(detectors, database) as place:
        stage, longest_seconds = uvloop.run(run(place, jobs, timeline, partial(feed_batches, place, jobs)))
    cores, busiest = stage.cores.training[1:], {"the leader": 0}
    if detectors > 1:
        busiest["the busiest other"] = max(range(1, detectors), key=cores.__getitem__)
    yield Figure(f"{count:,} simulated jobs of {ranks} ranks, detectors: {detectors}", "cores", [sum(cores)], None)
    for title, number in busiest.items():
        yield Figure(f"  {title}", "cores", [cores[number]], None)
        yield Figure("    its peak memory", "GB", [stage.peak_bytes[number] / 1e9], None)
        yield Figure("    it owns", "jobs", [stage.owned_jobs[number]], None)
    yield Figure("  not seen", "ranks", [stage.unseen_ranks], 0)
    yield Figure(f"  a rank {SLOWNESS:.0%} slower named", "s", [stage.straggler_seconds], None)
    yield Figure("  a quiet culprit named", "s", [stage.hang_seconds], _MOST_HANG_SECONDS)
    yield Figure("  the longest that a batch waited for its reply meanwhile", "s", [longest_seconds], None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", type=int, default=256)
    parser.add_argument("--ranks", type=int, default=64, help="of each job")
    parser.add_argument("--detectors", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--steps", type=int, default=96, help="with which the history is filled first")
    parser.add_argument("--seconds", type=float, default=30, help="over which the CPU is measured in training")
    parser.add_argument("--database", help="a postgresql:// URL, where each run makes a schema; SQLite by default")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if options.ranks < 1 or options.ranks % (GPUS * STAGES) or min(options.jobs, *options.detectors) < 1:
        parser.error(f"--ranks must be a multiple of {GPUS * STAGES}, and every number at least 1")
    timeline = timeline_of(options.steps, options.seconds, _SLOW_SECONDS)
    runs = (_figures(options.jobs, options.ranks, count, timeline, options.database) for count in options.detectors)
    publish((figure for figures in runs for figure in figures), options.json)


if __name__ == "__main__":
    main()

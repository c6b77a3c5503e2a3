"""Scores the detector on simulated jobs: python -m benchmarks.scorecard. Exits with 1 if a target is missed."""

import argparse
import json
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

from rich.console import Console
from rich.progress import track

from .card import card, lines
from .plans import DEFAULT, FULL, KINDS, Size, plans
from .trial import play


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--full", action="store_true", help="30 runs of each kind at 8 and 512 ranks, and 3 at 4,096")
    parser.add_argument("--seed", type=int, default=2, help="the detector was tuned on 0 and 1")
    parser.add_argument(
        "--kind", action="append", choices=[kind.name for kind in KINDS], metavar="NAME", help="only it"
    )
    parser.add_argument("--ranks", type=int, choices=sorted(FULL.of_each_kind), help="of the kinds, only at this size")
    options = parser.parse_args()
    if options.seed < 0:
        parser.error("--seed must not be negative")
    size = FULL if options.full else DEFAULT
    if options.kind or options.ranks:
        size = Size(size.of_each_kind, {}, {}, 0)
    if options.ranks:
        size = replace(size, of_each_kind={options.ranks: size.of_each_kind.get(options.ranks, 1)})
    wanted = plans(size, options.seed, [kind for kind in KINDS if not options.kind or kind.name in options.kind])
    with ProcessPoolExecutor() as workers:
        # The last tables have the longest runs, so they start first.
        runs = {table: [workers.submit(play, plan) for plan in wanted[table]] for table in reversed(wanted)}
        for run in track([run for part in runs.values() for run in part], "Runs", console=Console(stderr=True)):
            run.result()
    result = card({table: [run.result() for run in part] for table, part in runs.items()})
    print(json.dumps(result, indent=1) if options.json else "\n".join(lines(result)))
    sys.exit(bool(result["missed"]))


if __name__ == "__main__":
    main()

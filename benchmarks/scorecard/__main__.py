"""Scores the detector on simulated jobs: python -m benchmarks.scorecard. Exits with 1 if a target is missed."""

import argparse
import gc
import json
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import track

from .card import card
from .plans import DEFAULT, FULL, KINDS, SEEDS_APART, Size, plans
from .tables import lines
from .trial import play

_YOUNG_OBJECTS = 200_000  # at Python's 700, a tenth of a large run goes to collections that free nothing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="in place of Markdown")
    parser.add_argument("--show", type=Path, metavar="FILE", help="run nothing, and print this output of --json")
    parser.add_argument("--full", action="store_true", help="30 runs of each kind at 8 and 512 ranks, and 3 at 4,096")
    parser.add_argument("--seed", type=int, default=100, help="the detector was tuned on 0 to 9")
    parser.add_argument(
        "--kind", action="append", choices=[kind.name for kind in KINDS], metavar="NAME", help="only it"
    )
    parser.add_argument("--ranks", type=int, choices=sorted(FULL.of_each_kind), help="of the kinds, only at this size")
    parser.add_argument("--runs", action="append", type=_runs, default=[], metavar="RANKS=N", help="of each kind")
    parser.add_argument("--shares", type=int, default=0, help="pass the batches through so many shares of a bus")
    parser.add_argument(
        "--summarise-all", action="store_true", help="shares summarise small jobs too, as they do large"
    )
    parser.add_argument("--owner", action="store_true", help="a detector other than the leader owns each small job")
    parser.add_argument("--workers", type=int, help="processes; one for each core by default")
    options = parser.parse_args()
    if options.seed < 0:
        parser.error("--seed must not be negative")
    if options.shares < 0 or ((options.summarise_all or options.owner) and not options.shares):
        parser.error("--shares must not be negative, and --summarise-all and --owner need it")
    if options.workers is not None and options.workers < 1:
        parser.error("--workers must be at least 1")
    if options.show:
        try:
            result = json.loads(options.show.read_text())
            text = "\n".join(lines(result))
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            parser.error(f"{options.show} cannot be read as an output of --json: {error}")
    else:
        result = _run(options)
        text = "\n".join(lines(result))
    print(json.dumps(result, indent=1) if options.json else text)
    sys.exit(bool(result["missed"]))


def _runs(text: str) -> tuple[int, int]:
    ranks, _, count = text.partition("=")
    if ranks not in map(str, FULL.of_each_kind) or not count.isdecimal() or int(count) > SEEDS_APART:
        raise argparse.ArgumentTypeError(f"give 8, 512 or 4096 ranks and up to {SEEDS_APART:,} runs, as in 512=10")
    return int(ranks), int(count)


def _run(options: argparse.Namespace) -> dict[str, Any]:
    size = FULL if options.full else DEFAULT
    size = replace(size, of_each_kind=size.of_each_kind | dict(options.runs))
    if options.kind or options.ranks:
        size = Size(size.of_each_kind, {}, {}, 0)
    if options.ranks:
        size = replace(size, of_each_kind={options.ranks: size.of_each_kind.get(options.ranks, 1)})
    wanted = plans(size, options.seed, [kind for kind in KINDS if not options.kind or kind.name in options.kind])
    shared: dict[str, Any] = {"shares": options.shares, "has_owner": options.owner}
    shared |= {"most_whole_ranks": 0} if options.summarise_all else {}
    wanted = {table: [replace(plan, **shared) for plan in own] for table, own in wanted.items()}
    if not any(wanted.values()):
        sys.exit("these options leave nothing to run")
    with ProcessPoolExecutor(options.workers, initializer=_collect_seldom) as workers:
        # The last tables have the longest runs, so they start first.
        runs = {table: [workers.submit(play, plan) for plan in wanted[table]] for table in reversed(wanted)}
        for run in track([run for part in runs.values() for run in part], "Runs", console=Console(stderr=True)):
            run.result()
    return card({table: [run.result() for run in part] for table, part in runs.items()})


def _collect_seldom() -> None:
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)


if __name__ == "__main__":
    main()

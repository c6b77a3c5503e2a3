"""Overlapping faults at random moments, and then job churn. It needs root, PostgreSQL, NATS, nft and cc.

The detectors, the database, NATS, two exporters and the job that must not be harmed are real. The nodes whose
incidents must not be lost, the thousand short jobs and the 2,048 exporters are simulated. Exits with 1 if anything went
wrong.
"""

import argparse
import json
import random
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from tests.chaos.churn import churn
from tests.chaos.faults import drawn
from tests.chaos.trial import play

_STORES = ("sqlite", "postgres", "bus")
_FLAT = {"MB": (1.05, 0), "open files": (1.1, 6), "series": (1.2, 10)}  # the factor and the count that noise may add


def _faults(stores: list[str], count: int, seed: int) -> dict[str, Any]:
    found: defaultdict[str, list[Any]] = defaultdict(list)
    played: Counter[str] = Counter()
    failures = redeliveries = 0
    for store in stores:
        rounds = drawn(store, count // len(stores), random.Random(f"{store} {seed}"))
        with tempfile.TemporaryDirectory() as folder:
            wrong, figures = play(
                Path(folder), store, rounds, seed, on_round=lambda names: print(*names, file=sys.stderr)
            )
        played.update(name for names in rounds for name in names)
        failures += sum(map(len, wrong.values()))
        redeliveries += figures.pop("redeliveries")
        for name, items in (wrong | figures).items():
            found[name] += items
    return {"faults": played.total(), "by_kind": played, "failures": failures, "redeliveries": redeliveries, **found}


def _churn(store: str, minutes: float) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        jobs, figures = churn(Path(folder), store, minutes * 60)
    limits = {name: _FLAT[name.partition(" ")[2]] for name in figures}
    grown = [name for name, (middle, end) in figures.items() if end > middle * limits[name][0] + limits[name][1]]
    return {"churned_jobs": jobs, "middle_and_end": figures, "grown": grown}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--churn-minutes", type=float, default=30)
    parser.add_argument(
        "--store", choices=_STORES, help="bus is PostgreSQL and NATS. Default: a third of the faults on each"
    )
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    stores = [options.store] if options.store else list(_STORES)
    results = _faults(stores, options.faults, options.seed) if options.faults else {}
    results |= _churn(stores[-1], options.churn_minutes) if options.churn_minutes else {}
    print(json.dumps(results, indent=2))
    sys.exit(bool(results.get("failures") or results.get("grown")))


if __name__ == "__main__":
    main()

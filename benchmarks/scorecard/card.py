"""The scorecard as data, and as text."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import fields
from typing import Any, Final

from scipy import stats

from . import baselines
from .scoring import Share, first_right, mistakes, score
from .trial import STALLWATCH, Outcome

METHODS: Final = (STALLWATCH, *baselines.NAMES)
TARGETS: Final = {"precision": 0.99, "recall": 0.98, "cause_accuracy": 0.95}
_STEPS = 200
_FOUND_SHARE = 0.9
_SMALLEST_PERCENT = 5


def card(outcomes: dict[str, list[Outcome]]) -> dict[str, Any]:
    runs = [*outcomes["kinds"], *outcomes["fleet"]]
    total, everything = score(runs, STALLWATCH), [outcome for part in outcomes.values() for outcome in part]
    figures = {name: getattr(total, name).value for name in TARGETS}
    evictions, slowness, hours = (
        score(everything, STALLWATCH).wrong_evictions,
        _slowness(outcomes["slowness"]),
        _hours(outcomes["hours"]),
    )
    missed = [name for name, least in TARGETS.items() if figures[name] is not None and figures[name] < least]
    missed += ["wrong_evictions"] * bool(evictions) + ["false_pages"] * bool(hours["false_pages"])
    missed += ["smallest_straggler"] * bool(outcomes["slowness"] and (slowness["percent"] or 100) > _SMALLEST_PERCENT)
    return {
        "source": "simulated",
        **figures,
        "wrong_evictions": evictions,
        "missed": missed,
        "smallest_straggler": slowness,
        "healthy_job": hours,
        "all": _row(runs),
        "fleet_mix": _row(outcomes["fleet"]),
        "by_ranks": {name: _row(part) for name, part in _split(runs, lambda outcome: str(outcome.world)).items()},
        "by_kind": {name: _row(part) for name, part in _split(outcomes["kinds"], lambda item: item.name).items()},
        "mistakes": [
            f"{outcome.name}, {outcome.world} ranks, seed {outcome.seed}: {mistake}"
            for outcome in (*runs, *outcomes["hours"])
            for mistake in mistakes(outcome, STALLWATCH)
        ],
    }


def _split(outcomes: list[Outcome], name_of: Callable[[Outcome], str]) -> dict[str, list[Outcome]]:
    parts = defaultdict(list)
    for outcome in outcomes:
        parts[name_of(outcome)].append(outcome)
    return parts


def _share(share: Share) -> dict[str, Any]:
    return {"count": share.count, "of": share.of, "interval": share.interval}


def _row(outcomes: list[Outcome]) -> dict[str, Any]:
    row = {}
    for method in METHODS:
        total = score(outcomes, method)
        values = {item.name: getattr(total, item.name) for item in fields(total)}
        delays = [found.time - item.onset for item in outcomes if (found := first_right(item, method))]
        row[method] = {name: _share(value) if isinstance(value, Share) else value for name, value in values.items()}
        row[method]["median_seconds"] = statistics.median(delays) if delays else None
    return row


def _slowness(outcomes: list[Outcome]) -> dict[str, Any]:
    """The smallest from which on nine runs in ten find it."""

    def is_found(outcome: Outcome) -> bool:
        found = first_right(outcome, STALLWATCH)
        return found is not None and found.step - outcome.onset_step <= _STEPS

    parts = _split(outcomes, lambda outcome: outcome.name)
    shares = {name: Share(sum(map(is_found, part)), len(part)) for name, part in parts.items()}
    smallest = None
    for name, share in reversed(shares.items()):
        if share.count < _FOUND_SHARE * share.of:
            break
        smallest = int(name.rstrip("%"))
    return {"percent": smallest, "found": {name: _share(share) for name, share in shares.items()}}


def _hours(outcomes: list[Outcome]) -> dict[str, Any]:
    total, hours = score(outcomes, STALLWATCH), sum(outcome.seconds for outcome in outcomes) / 3600
    bound = float(stats.chi2.ppf(0.95, 2 * total.false_pages + 2)) / 2 / hours * 24 if hours else None
    return {
        "hours": hours,
        "false_pages": total.false_pages,
        "false_alarms": total.false_alarms,
        "pages_a_day_at_most": bound,
    }


def _cell(share: dict[str, Any]) -> str:
    low, high = share["interval"]
    return f"{share['count']}/{share['of']} [{math.floor(low * 100) / 100:.2f}, {math.ceil(high * 100) / 100:.2f}]"


def lines(card: dict[str, Any]) -> Iterator[str]:
    yield "All of this is simulated. In brackets are 95% confidence intervals."
    yield f"\n{'':12}{'precision':>24}{'recall':>24}{'cause':>24}{'false alarms':>14}"
    for method, row in card["all"].items():
        shares = "".join(f"{_cell(row[name]):>24}" for name in TARGETS)
        yield f"{method:12}{shares}{row['false_alarms']:14}"
    yield f"\n{'Runs with the right verdict':28}" + "".join(f"{method:>22}" for method in METHODS) + "  median s"
    rows = card["by_kind"] | {f"faults at {ranks} ranks": row for ranks, row in card["by_ranks"].items()}
    for name, row in (rows | {"the fleet's mix": card["fleet_mix"]}).items():
        right = (item["recall"] if item["recall"]["of"] else item["quiet"] for item in row.values())
        seconds = row[STALLWATCH]["median_seconds"]
        yield f"{name:28}" + "".join(f"{_cell(item):>22}" for item in right) + (f"{seconds:10.0f}" if seconds else "")
    yield f"\nStragglers found within {_STEPS} steps, under 3% noise"
    yield from (f"{name:>5} {_cell(share)}" for name, share in card["smallest_straggler"]["found"].items())
    if (job := card["healthy_job"])["hours"]:
        yield (
            f"\n{job['false_pages']} false pages and {job['false_alarms'] - job['false_pages']} false tickets in "
            f"{job['hours']:.0f} h of a 512-rank job: under {job['pages_a_day_at_most']:.1f} pages a day, at 95%"
        )
    yield f"{card['wrong_evictions']} evictions were recommended for a healthy node"
    yield from (["\nWhat Stallwatch got wrong", *card["mistakes"]] if card["mistakes"] else [])
    yield f"\nMISSED: {', '.join(card['missed'])}" if card["missed"] else "\nEvery target is met."

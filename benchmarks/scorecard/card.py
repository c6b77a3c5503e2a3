"""The scorecard as data."""

import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import fields
from typing import Any, Final

from scipy import stats

from . import baselines
from .scoring import Share, first_right, mistakes, score
from .trial import STALLWATCH, Outcome

METHODS: Final = (STALLWATCH, *baselines.NAMES)
TARGETS: Final = {"precision": 0.99, "recall": 0.98, "cause_accuracy": 0.95}
STEPS_TO_FIND: Final = 200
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
        return found is not None and found.step - outcome.onset_step <= STEPS_TO_FIND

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

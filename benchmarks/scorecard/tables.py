"""The scorecard as Markdown, padded so that it also reads in a terminal."""

import math
from collections.abc import Iterator
from typing import Any

from .card import METHODS, STEPS_TO_FIND, TARGETS
from .trial import STALLWATCH

Row = dict[str, dict[str, Any]]
"""Figures, by method."""

_TITLES = [method[0].upper() + method[1:] if method != "z-score" else method for method in METHODS]


def lines(card: dict[str, Any]) -> Iterator[str]:
    yield "All of this is simulated. In brackets are 95% confidence intervals."
    yield from _table(
        ["", "Precision", "Recall", "Cause", "False alarms", "Healthy jobs left quiet", "Median delay"],
        [
            [title, *(_cell(of[name]) for name in TARGETS), str(of["false_alarms"]), _cell(of["quiet"]), _delay(of)]
            for title, of in zip(_TITLES, card["all"].values(), strict=True)
        ],
    )
    sums = {f"all at {ranks} ranks": row for ranks, row in card["by_ranks"].items()}
    yield from _by_kind(card["by_kind"] | sums, {"the fleet's mix": card["fleet_mix"]})
    found = card["smallest_straggler"]["found"]
    yield from _table(
        ["Straggler", f"Found within {STEPS_TO_FIND} steps, under 3% noise"],
        [[name, _cell(share)] for name, share in found.items()],
    )
    yield ""
    if (job := card["healthy_job"])["hours"]:
        yield (
            f"- {job['false_pages']} false pages and {job['false_alarms'] - job['false_pages']} false tickets in "
            f"{job['hours']:.0f} h of a 512-rank job: under {job['pages_a_day_at_most']:.1f} pages a day, at 95%."
        )
    yield f"- {card['wrong_evictions']} evictions were recommended for a healthy node."
    if card["mistakes"]:
        yield "\nWhat Stallwatch got wrong:\n"
        yield from (f"- {mistake}" for mistake in card["mistakes"])
    yield f"\nMISSED: {', '.join(card['missed'])}" if card["missed"] else "\nThese runs miss no target."


def _by_kind(kinds: dict[str, Row], mix: dict[str, Row]) -> Iterator[str]:
    yield from _table(
        ["Fault: runs with the right culprit", *_TITLES, "Stallwatch's cause", "Its median delay"],
        [
            [name, *(_cell(of["recall"]) for of in row.values()), _cell(own["cause_accuracy"]), _delay(own)]
            for name, row in (kinds | mix).items()
            if (own := row[STALLWATCH])["recall"]["of"]
        ],
    )
    yield from _table(
        ["Healthy job: runs left quiet", *_TITLES],
        [
            [name, *(_cell(of["quiet"]) for of in row.values())]
            for name, row in kinds.items()
            if row[STALLWATCH]["quiet"]["of"]
        ],
    )


def _table(head: list[str], rows: list[list[str]]) -> Iterator[str]:
    if rows:
        widths = [max(map(len, column)) for column in zip(head, *rows, strict=True)]
        yield ""
        for row in (head, ["-" * width for width in widths], *rows):
            yield f"| {' | '.join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))} |"


def _cell(share: dict[str, Any]) -> str:
    """The interval is rounded outwards."""
    low, high = math.floor(share["interval"][0] * 100) / 100, math.ceil(share["interval"][1] * 100) / 100
    return f"{share['count']}/{share['of']} ({low:g} to {high:g})" if share["of"] else ""


def _delay(figures: dict[str, Any]) -> str:
    return "" if figures["median_seconds"] is None else f"{figures['median_seconds']:.1f} s"

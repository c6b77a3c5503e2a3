"""Reports in a form that is much cheaper to take in. Only a detector that asks for a slower pace knows it."""

from collections import defaultdict

from msgspec import msgpack
from msgspec.structs import replace

from stallwatch.messages import Frontier, RankReport, StepSummary, columns_of

_KEPT_OPERATIONS = 4


def abridged(report: RankReport) -> RankReport:
    """Nothing is lost of its steps. A rank that has ended, failed or been stopped keeps all its operations too."""
    if report.steps:
        calls = [(t.channel, t.name, t.size, t.group_size, t.count, 0, None) for t in report.steps[0].transfers]
        report = replace(report, steps=_as_repeats(report.steps), calls=msgpack.encode(calls))
    frontier, is_stopped = report.frontier, report.activity.stopped_seconds is not None
    if len(frontier.recent) > _KEPT_OPERATIONS and not (report.ending or frontier.failed or is_stopped):
        report = replace(report, frontier=_with_fewer_operations(frontier))
    return report


def _as_repeats(steps: list[StepSummary]) -> list[StepSummary]:
    short, previous = [], None
    for step in steps:
        shapes, last_seqs, shortest = columns_of(step.transfers)
        is_repeat, previous = previous in (None, shapes), shapes
        short.append(replace(step, transfers=[], repeats=(list(last_seqs), list(shortest))) if is_repeat else step)
    return short


def _with_fewer_operations(frontier: Frontier) -> Frontier:
    """In each channel, those around the point that it has come to, and the last. Its peers are near that point."""
    places: defaultdict[tuple[str, str, bool], list[int]] = defaultdict(list)
    for place, operation in enumerate(frontier.recent):  # the oldest first
        places[operation.group, operation.lane, operation.state == "finished"].append(place)
    kept: set[int] = set()
    for (_, _, is_finished), own in places.items():
        kept.update(own[-_KEPT_OPERATIONS:] if is_finished else (*own[:_KEPT_OPERATIONS], own[-1]))
    return replace(frontier, recent=[frontier.recent[place] for place in sorted(kept)])

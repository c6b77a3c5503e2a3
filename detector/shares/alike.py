"""Finds the ranks that are in the same state, so that one report can stand for them.

Two reports are alike if they are equal but for what the leader knows from a whole batch, for what is sent apart, and
for small differences in their ages. A field that is added to reports counts, unless it is left out here.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec import msgpack
from msgspec.structs import replace

from stallwatch.protocol.batch import Activity, ExceptionInfo, Frontier, Identity, Operation, RankReport, Wait
from stallwatch.protocol.progress import Interruption
from stallwatch.protocol.steady import is_steady
from stallwatch.ring import Lane

from ..scrubbing import scrubbed_report
from ..state.progress import longest
from ..state.summary import AGE_STEP_SECONDS, RanksAlike

_EXIT_STEP_SECONDS = 0.05  # the order in which ranks failed and went decides who is blamed for a crash
_NUMBERS = re.compile(r"[0-9]+")  # a victim's error names its own rank, address and time

_SENT_APART: dict[str, Any] = {
    "steps": [], "runs": [], "samples": {}, "packed_samples": b"", "fingerprints": [], "network": None,
    "pid": None, "blind_spots": [], "nccl_settings": {}, "nccl_log": None, "group_titles": {},
}  # fmt: skip
_COMPARED_APART: dict[str, Any] = {
    "ring": "", "identity": Identity("", 0, 1), "age": 0.0, "frontier": Frontier(), "activity": Activity(),
    "ending": None, "saver": None, "numerics": None, "progress": None,
}  # fmt: skip
_LEFT_OUT = _SENT_APART | _COMPARED_APART

_encode = msgpack.Encoder().encode


class _PartMember(NamedTuple):
    number: int
    report: RankReport
    delay: float


class AlikeFinder:
    """Sorts the members of one part of a summary by their state."""

    def __init__(self) -> None:
        self._members: defaultdict[Hashable, list[_PartMember]] = defaultdict(list)

    def add_node(self, first_member: int, reports: Sequence[RankReport], delay: float) -> None:
        """Add a node's ranks. If they have paused in different places, they stand only for each other.

        A hang is likely to begin on such a node, and the fewer ranks a report stands for, the more it has of them.
        """
        steady = [is_steady(report) for report in reports]
        places = {_place(report) for report, is_moving in zip(reports, steady, strict=True) if not is_moving}
        apart = first_member if len(places) > 1 else None
        for number, (report, is_moving) in enumerate(zip(reports, steady, strict=True), first_member):
            self._members[apart, _state(report, is_moving)].append(_PartMember(number, report, delay))

    def found(self) -> list[RanksAlike]:
        return [_joined(members) for members in self._members.values()]


def _place(report: RankReport) -> Hashable:
    wait = report.frontier.wait
    return wait and (wait.operations[0].name, wait.operations[0].location)


def _state(report: RankReport, is_moving: bool) -> bytes:
    """Return a value that is equal for reports that are alike."""
    saver, progress, numerics = report.saver, report.progress, report.numerics
    is_harmless = numerics and not numerics.is_faulty and (numerics.first is None or numerics.first.was_skipped)
    return _encode(
        (
            replace(report, **_LEFT_OUT),
            (report.activity.step, report.activity.inside) if is_moving else _activity(report.activity),
            None if is_moving else _frontier(report.frontier),
            report.ending and _ending(report),
            saver and replace(saver, saved_age=None, save_seconds=None, rescue_seconds=0.0, signalled_age=None),
            saver and (_rough(saver.signalled_age), _rough(saver.rescue_seconds)),
            (numerics.number, numerics.self_test, numerics.is_off) if numerics and is_harmless else numerics,
            progress and (progress.source, progress.steps, progress.saved_step, progress.unfinished is None),
        )
    )


def _rough(seconds: float | None, step: float = AGE_STEP_SECONDS) -> float | None:
    return None if seconds is None else seconds // step


def _activity(activity: Activity) -> object:
    phase = activity.phase
    ages = (activity.idle_seconds, activity.quiet_seconds, activity.host_quiet_seconds, activity.pulse_age)
    stops = (activity.stopped_seconds, activity.child_stopped_seconds)
    return (
        (activity.step, activity.starting_up, activity.last_sign, activity.inside, activity.location),
        [_rough(seconds) for seconds in (*ages, *stops)],
        phase and (phase.name, phase.timeout_seconds, _rough(phase.age)),
        _exception(activity.handling),
    )


def _frontier(frontier: Frontier) -> object:
    """Return what the wait-for graph reads of a frontier, but for its positions."""
    reached, wait, recent = frontier.reached, frontier.wait, frontier.recent
    is_inside = bool(wait or frontier.failed)
    # What the host of a waiting rank has queued beyond the wait decides nothing, and differs from node to node.
    unfinished = [
        _operation(item)
        for item in recent
        if item.state != "finished" or item.lane == Lane.DESTROY
        if not is_inside or item.lane == Lane.ANY_SOURCE or item.seq <= reached.get(item.channel, 0)
    ]
    return _wait(wait), _wait(frontier.failed), unfinished, frontier.device_behind, frontier.device_answers


def _wait(wait: Wait | None) -> object:
    return wait and ([_operation(item) for item in wait.operations], _rough(wait.age), wait.is_inexact)


def _operation(item: Operation) -> Hashable:
    return (
        item.group,
        item.lane,
        item.seq,
        item.name,
        item.size,
        item.dtype,
        item.location,
        item.state,
        item.side_thread,
    )


def _ending(report: RankReport) -> object:
    ending, frontier = report.ending, report.frontier
    assert ending
    signalled_age = report.saver.signalled_age if report.saver else None
    ages = (ending.gone_age, frontier.failed_age if frontier.failed else None, signalled_age)
    return (
        replace(ending, age=0.0, gone_age=None, raised=None),
        _rough(ending.age),
        [None if age is None else _rough(ending.age - age, _EXIT_STEP_SECONDS) for age in ages],
        _exception(ending.raised),
    )


def _exception(raised: ExceptionInfo | None) -> object:
    if raised is None:
        return None
    return raised.type, _NUMBERS.sub("", raised.message), raised.location, raised.uncaught, _exception(raised.origin)


def _seconds_in_state(report: RankReport) -> float:
    return report.ending.age if report.ending else report.activity.idle_seconds


def _joined(members: list[_PartMember]) -> RanksAlike:
    """Return the members with the report of the one that came to this state last, so that no wait is overstated."""
    members.sort(key=lambda member: _seconds_in_state(member.report))
    reports = [member.report for member in members]
    first, least = reports[0], _seconds_in_state(reports[0])
    report = replace(first, frontier=_common_frontier(reports), **_SENT_APART)
    if report.progress:
        interruptions: dict[int, Interruption] = {}
        unfinished = None
        for progress in filter(None, (item.progress for item in reports)):
            interruptions |= {item.step: longest(item, interruptions.get(item.step)) for item in progress.interruptions}
            unfinished = progress.unfinished and longest(progress.unfinished, unfinished)
        merged = replace(report.progress, interruptions=list(interruptions.values()), unfinished=unfinished)
        report = replace(report, progress=merged)
    delays = [member.delay + _seconds_in_state(member.report) - least for member in members]
    reached = [_encode(item.frontier.reached) for item in reports]
    return RanksAlike(
        scrubbed_report(report),
        np.array([member.number for member in members], "<i8").tobytes(),
        np.array(delays, "<f8").tobytes(),
        b"".join(reached),
        np.cumsum([0, *map(len, reached)], dtype="<i8").tobytes(),
    )


def _common_frontier(reports: list[RankReport]) -> Frontier:
    """Return the first report's frontier without its positions, and with the recent operations that all have."""
    frontier, recent = reports[0].frontier, reports[0].frontier.recent
    for report in reports[1:] if recent else ():
        own = set(map(_operation, report.frontier.recent))
        recent = [item for item in recent if _operation(item) in own]
    waited = (item for wait in (frontier.wait, frontier.failed) if wait for item in wait.operations)
    groups = {item.group: frontier.groups[item.group] for item in (*waited, *recent)}
    return replace(frontier, reached={}, recent=recent, groups=groups)

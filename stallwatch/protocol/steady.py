"""The form in which an exporter sends the ranks that train on with nothing else to report.

Nearly all reports of a large fleet are like that, and only their counts and ages differ from the last. So a
`SteadyRanks` holds what does not change as bytes, which the detector only compares, and what does as bytes that it
decodes when somebody asks.
"""

import sys
import zlib
from collections.abc import Sequence
from typing import Annotated, Final

from msgspec import Meta, MsgspecError, Struct, msgpack
from msgspec.structs import replace

from stallwatch.protocol.batch import MAX_RINGS, Activity, Frontier, Network, RankReport, SteadyRanks
from stallwatch.protocol.fields import Count, Rank, Seconds, Text
from stallwatch.protocol.numerics import Numerics
from stallwatch.protocol.progress import RankProgress
from stallwatch.protocol.step_blocks import as_blocks, as_table
from stallwatch.ring import RescueStage, Stage

STEADY_SECONDS: Final = 0.5
"""A steady rank has made progress, and its heartbeat has run, within this time."""

_UNREADABLE = (MsgspecError, UnicodeError, RecursionError)
_NO_ACTIVITY = Activity()


class MovingPart(Struct, frozen=True, array_like=True, gc=False):
    """The parts of a steady rank's report that change from one batch to the next."""

    age: Seconds
    reached: list[Count]  # in the order of the fixed part's channels
    activity: Activity
    saver_step: Count | None
    saved_age: Seconds | None
    numerics: Numerics | None
    progress: RankProgress | None
    network: Network | None


_decode_fixed = msgpack.Decoder(Annotated[list[RankReport], Meta(min_length=1, max_length=MAX_RINGS)]).decode
_decode_moving = msgpack.Decoder(Annotated[list[MovingPart], Meta(max_length=MAX_RINGS)]).decode
_decode_samples = msgpack.Decoder(tuple[list[Text], dict[Rank, dict[Count, Count]]]).decode


def is_steady(report: RankReport) -> bool:
    """Return whether a report shows nothing for a verdict or an order to be about, other than its steps."""
    activity, frontier, saver, numerics = report.activity, report.frontier, report.saver, report.numerics
    if activity.idle_seconds >= STEADY_SECONDS or activity.pulse_age >= STEADY_SECONDS or activity.starting_up:
        return False
    if report.ending or report.asked_to_stop or report.gpu_error or report.comm_error or report.memory_growth:
        return False
    if frontier.groups or activity.phase or activity.handling or report.stacks or not report.recording:
        return False
    if activity.stopped_seconds is not None or activity.child_stopped_seconds is not None:
        return False
    if saver and (
        saver.problem
        or saver.stage in (Stage.AGREEING, Stage.HOLDING)
        or saver.signalled_age is not None
        or saver.rescue == RescueStage.RUNNING
    ):
        return False
    return numerics is None or not (
        numerics.is_faulty or numerics.self_test == "failed" or (numerics.first and not numerics.first.was_skipped)
    )


def packed(reports: Sequence[RankReport]) -> SteadyRanks:
    """Return the steady `reports` of one job in this form. None of their steps may have been interrupted."""
    lines: dict[str, int] = {}  # numbered, since the ranks are mostly at the same few
    counts = {
        report.identity.rank: {lines.setdefault(line, len(lines)): count for line, count in report.samples.items()}
        for report in reports
    }
    blocks = [(report.identity.rank, block) for report in reports for block in as_blocks(report.steps)]
    kinds = dict.fromkeys((block.source, block.device_timed) for _, block in blocks)
    return SteadyRanks(
        packed_fixed([_fixed_part(report) for report in reports]),
        msgpack.encode([_moving_part(report) for report in reports]),
        [as_table([item for item in blocks if (item[1].source, item[1].device_timed) == kind]) for kind in kinds],
        msgpack.encode((list(lines), counts)) if lines else b"",
        {report.identity.rank: report.fingerprints for report in reports if report.fingerprints},
    )


def packed_fixed(reports: list[RankReport]) -> bytes:
    """Return `SteadyRanks.fixed`. It is compressed, since the ranks of a node have most of it in common."""
    return zlib.compress(msgpack.encode(reports), 1)


def fixed_reports(fixed: bytes, most_bytes: int = sys.maxsize) -> tuple[list[RankReport], int]:
    """Return the reports in `SteadyRanks.fixed`, which lack their moving parts, and their size. Raises ValueError."""
    try:
        plain = zlib.decompressobj().decompress(fixed, most_bytes)
        if len(plain) == most_bytes:
            raise ValueError(f"they have {most_bytes:,} bytes or more, once decompressed")
        return _decode_fixed(plain), len(plain)
    except (*_UNREADABLE, zlib.error) as error:
        raise ValueError(str(error)) from None


def whole_reports(earlier: Sequence[RankReport], moving: bytes) -> list[RankReport] | None:
    """Return the fixed or `earlier` reports with these moving parts, or None if they do not make steady ones."""
    try:
        reports = [_joined(report, part) for report, part in zip(earlier, _decode_moving(moving), strict=True)]
    except (*_UNREADABLE, ValueError):
        return None
    return reports if all(map(is_steady, reports)) else None


def samples_of(rank: int, samples: bytes) -> dict[str, int]:
    """Return one rank's part of `SteadyRanks.samples`. It is empty if they cannot be read."""
    try:
        lines, counts = _decode_samples(samples)
    except _UNREADABLE:
        return {}
    return {lines[number]: count for number, count in counts.get(rank, {}).items() if number < len(lines)}


def _fixed_part(report: RankReport) -> RankReport:
    numerics, progress = report.numerics, report.progress
    return replace(
        report,
        age=0.0,
        frontier=Frontier(dict.fromkeys(report.frontier.reached, 0)),
        activity=_NO_ACTIVITY,
        steps=[],
        samples={},
        network=None,
        saver=report.saver and replace(report.saver, step=None, saved_age=None),
        numerics=numerics and Numerics(is_off=numerics.is_off),
        fingerprints=[],
        progress=progress and RankProgress(0.0, progress.source, 0, 0.0, None, progress.saved_step),
    )


def _moving_part(report: RankReport) -> MovingPart:
    saver = report.saver
    return MovingPart(
        report.age,
        list(report.frontier.reached.values()),
        report.activity,
        saver.step if saver else None,
        saver.saved_age if saver else None,
        report.numerics,
        report.progress,
        report.network,
    )


def _joined(report: RankReport, part: MovingPart) -> RankReport:
    return replace(
        report,
        age=part.age,
        frontier=Frontier(dict(zip(report.frontier.reached, part.reached, strict=True))),
        activity=part.activity,
        saver=report.saver and replace(report.saver, step=part.saver_step, saved_age=part.saved_age),
        numerics=part.numerics,
        progress=part.progress,
        network=part.network,
    )

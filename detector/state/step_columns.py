"""Converts steps between `StepArrays` and the `StepColumns` of a summary."""

import numpy as np

from .patterns import TIMED_FIELDS, ChannelNumbers, RankPatterns
from .step_arrays import ChannelEnds, StepArrays, TimedCalls
from .step_window import FIELDS
from .summary import StepColumns
from .transfers import Integers

_INTEGER, _SINGLE, _DOUBLE = "<i8", "<f4", "<f8"
_CHANNEL = TIMED_FIELDS.index("channel")


def as_columns(
    steps: StepArrays, source: int, device_timed: bool, channels: ChannelNumbers, calls: dict[int, bytes]
) -> StepColumns:
    """Return steps of tables, whose `ranks` are members, with the durations of each group's calls merged."""
    widest = np.array([pattern.widest for pattern in steps.patterns.values()])[steps.blocks]
    ends = np.column_stack(steps.ends)[steps.ends.channels == widest[steps.ends.steps]]
    timed = steps.timed.merged(steps.numbers)
    fields = timed.fields.copy()
    used, places = np.unique(np.concatenate([ends[:, 1], fields[:, _CHANNEL]]), return_inverse=True)
    ends[:, 1], fields[:, _CHANNEL] = places[: len(ends)], places[len(ends) :]
    with np.errstate(over="ignore"):  # only in a step that is not sound
        cells, gaps = steps.cells.astype(_SINGLE), steps.gaps.astype(_SINGLE)
    return StepColumns(
        source,
        device_timed,
        steps.ranks.astype(_INTEGER).tobytes(),
        steps.numbers.astype(_INTEGER).tobytes(),
        cells.tobytes(),
        gaps.tobytes(),
        steps.is_sound.tobytes(),
        calls,
        [channels.names[number] for number in used.tolist()],
        ends.astype(_INTEGER).tobytes(),
        np.column_stack([timed.steps, timed.members, fields]).astype(_INTEGER).tobytes(),
        timed.seconds.astype(_DOUBLE).tobytes(),
    )


def from_columns(columns: StepColumns, ranks: Integers, patterns: RankPatterns) -> StepArrays:
    """Return the steps of one attempt. `ranks` has each member's rank in it, or -1 if the member is to be left out."""
    own = ranks[np.frombuffer(columns.members, _INTEGER)]
    ends = np.frombuffer(columns.ends, _INTEGER).reshape(-1, len(ChannelEnds._fields))
    timed = np.frombuffer(columns.timed, _INTEGER).reshape(-1, 2 + len(TIMED_FIELDS)).copy()
    channels = np.array([patterns.channels[name] for name in columns.channels], np.int64)
    timed[:, 2 + _CHANNEL] = channels[timed[:, 2 + _CHANNEL]]
    is_kept = own >= 0
    places = np.cumsum(is_kept) - 1
    # Nearly always all are kept, and slices copy nothing.
    kept, kept_ends, kept_calls = (
        [slice(None)] * 3 if is_kept.all() else [is_kept, is_kept[ends[:, 0]], is_kept[timed[:, 0]]]
    )
    ends, timed, shortest = ends[kept_ends], timed[kept_calls], np.frombuffer(columns.shortest, _DOUBLE)[kept_calls]
    changed = {
        int(places[step]): pattern
        for step, calls in columns.calls.items()
        if is_kept[step] and (pattern := patterns.of_summary(int(own[step]), calls, columns.device_timed))
    }
    own = own[kept]
    return StepArrays(
        own,
        np.frombuffer(columns.numbers, _INTEGER)[kept],
        np.frombuffer(columns.cells, _SINGLE).reshape(-1, len(FIELDS))[kept],
        np.frombuffer(columns.gaps, _SINGLE)[kept],
        np.frombuffer(columns.is_sound, bool)[kept],
        np.arange(len(own)),
        own,
        changed,
        ChannelEnds(places[ends[:, 0]], channels[ends[:, 1]], ends[:, 2]),
        TimedCalls(places[timed[:, 0]], timed[:, 2:], timed[:, 1], shortest),
    )

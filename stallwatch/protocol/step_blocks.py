"""Packs step summaries into `StepBlock`s and `StepTable`s, whose little-endian numbers numpy reads in bulk."""

import math
import struct
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any, Final

from msgspec import msgpack
from msgspec.structs import astuple

from stallwatch.protocol.batch import MAX_STEPS_PER_REPORT, StepBlock, StepSummary, StepTable
from stallwatch.protocol.fields import Count, Name, Size, Text
from stallwatch.ring import Lane

MEASURES: Final = (
    "blocked", "loader", "gc", "cpu_queue", "cpu_queue_own", "background", "input_size", "backward_passes",
    "longest_gap",
)  # fmt: skip
NUMBER: Final = "<d"
INTEGER: Final = "<q"
NUMBER_BYTES: Final = 8  # of either

Calls = tuple[list[Name], list[Text], list[Count], list[Size], list[Count]]
"""The operations that a block's steps share: the first five fields of their `Transfer`s, as columns."""

_COLLECTIVES = f"/{Lane.COLLECTIVES}"
_NO_TRANSFERS = [()] * 7

_measures_of, _pack_measures = attrgetter(*MEASURES), struct.Struct(f"<{len(MEASURES)}d").pack


def is_of_collectives(channel: str) -> bool:
    return channel.endswith(_COLLECTIVES)


def as_blocks(steps: Iterable[StepSummary]) -> list[StepBlock]:
    """Return the steps as blocks. A new block starts when the operations or the way of timing change."""
    groups: list[tuple[list[StepSummary], list[list[Any]]]] = []
    previous, number = None, 0
    for step in steps:
        columns = list(zip(*map(astuple, step.transfers), strict=True)) or _NO_TRANSFERS
        kind = (step.source, step.device_timed, columns[:-2])
        if kind != previous or step.number <= number or len(groups[-1][0]) == MAX_STEPS_PER_REPORT:
            groups.append(([], []))
        groups[-1][0].append(step)
        groups[-1][1].append(columns)
        previous, number = kind, step.number
    return [_block(*group) for group in groups]


def as_table(blocks: Sequence[tuple[int, StepBlock]]) -> StepTable:
    """Join blocks, each with its rank. They have one source and way of timing. Raises ValueError for a damaged one."""
    numbers: list[int] = []
    seconds: list[float] = []
    positions: list[int] = []
    for _, block in blocks:
        numbers += block.numbers
        for step in zip(block.seconds, block.starved or [0.0] * len(block.numbers), *block.positions, strict=True):
            seconds += step[:2]
            positions += step[2:]
    return StepTable(
        blocks[0][1].source,
        blocks[0][1].device_timed,
        [rank for rank, _ in blocks],
        [block.calls for _, block in blocks],
        [len(block.numbers) for _, block in blocks],
        struct.pack(f"<{len(numbers)}q", *numbers),
        struct.pack(f"<{len(seconds)}d", *seconds),
        struct.pack(f"<{len(positions)}q", *positions),
        b"".join([block.measures for _, block in blocks]),
        b"".join([block.shortest for _, block in blocks]),
    )


def _block(steps: list[StepSummary], columns: list[list[Any]]) -> StepBlock:
    *calls, _, _ = columns[0]
    shortest = [math.nan if seconds is None else seconds for own in columns for seconds in own[-1]]
    return StepBlock(
        msgpack.encode(calls),
        steps[0].source,
        steps[0].device_timed,
        [step.number for step in steps],
        [step.seconds for step in steps],
        _positions(calls[0], zip(*[own[-2] for own in columns], strict=True)),
        b"".join([_pack_measures(*_measures_of(step)) for step in steps]),
        struct.pack(f"<{len(shortest)}d", *shortest),
        [step.starved for step in steps] if any(step.starved for step in steps) else [],
    )


def _positions(channels: Sequence[str], last_seqs: Iterable[tuple[int, ...]]) -> list[list[int]]:
    """Return each collective channel's last sequence number in each step, in order of first appearance."""
    positions: dict[str, list[int]] = {}
    for channel, seqs in zip(channels, last_seqs, strict=True):
        if channel in positions:
            positions[channel] = list(map(max, positions[channel], seqs))
        elif is_of_collectives(channel):
            positions[channel] = list(seqs)
    return list(positions.values())

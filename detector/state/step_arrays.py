"""Converts many tables of steps to arrays at once, since a large job has too many steps to handle one by one."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain
from operator import mul
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stallwatch.protocol.batch import StepTable
from stallwatch.protocol.step_blocks import INTEGER, MEASURES, NUMBER, NUMBER_BYTES

from .alignment import LAST_ROW
from .patterns import TIMED_FIELDS, UNTIMED, Pattern
from .transfers import Integers, StepTransfers, TransferTimes

Arrival = tuple[StepTable, list[Pattern]]
"""A table, and the calls of each of its blocks."""

_LARGEST = 2.0**62
LONGEST_SECONDS = 1e10
_ROW_HASH = 0x5851F42D4C957F2D  # a multiplier that spreads a row over all bits, to hash it together with a key


def fits(table: StepTable, patterns: list[Pattern]) -> bool:
    """Return whether the table's arrays have the lengths that these calls need. Nothing has checked them yet."""
    size, positions, calls = NUMBER_BYTES * sum(table.counts), 0, 0
    for pattern, count in zip(patterns, table.counts, strict=True):
        positions += count * len(pattern.channels)
        calls += count * len(pattern.timed)
    lengths = (len(table.numbers), len(table.seconds), len(table.measures), len(table.positions), len(table.shortest))
    return lengths == (size, 2 * size, len(MEASURES) * size, positions, calls // len(TIMED_FIELDS))


class ChannelEnds(NamedTuple):
    """For each step and channel of collectives: the step's index, the channel, and its last `seq`."""

    steps: Integers
    channels: Integers
    seqs: Integers


class TimedCalls(NamedTuple):
    """Calls whose durations say something about the network."""

    steps: Integers
    fields: Integers  # a row of `TIMED_FIELDS` for each
    members: Integers  # for how many ranks it stands
    seconds: NDArray[np.float64]  # the shortest of those

    def merged(self, rows: Integers) -> "TimedCalls":
        """Return one entry for each call of a group in one row. `rows` has the row of each step."""
        if not len(self.steps):
            return self
        pairs = self.fields[:, 0] + rows[self.steps] * _ROW_HASH
        order = np.argsort(pairs)
        starts = np.flatnonzero(np.diff(pairs[order], prepend=pairs[order[0]] ^ 1))
        firsts = np.minimum.reduceat(order, starts)
        by_arrival = np.argsort(firsts)
        members = np.add.reduceat(self.members[order], starts)[by_arrival]
        shortest = np.minimum.reduceat(self.seconds[order], starts)[by_arrival]
        return TimedCalls(self.steps[firsts[by_arrival]], self.fields[firsts[by_arrival]], members, shortest)


@dataclass
class StepArrays:
    """Newly arrived steps. The first six arrays have an entry for each."""

    ranks: Integers
    numbers: Integers
    cells: NDArray[np.floating[Any]]  # a row of `step_window.FIELDS`
    gaps: NDArray[np.floating[Any]]
    is_sound: NDArray[np.bool_]  # it has no impossible value. Any other step keeps its row, which stays empty
    blocks: Integers
    block_ranks: Integers
    patterns: dict[int, Pattern]  # by block. A block that has none has the same as its rank's last
    ends: ChannelEnds
    timed: TimedCalls

    @classmethod
    def of_tables(cls, arrived: list[Arrival]) -> "StepArrays":
        tables = [table for table, _ in arrived]
        patterns = list(chain.from_iterable([patterns for _, patterns in arrived]))
        block_ranks = np.fromiter(chain.from_iterable([table.ranks for table in tables]), np.int64)
        counts = list(chain.from_iterable([table.counts for table in tables]))
        blocks = np.repeat(np.arange(len(counts)), counts)
        numbers = _joined([table.numbers for table in tables], INTEGER)
        seconds = _joined([table.seconds for table in tables], NUMBER).reshape(-1, 2)
        measures = _joined([table.measures for table in tables], NUMBER).reshape(-1, len(MEASURES))
        totals = _joined([pattern.totals for pattern in patterns], "d").reshape(-1, 2)
        is_timed = ((seconds >= 0) & (seconds <= LONGEST_SECONDS)).all(axis=1)

        def for_each_step(packed: list[bytes], width: int) -> tuple[Integers, Integers]:
            """Repeat each block's `packed` entries for its steps. Return each entry's step, and its integers."""
            lengths = np.fromiter(map(len, packed), np.int64, len(packed)) // (width * NUMBER_BYTES)
            entries = _joined(map(mul, packed, counts), "q").reshape(-1, width)
            return np.repeat(np.arange(len(blocks)), lengths[blocks]), entries

        ending, channels = for_each_step([pattern.channels for pattern in patterns], 1)
        calling, calls = for_each_step([pattern.timed for pattern in patterns], len(TIMED_FIELDS))
        shortest = _joined([table.shortest for table in tables], NUMBER)
        kept = np.flatnonzero((calls[:, 0] != UNTIMED) & (shortest >= 0) & (shortest <= _LARGEST))
        return cls(
            block_ranks[blocks],
            np.where(numbers <= LAST_ROW, numbers, 0),
            np.column_stack([seconds[:, 0], measures[:, :-1], totals[blocks], seconds[:, 1]]),
            measures[:, -1],
            is_timed & (np.abs(measures) <= _LARGEST).all(axis=1),
            blocks,
            block_ranks,
            dict(enumerate(patterns)),
            ChannelEnds(ending, channels[:, 0], _joined([table.positions for table in tables], INTEGER)),
            TimedCalls(calling[kept], calls[kept], np.ones(len(kept), np.int64), shortest[kept]),
        )

    @classmethod
    def concatenated(cls, parts: "list[StepArrays]") -> "StepArrays":
        if len(parts) == 1:
            return parts[0]
        firsts = np.cumsum([0, *(len(part.ranks) for part in parts[:-1])])
        first_blocks = np.cumsum([0, *(len(part.block_ranks) for part in parts[:-1])]).tolist()
        ends = [part.ends._replace(steps=part.ends.steps + at) for part, at in zip(parts, firsts, strict=True)]
        timed = [part.timed._replace(steps=part.timed.steps + at) for part, at in zip(parts, firsts, strict=True)]
        patterns = (
            [(block + at, pattern) for block, pattern in part.patterns.items()]
            for part, at in zip(parts, first_blocks, strict=True)
        )
        return cls(
            np.concatenate([part.ranks for part in parts]),
            np.concatenate([part.numbers for part in parts]),
            np.concatenate([part.cells for part in parts]),
            np.concatenate([part.gaps for part in parts]),
            np.concatenate([part.is_sound for part in parts]),
            np.concatenate([part.blocks + at for part, at in zip(parts, first_blocks, strict=True)]),
            np.concatenate([part.block_ranks for part in parts]),
            dict(chain.from_iterable(patterns)),
            ChannelEnds(*map(np.concatenate, zip(*ends, strict=True))),
            TimedCalls(*map(np.concatenate, zip(*timed, strict=True))),
        )

    @property
    def seconds(self) -> NDArray[np.floating[Any]]:
        return self.cells[:, 0]

    def add_transfers(self, rows: Integers, times: Mapping[int, TransferTimes]) -> None:
        """Add the shortest duration of each timed call to the `times` of its step's row, if that has any."""
        steps, calls, members, shortest = self.timed.merged(rows)
        rows, is_whole = rows[steps], members >= calls[:, 3]
        for row in times.keys() & set(rows[is_whole].tolist()):
            own = is_whole & (rows == row)
            times[row].add_whole(StepTransfers(calls[own, 1], shortest[own] * calls[own, 2]))
        rest = (part[~is_whole].tolist() for part in (rows, calls, shortest, members))
        for row, (key, channel, count, size), least, reported in zip(*rest, strict=True):
            if row in times:
                times[row].add(key, channel, count, size, least, reported)


def _joined(parts: Iterable[bytes], dtype: str) -> np.ndarray:
    return np.frombuffer(b"".join(parts), dtype)

"""Converts many tables of steps to arrays at once, since a large job has too many steps to handle one by one."""

from collections.abc import Iterable, Mapping
from itertools import chain
from operator import mul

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


class StepArrays:
    """Newly arrived steps. `ranks`, `numbers`, `blocks`, `cells`, `gaps` and `is_sound` have an entry for each."""

    def __init__(self, arrived: list[Arrival]) -> None:
        self._tables = tables = [table for table, _ in arrived]
        self.patterns = list(chain.from_iterable([patterns for _, patterns in arrived]))  # of each block
        self.block_ranks = list(chain.from_iterable([table.ranks for table in tables]))
        self._counts = list(chain.from_iterable([table.counts for table in tables]))
        self.blocks = np.repeat(np.arange(len(self._counts)), self._counts)
        self.ranks: Integers = np.array(self.block_ranks)[self.blocks]
        self.numbers: Integers = _joined([table.numbers for table in tables], INTEGER)
        seconds = _joined([table.seconds for table in tables], NUMBER).reshape(-1, 2)
        measures = _joined([table.measures for table in tables], NUMBER).reshape(-1, len(MEASURES))
        totals = _joined([pattern.totals for pattern in self.patterns], "d").reshape(-1, 2)
        self.seconds, self.gaps = seconds[:, 0], measures[:, -1]
        self.cells = np.column_stack([self.seconds, measures[:, :-1], totals[self.blocks], seconds[:, 1]])
        is_timed = ((seconds >= 0) & (seconds <= LONGEST_SECONDS)).all(axis=1)
        self.is_sound: NDArray[np.bool_] = is_timed & (np.abs(measures) <= _LARGEST).all(axis=1)
        """It has no impossible value. Any other step keeps its row, which stays empty."""
        self.numbers = np.where(self.numbers <= LAST_ROW, self.numbers, 0)

    def ends(self) -> tuple[Integers, Integers, Integers]:
        """Return for each step and channel of collectives: the step's index, the channel, and its last `seq`."""
        steps, channels = self._for_each_step([pattern.channels for pattern in self.patterns], 1)
        return steps, channels[:, 0], _joined([table.positions for table in self._tables], INTEGER)

    def add_transfers(self, rows: Integers, times: Mapping[int, TransferTimes]) -> None:
        """Add the shortest duration of each timed call to the `times` of its step's row, if that has any."""
        steps, calls = self._for_each_step([pattern.timed for pattern in self.patterns], len(TIMED_FIELDS))
        seconds = _joined([table.shortest for table in self._tables], NUMBER)
        entries = np.flatnonzero((calls[:, 0] != UNTIMED) & (seconds >= 0) & (seconds <= _LARGEST))
        if not len(entries):
            return
        pairs = calls[entries, 0] + rows[steps[entries]] * _ROW_HASH
        order = np.argsort(pairs)
        entries, starts = entries[order], np.flatnonzero(np.diff(pairs[order], prepend=pairs[order[0]] ^ 1))
        firsts = np.minimum.reduceat(entries, starts)
        by_arrival = np.argsort(firsts)  # the order of hashes differs from process to process
        shortest = np.minimum.reduceat(seconds[entries], starts)[by_arrival]
        members, firsts = np.diff(starts, append=len(entries))[by_arrival], firsts[by_arrival]
        calls, rows = calls[firsts], rows[steps[firsts]]
        is_whole = members >= calls[:, 3]
        for row in times.keys() & set(rows[is_whole].tolist()):
            own = is_whole & (rows == row)
            times[row].add_whole(StepTransfers(calls[own, 1], shortest[own] * calls[own, 2]))
        rest = (part[~is_whole].tolist() for part in (rows, calls, shortest, members))
        for row, (key, channel, count, size), least, reported in zip(*rest, strict=True):
            if row in times:
                times[row].add(key, channel, count, size, least, reported)

    def _for_each_step(self, packed: list[bytes], width: int) -> tuple[Integers, Integers]:
        """Repeat each block's `packed` entries for its steps. Return each entry's step, and its `width` integers."""
        lengths = np.fromiter(map(len, packed), np.int64, len(packed)) // (width * NUMBER_BYTES)
        entries = _joined(map(mul, packed, self._counts), "q").reshape(-1, width)
        return np.repeat(np.arange(len(self.blocks)), lengths[self.blocks]), entries


def _joined(parts: Iterable[bytes], dtype: str) -> np.ndarray:
    return np.frombuffer(b"".join(parts), dtype)

"""Works out which steps of different ranks are the same step.

Each step gets a row, which is its number in the job as a whole. The ranks' own step numbers drift apart when one skips
a step or joins early, so rows follow the sequence numbers of collectives, which do not.
"""

from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from typing import Final

import numpy as np

from .transfers import Integers

LAST_ROW: Final = 2**61
"""No row and no number of a step is larger, so the sum of two does not overflow."""


class StepBoundaries:
    """The sequence numbers of one channel at which the latest steps ended, and the rows of those steps."""

    __slots__ = ("_rows", "_seqs", "head")

    def __init__(self) -> None:
        self.head = (0, 0)  # the furthest sequence number, and its row
        self._seqs, self._rows = array("q"), array("q")

    def row_of(self, seq: int) -> int:
        """Return the row of the step that ended at `seq`, or 0 if none is known."""
        place = bisect_left(self._seqs, seq)
        return self._rows[place] if place < len(self._seqs) and self._seqs[place] == seq else 0

    def record(self, seq: int, row: int, window: int) -> None:
        """Record that the step in `row` ended at `seq`. At least the last `window` steps are kept."""
        seqs, rows = self._seqs, self._rows
        place = len(seqs) if seq > self.head[0] else bisect_left(seqs, seq)
        if place == len(seqs) or seqs[place] != seq:
            seqs.insert(place, seq)
            rows.insert(place, row)
            if len(seqs) > 2 * window:
                del seqs[:window], rows[:window]
        self.head = max(self.head, (seq, row))


class Aligner:
    """Assigns the steps of all ranks of a job to rows. Channels are given by their `ChannelNumbers`."""

    def __init__(self, window: int) -> None:
        """At least `window` steps are remembered."""
        self._window = window
        self._channels: defaultdict[int, StepBoundaries] = defaultdict(StepBoundaries)

    def assign(self, previous: int, steps_since: int, channels: Sequence[int], seqs: Sequence[int]) -> int:
        """Return the row of a step that ended at `seqs`, so many steps after the rank's step in the row `previous`.

        That is the row that a peer has given this step, or else the first row that it can have.
        """
        ends = [(self._channels[channel], seq) for channel, seq in zip(channels, seqs, strict=True)]
        for channel, seq in ends:
            if (row := channel.row_of(seq)) > previous:
                break
        else:
            ahead = (channel.head[1] + 1 for channel, seq in ends if channel.head[0] < seq)
            row = min(max([previous + steps_since, *ahead]), LAST_ROW)
        for channel, seq in ends:
            channel.record(seq, row, self._window)
        return row

    def confirm(self, channels: Integers, seqs: Integers, rows: Integers) -> bool:
        """Record that steps in `rows` ended at `seqs`, if `assign` would give all of them those rows.

        Usually no rank has drifted, and then the many members of a group say the same, which is checked only once.
        """
        order = np.lexsort((seqs, channels))
        channels, seqs, rows = channels[order], seqs[order], rows[order]
        is_same_channel = channels[1:] == channels[:-1]
        is_repeat = is_same_channel & (seqs[1:] == seqs[:-1])
        if np.where(is_repeat, rows[1:] != rows[:-1], is_same_channel & (rows[1:] <= rows[:-1])).any():
            return False
        distinct, unknown = np.flatnonzero(np.append(True, ~is_repeat))[: len(seqs)], []
        for number, seq, row in zip(*(part[distinct].tolist() for part in (channels, seqs, rows)), strict=True):
            channel = self._channels[number]
            is_ahead = seq > channel.head[0]
            known = 0 if is_ahead else channel.row_of(seq)
            if known not in (0, row) or (is_ahead and row <= channel.head[1]):
                return False
            if not known:
                unknown.append((channel, seq, row))
        for channel, seq, row in unknown:
            channel.record(seq, row, self._window)
        return True

"""Which calls each rank of a job makes in its steps, and how often it has made them."""

from collections import Counter, defaultdict

import numpy as np

from stallwatch.protocol.batch import StepSummary, Transfer

from .patterns import Call, ChannelNumbers, Pattern
from .step_arrays import LONGEST_SECONDS, StepArrays
from .transfers import Integers

_MAX_CALLS = 256  # different ones that are counted for one rank
_MAX_CHANNELS = 1024


class RankCalls:
    """Counts steps in arrays, and turns them into counts of calls only when a rank's calls change or are asked for."""

    def __init__(self, world_size: int) -> None:
        self._patterns: list[Pattern | None] = [None] * world_size  # of each rank's last step
        self._last_numbers, self._last_seconds = np.zeros(world_size, np.int64), np.zeros(world_size)
        self._unsummed = np.zeros(world_size, np.int64)  # steps of that pattern that are not in `_elements`
        self._elements: defaultdict[int, Counter[str]] = defaultdict(Counter)
        self.start_over()

    def start_over(self) -> None:
        """Forget in how many steps the calls were made."""
        self.step_counts: Integers = np.zeros(len(self._patterns), np.int64)  # by rank, without the warm-up
        self._uncounted = self.step_counts.copy()  # steps of the last pattern that are not in `_counts`
        self._counts: defaultdict[int, Counter[Call]] = defaultdict(Counter)
        self.have_changed = False  # some rank has made other calls than in its first step after the warm-up

    def add(self, steps: StepArrays, is_new: np.ndarray) -> None:
        """Count steps. Those that are `is_new` have been given rows."""
        ranks, known = steps.block_ranks, self._patterns
        self._last_numbers[steps.ranks], self._last_seconds[steps.ranks] = steps.numbers, steps.seconds
        np.add.at(self.step_counts, steps.ranks[is_new], 1)
        every, new = (np.bincount(blocks, minlength=len(ranks)) for blocks in (steps.blocks, steps.blocks[is_new]))
        given = zip(ranks[list(steps.patterns)].tolist(), steps.patterns.values(), strict=True)
        changing = {rank for rank, pattern in given if pattern is not known[rank]}
        for block in np.flatnonzero(np.isin(ranks, list(changing))).tolist() if changing else ():
            rank, pattern = int(ranks[block]), steps.patterns.get(block)
            if pattern and pattern is not known[rank]:
                self._settle(rank, pattern)
                known[rank] = pattern
            self._unsummed[rank] += every[block]
            self._uncounted[rank] += new[block]
            every[block] = new[block] = 0
        np.add.at(self._unsummed, ranks, every)
        np.add.at(self._uncounted, ranks, new)

    def counts(self, rank: int) -> Counter[Call]:
        """Return in how many of its steps the rank has made each call."""
        counts, pattern, steps = self._counts.get(rank, Counter()).copy(), self._patterns[rank], self._uncounted[rank]
        if pattern and steps and len(counts) < _MAX_CALLS:
            counts.update(dict.fromkeys(pattern.calls, int(steps)))
        return counts

    def elements(self, rank: int) -> Counter[str]:
        """Return how many elements the rank has passed to each channel."""
        elements, steps = self._elements.get(rank, Counter()).copy(), int(self._unsummed[rank])
        for item in self.last_calls(rank) if len(elements) < _MAX_CHANNELS else ():
            elements[item.channel] += item.size * item.count * steps
        return elements

    def last_calls(self, rank: int) -> list[Transfer]:
        pattern = self._patterns[rank]
        return pattern.transfers if pattern else []

    def last_step(self, rank: int) -> StepSummary | None:
        """Return the number, the length and the calls of the rank's last step."""
        number, seconds, pattern = int(self._last_numbers[rank]), float(self._last_seconds[rank]), self._patterns[rank]
        is_sound = number >= 0 and 0 <= seconds <= LONGEST_SECONDS
        return StepSummary(number, 0, seconds, 0.0, transfers=pattern.transfers) if pattern and is_sound else None

    def longest_last_step(self) -> float:
        return float(np.nan_to_num(self._last_seconds).max())

    def restore(
        self, rank: int, last: StepSummary | None, steps: int, counts: Counter[Call], elements: Counter[str]
    ) -> None:
        """Set what a snapshot has kept of a rank's steps."""
        self.step_counts[rank], self._counts[rank], self._elements[rank] = steps, counts, elements
        if last:
            self._patterns[rank] = Pattern(last.transfers, b"", None, ChannelNumbers())
            self._last_numbers[rank], self._last_seconds[rank] = last.number, last.seconds

    def _settle(self, rank: int, following: Pattern) -> None:
        """Add the steps of the rank's last pattern to its counts, unless `following` is the same.

        On a bus, each whole batch brings a copy of the pattern, and counts of its own take a kilobyte for each rank.
        """
        last = self._patterns[rank]
        if last and last.transfers != following.transfers:
            has_steps = bool(self._uncounted[rank] or self._counts.get(rank))
            self.have_changed = self.have_changed or (has_steps and last.calls != following.calls)
            self._counts[rank], self._elements[rank] = self.counts(rank), self.elements(rank)
            self._uncounted[rank] = self._unsummed[rank] = 0

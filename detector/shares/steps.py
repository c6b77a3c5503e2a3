"""Joins the steps of a share's ranks of one job into columns."""

from collections import defaultdict

import numpy as np

from stallwatch.protocol.batch import StepTable

from ..state.patterns import Pattern, RankPatterns
from ..state.step_arrays import Arrival, StepArrays, fits
from ..state.step_columns import as_columns
from ..state.summary import StepColumns

_USUAL_STEPS = 4  # in a row with other calls than the leader knows, after which those count as the usual ones


class UsualCalls:
    """The calls that the leader knows one rank to make.

    It needs them only to tell which ranks are peers. So it is not sent those of a rare step, nor each change of a size.
    """

    __slots__ = ("_other_steps", "_sent")

    def __init__(self) -> None:
        self._sent: Pattern | None = None
        self._other_steps = 0

    def are_replaced_by(self, pattern: Pattern, steps: int) -> bool:
        """Count a block of steps, and return whether its calls are to be sent."""
        sent = self._sent
        self._other_steps = (
            0 if sent and (pattern is sent or pattern.calls == sent.calls) else self._other_steps + steps
        )
        if sent and self._other_steps < _USUAL_STEPS:
            return False
        self._sent, self._other_steps = pattern, 0
        return True


class StepJoiner:
    """Collects the tables of steps for one part of a summary."""

    def __init__(self, patterns: RankPatterns) -> None:
        self._patterns = patterns
        self._arrived: defaultdict[tuple[int, bool], list[Arrival]] = defaultdict(list)
        self._members: defaultdict[tuple[int, bool], list[int]] = defaultdict(list)  # of each block
        self._calls: defaultdict[tuple[int, bool], dict[int, bytes]] = defaultdict(dict)  # by block

    def add(self, table: StepTable, members: dict[int, int], usual: defaultdict[int, UsualCalls]) -> None:
        """Add a table, unless it is damaged or has other ranks than `members`. Both dictionaries are by rank."""
        patterns = self._patterns.of_table(table) if members.keys() >= set(table.ranks) else None
        if patterns is None or not fits(table, patterns):
            return
        kind = (table.source, table.device_timed)
        blocks = zip(table.ranks, patterns, table.counts, strict=True)
        for block, (rank, pattern, count) in enumerate(blocks, len(self._members[kind])):
            if usual[rank].are_replaced_by(pattern, count):
                self._calls[kind][block] = pattern.encoded
        self._arrived[kind].append((table, patterns))
        self._members[kind] += map(members.__getitem__, table.ranks)

    def columns(self) -> list[StepColumns]:
        found = []
        for kind, arrived in sorted(self._arrived.items()):
            steps = StepArrays.of_tables(arrived)
            steps.ranks = np.array(self._members[kind])[steps.blocks]
            firsts = np.searchsorted(steps.blocks, list(self._calls[kind])).tolist()
            calls = dict(zip(firsts, self._calls[kind].values(), strict=True))
            found.append(as_columns(steps, *kind, self._patterns.channels, calls))
        return found

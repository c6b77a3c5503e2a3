"""The recent steps of every rank, side by side, and the early ones as a baseline."""

import statistics
import struct
from collections import deque

import numpy as np

from stallwatch.protocol.batch import StepBlock, StepSummary, StepTable
from stallwatch.protocol.step_blocks import INTEGER, NUMBER_BYTES, as_blocks, as_table
from stallwatch.ring import WARM_UP_STEPS

from .. import tuning
from .alignment import LAST_ROW, Aligner
from .patterns import RankPatterns
from .rank_calls import RankCalls
from .step_arrays import Arrival, StepArrays, fits
from .step_columns import from_columns
from .step_window import StepValues, StepWindow
from .summary import StepColumns
from .transfers import NO_TRANSFERS, Integers, TransferTable, TransferTimes

_MAX_WAITING_STEPS = 16384  # before they are written, which takes a kilobyte for each
_LEAST_COUNTED_STEPS = 8  # of one arrival
_FEW_STEPS = 16  # that are aligned more quickly one by one
_GAPS = 1024  # steps whose longest pause is kept
_TIMED_STEPS = 15
_WORKLOAD_EVERY = tuning.WORKLOAD_STEPS // 2  # rows between two checks for a change of the workload
_WORKLOAD_RANKS = 1021  # at most, that are looked at for that. A prime, so that they are of all places in a node

_last_number = struct.Struct(INTEGER).unpack


class _Table:
    """A fixed number of slots, each of which holds one step of all ranks."""

    def __init__(self, length: int, world_size: int) -> None:
        self.values = StepValues(length, world_size)
        self.slots: dict[int, int] = {}  # by row
        self.transfers: dict[int, TransferTimes] = {}  # by row
        self._rows: dict[int, int] = {}  # by slot

    def assign(self, slot: int, row: int, transfers: TransferTimes) -> None:
        """Give `slot` to the step in `row`, and drop the step that it held. Its values are left to the caller."""
        if (old := self._rows.get(slot)) is not None:
            del self.slots[old], self.transfers[old]
        self._rows[slot], self.slots[row], self.transfers[row] = row, slot, transfers

    def write(self, rows: list[int], places: Integers, steps: StepArrays) -> None:
        """Write each of `steps` into the row that has its place in `rows`, if the table has that."""
        if not self.slots.keys().isdisjoint(rows):
            slots = np.array([self.slots.get(row, -1) for row in rows])[places]
            kept = slice(None) if slots.min() >= 0 else slots >= 0
            self.values.write(slots[kept], steps.ranks[kept], steps.cells[kept])

    def window(self, rows: list[int], transfers: TransferTable | None = None) -> StepWindow:
        slots = np.array([self.slots[row] for row in rows], np.int64)
        transfers = transfers or TransferTable([], [NO_TRANSFERS] * len(rows))
        return StepWindow(np.array(rows, np.int64), self.values, transfers, slots)


class StepHistory:
    """The recent steps and the baseline steps of one job.

    Steps are buffered as they arrive, and are given their rows and written many at a time, when anything is read.
    """

    def __init__(self, world_size: int) -> None:
        self.world_size = world_size
        is_full = world_size <= tuning.MAX_RANKS_WITH_FULL_HISTORY
        self._window_steps = tuning.WINDOW_STEPS if is_full else tuning.SHORT_WINDOW_STEPS
        self._baseline_steps = tuning.BASELINE_STEPS if is_full else tuning.SHORT_BASELINE_STEPS
        self._version = 0
        self.updated_at = 0.0  # when steps last arrived
        self._patterns = RankPatterns(world_size)
        self._calls = RankCalls(world_size)
        self._lead: int | None = None
        self._step_seconds: deque[float] = deque(maxlen=_TIMED_STEPS)
        self._arrived: list[StepArrays] = []
        self._arrived_tables: list[Arrival] = []  # later than those
        self._waiting = 0  # about how many steps both have
        self._start_over(0)

    def _start_over(self, source: int) -> None:
        """Drop all steps, because a better way to delimit them has appeared, and its steps are not comparable."""
        self._write()
        self._source = source
        self._recent: _Table | None = None
        self._early: _Table | None = None
        self._baseline_from = 0
        self._newest = -1
        self._write_at = 0  # the number of a step whose arrival has all written
        # By rank: its latest step by its own count, and the row of that. Both are 0 until its warm-up is over.
        self._numbers, self._rows = np.zeros((2, self.world_size), np.int64)
        self._aligner = Aligner(self._window_steps)
        self._gaps: deque[float] = deque(maxlen=_GAPS)
        self._calls.start_over()
        self.device_timed = False

    def add(self, rank: int, step: StepSummary, seen_at: float) -> None:
        self.add_block(rank, as_blocks([step])[0], seen_at)

    def add_block(self, rank: int, block: StepBlock, seen_at: float) -> None:
        try:
            table = as_table([(rank, block)])
        except ValueError:
            return
        self.add_table(table, seen_at)

    def add_table(self, table: StepTable, seen_at: float) -> None:
        """Add steps of this job's ranks, or drop them all if they cannot be read."""
        patterns = self._patterns.of_table(table) if table.source >= self._source else None
        if patterns is None or not fits(table, patterns):
            return
        if table.source > self._source:
            self._start_over(table.source)
        self._arrived_tables.append((table, patterns))
        self._note_arrival(
            _last_number(table.numbers[-NUMBER_BYTES:])[0], sum(table.counts), table.device_timed, seen_at
        )

    def add_columns(self, columns: StepColumns, ranks: Integers, seen_at: float) -> None:
        """Add the steps of a summary. `ranks` has the rank of each member, or -1 if it is not of this job."""
        self._convert_tables()  # while their patterns are whole
        steps = from_columns(columns, ranks, self._patterns)
        if columns.source < self._source or not len(steps.ranks):
            return
        if columns.source > self._source:
            self._start_over(columns.source)
        self._arrived.append(steps)
        self._note_arrival(int(steps.numbers.max()), len(steps.ranks), columns.device_timed, seen_at)

    def _note_arrival(self, number: int, steps: int, device_timed: bool, seen_at: float) -> None:
        """Write the buffered steps if they are many, or if the step `number` makes a check of the workload due."""
        self._waiting += max(steps, _LEAST_COUNTED_STEPS)
        if number > WARM_UP_STEPS:
            self.updated_at, self.device_timed = seen_at, device_timed
        if number >= self._write_at or self._waiting >= _MAX_WAITING_STEPS:
            self._write_at = max(self._write_at, number - number % _WORKLOAD_EVERY + _WORKLOAD_EVERY)
            self._write()

    def _convert_tables(self) -> None:
        if self._arrived_tables:
            tables, self._arrived_tables = self._arrived_tables, []
            self._arrived.append(StepArrays.of_tables(tables))

    @property
    def version(self) -> int:
        """A number that grows with every step of every rank."""
        self._write()
        return self._version

    @property
    def source(self) -> int:
        """What marks the steps: a `ring.StepSource`."""
        return self._source

    @property
    def calls(self) -> RankCalls:
        self._write()
        return self._calls

    @property
    def usual_step_seconds(self) -> float | None:
        """The median length of the latest steps of one rank, since all share them."""
        self._write()
        return statistics.median(self._step_seconds) if self._step_seconds else None

    def normal_gap(self) -> float:
        """Return the longest pause of an ordinary step, in seconds."""
        self._write()
        return float(np.quantile(self._gaps, tuning.NORMAL_PAUSE_QUANTILE, method="lower")) if self._gaps else 0.0

    def recent(self) -> StepWindow | None:
        self._write()
        return self._with_transfers(self._recent, self._newest - self._window_steps + 1) if self._recent else None

    def baseline(self) -> StepWindow | None:
        """Return the first steps since the workload last changed."""
        self._write()
        return self._with_transfers(self._early, 0) if self._early else None

    def latest(self, count: int) -> StepWindow | None:
        """Return the steps in the last `count` rows, without their transfers."""
        self._write()
        return self.between(self._newest - count + 1, self._newest, self._source)

    def between(self, first_row: int, last_row: int, source: int) -> StepWindow | None:
        """Return the recent steps in a range of rows, without their transfers, if `source` marks the steps."""
        self._write()
        if self._recent is None or source != self._source:
            return None
        wanted = range(max(first_row, self._newest - self._window_steps), min(last_row, self._newest) + 1)
        rows = [row for row in wanted if row in self._recent.slots]
        return self._recent.window(rows) if rows else None

    def row_of(self, rank: int | None, step: int) -> int:
        """Return the row of one of a rank's recent steps."""
        self._write()
        return step if rank is None else step + int(self._rows[rank] - self._numbers[rank])

    def reported_by_all(self, ranks: Integers | slice = slice(None)) -> int:
        """Return the newest row that every rank has reached, or every one of `ranks`."""
        self._write()
        return int(self._rows[ranks].min())

    def _with_transfers(self, table: _Table, oldest: int) -> StepWindow:
        rows, past = sorted(row for row in table.slots if row >= oldest), self.reported_by_all()
        transfers = [table.transfers[row].by_channel(row <= past) for row in rows]
        return table.window(rows, TransferTable(self._patterns.channels.names, transfers))

    def _write(self) -> None:
        """Give the buffered steps their rows, and write them into the tables."""
        if not self._waiting:
            return
        self._waiting = 0
        self._convert_tables()
        arrived, self._arrived = self._arrived, []
        steps = StepArrays.concatenated(arrived)
        is_first = self._numbers[steps.ranks] == 0
        rows = self._rows_at_once(steps) if len(steps.ranks) > _FEW_STEPS else None
        rows = self._rows_one_by_one(steps) if rows is None else rows
        is_new = rows > 0
        self._version += int(np.count_nonzero(is_new))
        self._calls.add(steps, is_new)
        self._lead = int(steps.block_ranks[0]) if self._lead is None else self._lead
        is_unseen = steps.is_sound & (is_new | is_first)  # of the warm-up, only lengths and pauses count
        self._step_seconds.extend(steps.seconds[is_unseen & (steps.ranks == self._lead)].tolist())
        self._gaps.extend(steps.gaps[is_unseen][-_GAPS:].tolist())
        is_workload_due = self._make_room(np.unique(rows[is_new]).tolist())
        rows[~steps.is_sound] = 0
        distinct = np.unique(rows)
        places = np.searchsorted(distinct, rows)
        times: dict[int, TransferTimes] = {}
        for table in filter(None, (self._recent, self._early)):
            table.write(distinct.tolist(), places, steps)
            times |= {row: table.transfers[row] for row in distinct.tolist() if row in table.transfers}
        steps.add_transfers(rows, times)
        if is_workload_due:
            self._check_workload()

    def _rows_at_once(self, steps: StepArrays) -> Integers | None:
        """Return what `_rows_one_by_one` would, or None if a rank has repeated a step or its count has drifted."""
        ranks, numbers = steps.ranks, steps.numbers
        order = np.argsort(ranks, kind="stable")
        if ((np.diff(ranks[order]) == 0) & (np.diff(numbers[order]) <= 0)).any():
            return None
        is_new = numbers > np.maximum(self._numbers[ranks], WARM_UP_STEPS)
        rows = np.where(is_new, numbers + self._rows[ranks] - self._numbers[ranks], 0)
        indices, channels, seqs = steps.ends
        kept = is_new[indices]
        if rows.max() > LAST_ROW or not self._aligner.confirm(channels[kept], seqs[kept], rows[indices[kept]]):
            return None
        np.maximum.at(self._numbers, ranks[is_new], numbers[is_new])
        np.maximum.at(self._rows, ranks, rows)
        return rows

    def _rows_one_by_one(self, steps: StepArrays) -> Integers:
        """Return the row of each step, or 0 if it is of the warm-up or was reported before."""
        indices, channels, seqs = steps.ends
        bounds = np.searchsorted(indices, np.arange(len(steps.ranks) + 1)).tolist()
        ends, rows = (channels.tolist(), seqs.tolist()), np.zeros(len(steps.ranks), np.int64)
        for index, (rank, number) in enumerate(zip(steps.ranks.tolist(), steps.numbers.tolist(), strict=True)):
            if number > max(known := int(self._numbers[rank]), WARM_UP_STEPS):
                own = slice(bounds[index], bounds[index + 1])
                row = self._aligner.assign(int(self._rows[rank]), number - known, ends[0][own], ends[1][own])
                self._numbers[rank], self._rows[rank], rows[index] = number, row, row
        return rows

    def _make_room(self, rows: list[int]) -> bool:
        """Give each new row a slot. Return whether it is time to check the workload for a change."""
        is_due = False
        for row in rows:
            recent = self._recent = self._recent or _Table(self._window_steps, self.world_size)
            if row <= self._newest - self._window_steps:
                continue
            if row not in recent.slots:
                recent.assign(row % self._window_steps, row, TransferTimes())
                recent.values.clear(recent.slots[row])
                is_due |= row > self._newest and row % _WORKLOAD_EVERY == 0
                self._newest = max(self._newest, row)
            if self._early is None:
                self._baseline_from, self._early = row, _Table(self._baseline_steps, self.world_size)
            taken = self._early.slots
            if len(taken) < self._baseline_steps and row >= self._baseline_from and row not in taken:
                self._early.assign(len(taken), row, recent.transfers[row])
                self._early.values.copy(taken[row], recent.values, recent.slots[row])
        return is_due

    def _check_workload(self) -> None:
        """Start a new baseline if the workload has changed, as in a batch-size ramp."""
        latest = self.latest(4 * tuning.WORKLOAD_STEPS + 1)
        assert latest is not None and self._early
        ranks = np.arange(_WORKLOAD_RANKS) * self.world_size // _WORKLOAD_RANKS
        latest = latest.of_ranks(ranks).complete().select(slice(-tuning.WORKLOAD_STEPS, None))
        first = self._early.window(sorted(self._early.slots)).of_ranks(ranks).complete()
        first = first.select(slice(tuning.WORKLOAD_STEPS))
        if min(len(latest), len(first)) == tuning.WORKLOAD_STEPS and not first.same_workload(latest):
            self._early = None


class RestoredHistory(StepHistory):
    """A history as it was saved with an incident. It takes no more steps."""

    def __init__(
        self, world_size: int, recent: StepWindow | None, baseline: StepWindow | None, normal_gap: float
    ) -> None:
        super().__init__(world_size)
        self._version = 1
        self._kept = (recent, baseline)
        self._gaps.append(normal_gap)

    def recent(self) -> StepWindow | None:
        return self._kept[0]

    def baseline(self) -> StepWindow | None:
        return self._kept[1]

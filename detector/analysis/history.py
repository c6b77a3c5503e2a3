"""The recent steps of every rank, side by side, and the early ones as a baseline."""

import struct
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Final

import msgspec
import numpy as np
from numpy.typing import NDArray

from stallwatch.messages import StepSummary, Transfer, columns_of

from .patterns import Call, Pattern

WINDOW_STEPS: Final = 256
BASELINE_STEPS: Final = 64
WARM_UP_STEPS: Final = 3

Matrix = NDArray[np.float64]

FIELDS: Final = (
    *("seconds", "blocked", "loader", "gc", "cpu_queue", "cpu_queue_own", "background"),
    *("input_size", "backward_passes", "elements", "routed"),
)
_CELL = struct.Struct(f"{len(FIELDS)}f")
_WORKLOAD_STEPS = 16
_WORKLOAD_CHANGE = 0.1
_MAX_PATTERN = 256

_decode_calls = msgspec.msgpack.Decoder(list[Transfer]).decode


@dataclass
class _Row:
    positions: list[tuple[str, int]] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)  # by channel, of the transfers that all have reported
    # By a pattern's key: the shortest duration so far, the members yet to report, and the first one's transfer.
    awaited: dict[int, list[Any]] = field(default_factory=dict)

    def add(self, pattern: Pattern, shortest: Sequence[float | None]) -> None:
        awaited = self.awaited
        for place, key in pattern.timed:
            if (seconds := shortest[place]) is None:
                continue
            if (entry := awaited.get(key)) is None:
                item = pattern.transfers[place]
                awaited[key] = [seconds, item.group_size - 1, item]
                self.seconds.setdefault(item.channel, 0.0)
                continue
            if seconds < entry[0]:
                entry[0] = seconds
            entry[1] -= 1
            if not entry[1]:
                self.seconds[entry[2].channel] += entry[0] * entry[2].count
                del awaited[key]

    def transfer_seconds(self) -> dict[str, float]:
        """A missing member may be the last to come, so without it nothing is known."""
        unknown = {entry[2].channel: np.nan for entry in self.awaited.values()}
        return self.seconds | unknown if unknown else self.seconds


class Steps:
    """Each matrix has a row per step and a column per rank, with NaN where nothing is known.

    It is a view of the history, good until the next step is added: a large job's steps are too many to copy.
    """

    def __init__(
        self,
        rows: NDArray[np.int64],
        values: NDArray[np.float32],
        transfers: list[dict[str, float]],
        slots: NDArray[np.int64] | None = None,
    ) -> None:
        """`values` is by slot, rank and field. `transfers` has each step's seconds of pure transfer, by channel."""
        self.rows, self.transfers = rows, transfers
        self._values, self._slots = values, np.arange(len(rows)) if slots is None else slots
        self._matrices: dict[str, Matrix] = {}

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, name: str) -> Matrix:
        return self._kept(name, lambda: self.stored(name).astype(np.float64))

    def stored(self, name: str) -> NDArray[np.float32]:
        return self._values[self._slots, :, FIELDS.index(name)]

    @property
    def own(self) -> Matrix:
        """Step time that was not spent waiting for peers."""
        return self._kept("own", lambda: _rest(self["seconds"], self.stored("blocked")))

    @property
    def own_running(self) -> Matrix:
        """The same without the time that the rank waited for a CPU."""
        return self._kept("own_running", lambda: _rest(self.own, self.stored("cpu_queue_own")))

    def _kept(self, name: str, make: Callable[[], Matrix]) -> Matrix:
        if name not in self._matrices:
            self._matrices[name] = make()
            self._matrices[name].flags.writeable = False  # all who ask share it
        return self._matrices[name]

    def select(self, keep: NDArray[np.bool_] | slice) -> "Steps":
        indices = np.arange(len(self))[keep]
        part = Steps(self.rows[indices], self._values, [self.transfers[i] for i in indices], self._slots[indices])
        if len(indices) and (np.diff(indices) == 1).all():
            part._matrices = {name: matrix[indices[0] : indices[-1] + 1] for name, matrix in self._matrices.items()}
        return part

    def complete(self) -> "Steps":
        """Only the steps that most ranks have reported."""
        present = np.count_nonzero(np.isfinite(self["seconds"]), axis=1)
        return self.select(present >= max(1, np.median(present))) if len(self) else self

    def same_workload(self, other: "Steps") -> bool:
        for name in ("input_size", "backward_passes", "elements"):
            mine, theirs = np.nanmean(self[name], axis=1), np.nanmean(other[name], axis=1)
            chance = 3 * np.sqrt(mine.var() / len(mine) + theirs.var() / len(theirs))
            if abs(np.median(mine) - np.median(theirs)) > max(
                _WORKLOAD_CHANGE * mine.mean(), min(chance, mine.mean() / 2)
            ):
                return False
        return True


def _rest(whole: Matrix, part: NDArray[np.float32]) -> Matrix:
    rest: Matrix = whole - part
    return np.maximum(rest, 1e-5, out=rest)


class _Table:
    def __init__(self, length: int, world_size: int) -> None:
        self.values = np.empty((length, world_size, len(FIELDS)), np.float32)  # a slot is filled when it is taken
        self.cells = self.values.data.cast("B")  # numpy needs several times as long to write one
        self.numbers = [-1] * length
        self.details = [_Row() for _ in range(length)]

    def steps(self, oldest: int = 0) -> Steps:
        numbers = np.array(self.numbers, np.int64)
        slots = np.argsort(numbers)
        slots = slots[numbers[slots] >= max(oldest, 0)]
        return Steps(numbers[slots], self.values, [self.details[slot].transfer_seconds() for slot in slots], slots)


@dataclass(slots=True)
class _Track:
    """One rank's latest step."""

    pattern: Pattern
    number: int = 0  # by its own count
    row: int = 0
    uncounted: int = 0  # the steps of that pattern which are not yet in `calls`


class StepHistory:
    def __init__(self, world_size: int) -> None:
        self.world_size = world_size
        self.version = 0
        self.updated_at = 0.0
        self._start_over(0)

    def _start_over(self, source: int) -> None:
        self._source = source
        self._recent: _Table | None = None
        self._early: _Table | None = None
        self._early_slots: dict[int, int] = {}  # by row
        self._baseline_from: int | None = None
        self._newest = -1
        self._tracks: dict[int, _Track] = {}
        self._row_at: dict[tuple[str, int], int] = {}
        self._channel_head: dict[str, tuple[int, int]] = {}
        self._gaps: deque[float] = deque(maxlen=1024)
        self._calls: defaultdict[int, Counter[Call]] = defaultdict(Counter)
        self._counted_version = self.version
        self.device_timed = False
        self.step_counts: Counter[int] = Counter()

    def expect(self, rank: int, calls: bytes) -> bool:
        """What the rank's next step repeats, as a report encodes it. Returns False if that cannot be read."""
        track = self._tracks.get(rank)
        if track is None or calls != track.pattern.encoded:
            try:
                transfers = _decode_calls(calls)
            except (msgspec.MsgspecError, UnicodeError, RecursionError):
                return False
            self._follow(rank, Pattern(transfers, columns_of(transfers)[0], calls))
        return True

    def _follow(self, rank: int, pattern: Pattern) -> _Track:
        track = self._tracks.setdefault(rank, _Track(pattern))
        self._count_calls(rank, track)
        track.pattern = pattern
        return track

    def add(self, rank: int, step: StepSummary, seen_at: float) -> Pattern | None:
        """Returns its calls, or None if it claims to repeat a step that is not known."""
        track = self._tracks.get(rank)
        if step.source > self._source:
            self._start_over(step.source)
            track = track and self._follow(rank, track.pattern)
        last_seqs: Sequence[int]
        shortest: Sequence[float | None]
        if step.repeats:
            last_seqs, shortest = step.repeats
            if track is None or not len(last_seqs) == len(shortest) == len(track.pattern.transfers):
                return None
        else:
            shapes, last_seqs, shortest = columns_of(step.transfers)
            if track is None or shapes != track.pattern.shapes:
                track = self._follow(rank, Pattern(step.transfers, shapes))
        if step.source == self._source and (step.number > track.number or not track.number):
            self._gaps.append(step.longest_gap)
            if step.number > WARM_UP_STEPS:
                self.version += 1
                self.updated_at = seen_at
                self.device_timed = step.device_timed
                self.step_counts[rank] += 1
                track.uncounted += 1
                self._store(rank, step, track, track.pattern.positions(last_seqs), shortest)
        return track.pattern

    @property
    def calls(self) -> defaultdict[int, Counter[Call]]:
        """By rank, in how many of its steps it made each call."""
        if self._counted_version != self.version:
            self._counted_version = self.version
            for rank, track in self._tracks.items():
                self._count_calls(rank, track)
        return self._calls

    def _count_calls(self, rank: int, track: _Track) -> None:
        if track.uncounted and len(calls := self._calls[rank]) < _MAX_PATTERN:
            for call in track.pattern.calls:
                calls[call] += track.uncounted
        track.uncounted = 0

    def normal_gap(self) -> float:
        """The longest pause of an ordinary step."""
        return float(np.quantile(self._gaps, 0.9, method="lower")) if self._gaps else 0.0

    def recent(self) -> Steps | None:
        return self._recent.steps(self._newest - WINDOW_STEPS + 1) if self._recent else None

    def baseline(self) -> Steps | None:
        """The first steps since the workload last changed."""
        return self._early.steps() if self._early else None

    def _store(
        self, rank: int, step: StepSummary, track: _Track, positions: dict[str, int], shortest: Sequence[float | None]
    ) -> None:
        pattern, row = track.pattern, self._row_of(track, step.number, positions)
        track.number, track.row = step.number, row
        if row <= self._newest - WINDOW_STEPS:
            return
        table = self._recent = self._recent or _Table(WINDOW_STEPS, self.world_size)
        slot, row_at = row % WINDOW_STEPS, self._row_at
        if table.numbers[slot] != row:
            for position in table.details[slot].positions:
                row_at.pop(position, None)
            table.numbers[slot], table.values[slot], table.details[slot] = row, np.nan, _Row()
        table.details[slot].add(pattern, shortest)
        _CELL.pack_into(
            table.cells,
            (slot * self.world_size + rank) * _CELL.size,
            step.seconds,
            step.blocked,
            step.loader,
            step.gc,
            step.cpu_queue,
            step.cpu_queue_own,
            step.background,
            step.input_size,
            step.backward_passes,
            pattern.elements,
            pattern.routed,
        )
        for position in positions.items():
            if (known := row_at.get(position)) != row:
                channel, seq = position
                if known is None:
                    row_at[position] = row
                    table.details[slot].positions.append(position)
                self._channel_head[channel] = max(self._channel_head.get(channel, (0, 0)), (seq, row))
        if len(self._early_slots) < BASELINE_STEPS or row in self._early_slots:
            self._keep_early(table, slot, row, rank)
        if row > self._newest:
            self._newest = row
            if row % (_WORKLOAD_STEPS // 2) == 0:
                self._follow_workload()

    def _row_of(self, track: _Track, number: int, positions: dict[str, int]) -> int:
        """Step numbers drift apart when a rank skips a step or joins early. Sequence numbers do not."""
        for position in positions.items():
            if (row := self._row_at.get(position, 0)) > track.row:
                return row
        heads = [(seq, self._channel_head.get(channel, (0, 0))) for channel, seq in positions.items()]
        return max([track.row + number - track.number, *(row + 1 for seq, (head, row) in heads if head < seq)])

    def _keep_early(self, table: _Table, slot: int, row: int, rank: int) -> None:
        if self._baseline_from is None:
            self._baseline_from, self._early = row, _Table(BASELINE_STEPS, self.world_size)
        assert self._early
        early = self._early
        if row in self._early_slots:
            early.values[self._early_slots[row], rank] = table.values[slot, rank]
        elif row >= self._baseline_from:
            free = self._early_slots[row] = len(self._early_slots)
            early.numbers[free], early.values[free], early.details[free] = row, table.values[slot], table.details[slot]

    def _follow_workload(self) -> None:
        """After a batch-size ramp the old step time is no yardstick."""
        assert self._recent and self._early
        latest = self._recent.steps(self._newest - 4 * _WORKLOAD_STEPS).complete().select(slice(-_WORKLOAD_STEPS, None))
        first = self._early.steps().complete().select(slice(_WORKLOAD_STEPS))
        if min(len(latest), len(first)) == _WORKLOAD_STEPS and not first.same_workload(latest):
            self._baseline_from = self._early = None
            self._early_slots = {}


class KeptHistory(StepHistory):
    """A history as it was saved with an incident. It takes no more steps."""

    def __init__(self, world_size: int, recent: Steps | None, baseline: Steps | None, normal_gap: float) -> None:
        super().__init__(world_size)
        self.version = 1
        self._kept = (recent, baseline)
        self._gaps.append(normal_gap)

    def recent(self) -> Steps | None:
        return self._kept[0]

    def baseline(self) -> Steps | None:
        return self._kept[1]

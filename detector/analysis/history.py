"""The recent steps of every rank, side by side, and the early ones as a baseline."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from typing import Final

import numpy as np
from numpy.typing import NDArray

from stallwatch.messages import StepSummary
from stallwatch.ring import Lane

WINDOW_STEPS: Final = 256
BASELINE_STEPS: Final = 64
WARM_UP_STEPS: Final = 3

Matrix = NDArray[np.float64]

FIELDS: Final = (
    *("seconds", "blocked", "loader", "gc", "cpu_queue", "cpu_queue_own", "background"),
    *("input_size", "backward_passes", "elements", "routed"),
)
_ALL_MEMBERS_WORK = ("all_reduce", "all_gather", "reduce_scatter")  # in others a member can leave early
_WORKLOAD_STEPS = 16
_WORKLOAD_CHANGE = 0.1
_MAX_PATTERN = 256


@dataclass
class _Row:
    positions: list[tuple[str, int]] = field(default_factory=list)
    # By channel, op and size: the shortest duration, how many such operations, and the members yet to report.
    transfers: dict[tuple[str, str, int], tuple[float, int, int]] = field(default_factory=dict)


@dataclass(frozen=True)
class Steps:
    """Each matrix has a row per step and a column per rank, with NaN where nothing is known."""

    rows: NDArray[np.int64]
    values: NDArray[np.float32]
    transfers: list[dict[str, float]]  # per step: seconds of pure transfer, by channel

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, name: str) -> Matrix:
        return self.values[:, :, FIELDS.index(name)].astype(np.float64)

    @property
    def own(self) -> Matrix:
        """Step time that was not spent waiting for peers."""
        return np.maximum(self["seconds"] - self["blocked"], 1e-5)

    @property
    def own_running(self) -> Matrix:
        """The same without the time that the rank waited for a CPU."""
        return np.maximum(self.own - self["cpu_queue_own"], 1e-5)

    def select(self, keep: NDArray[np.bool_] | slice) -> "Steps":
        indices = np.arange(len(self))[keep]
        return Steps(self.rows[indices], self.values[indices], [self.transfers[index] for index in indices])

    def complete(self) -> "Steps":
        """Only the steps that most ranks have reported."""
        present = np.isfinite(self["seconds"]).sum(axis=1)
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


class _Table:
    def __init__(self, length: int, world_size: int) -> None:
        self.values = np.full((length, world_size, len(FIELDS)), np.nan, np.float32)
        self.numbers = np.full(length, -1, np.int64)
        self.details = [_Row() for _ in range(length)]

    def steps(self, oldest: int = 0) -> Steps:
        slots = [int(slot) for slot in np.argsort(self.numbers) if self.numbers[slot] >= max(oldest, 0)]
        return Steps(self.numbers[slots], self.values[slots], [_transfer_seconds(self.details[s]) for s in slots])


def _transfer_seconds(row: _Row) -> dict[str, float]:
    seconds: defaultdict[str, float] = defaultdict(float)
    for (channel, _, _), (shortest, count, missing) in row.transfers.items():
        seconds[channel] += shortest * count if missing <= 0 else np.nan  # the missing member may be the last to come
    return seconds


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
        self._baseline_from: int | None = None
        self._newest = -1
        self._latest: dict[int, tuple[int, int]] = {}  # by rank: its own step number, and the row of that
        self._row_at: dict[tuple[str, int], int] = {}
        self._channel_head: dict[str, tuple[int, int]] = {}
        self._gaps: deque[float] = deque(maxlen=1024)
        self.device_timed = False
        self.step_counts: Counter[int] = Counter()
        self.calls: defaultdict[int, Counter[tuple[str, str, int]]] = defaultdict(Counter)  # channel, op, group size

    def add(self, rank: int, step: StepSummary, seen_at: float) -> None:
        if step.source > self._source:
            self._start_over(step.source)
        if step.source < self._source or step.number <= self._latest.get(rank, (-1, 0))[0]:
            return
        self._gaps.append(step.longest_gap)
        if step.number <= WARM_UP_STEPS:
            return
        self.version += 1
        self.updated_at = seen_at
        self.device_timed = step.device_timed
        self.step_counts[rank] += 1
        if len(self.calls[rank]) < _MAX_PATTERN:
            self.calls[rank].update({(item.channel, item.name, item.group_size) for item in step.transfers})
        self._store(rank, step)

    def normal_gap(self) -> float:
        """The longest pause of an ordinary step."""
        return float(np.quantile(self._gaps, 0.9, method="lower")) if self._gaps else 0.0

    def recent(self) -> Steps | None:
        return self._recent.steps(self._newest - WINDOW_STEPS + 1) if self._recent else None

    def baseline(self) -> Steps | None:
        """The first steps since the workload last changed."""
        return self._early.steps() if self._early else None

    def _store(self, rank: int, step: StepSummary) -> None:
        positions: dict[str, int] = {}
        for item in step.transfers:
            if item.channel.endswith(f"/{Lane.COLLECTIVES}"):
                positions[item.channel] = max(item.last_seq, positions.get(item.channel, 0))
        row = self._row_of(rank, step.number, positions)
        self._latest[rank] = (step.number, row)
        if row <= self._newest - WINDOW_STEPS:
            return
        table = self._recent = self._recent or _Table(WINDOW_STEPS, self.world_size)
        slot = row % WINDOW_STEPS
        if table.numbers[slot] != row:
            for position in table.details[slot].positions:
                self._row_at.pop(position, None)
            table.numbers[slot], table.values[slot], table.details[slot] = row, np.nan, _Row()
        self._fill(table, slot, rank, step)
        for channel, seq in positions.items():
            if (channel, seq) not in self._row_at:
                self._row_at[channel, seq] = row
                table.details[slot].positions.append((channel, seq))
            self._channel_head[channel] = max(self._channel_head.get(channel, (0, 0)), (seq, row))
        self._keep_if_early(table, slot, row, rank)
        if row > self._newest:
            self._newest = row
            if row % (_WORKLOAD_STEPS // 2) == 0:
                self._follow_workload()

    def _row_of(self, rank: int, number: int, positions: dict[str, int]) -> int:
        """Step numbers drift apart when a rank skips a step or joins early. Sequence numbers do not."""
        last_number, last_row = self._latest.get(rank, (0, 0))
        for position in positions.items():
            if self._row_at.get(position, 0) > last_row:
                return self._row_at[position]
        heads = [(seq, self._channel_head.get(channel, (0, 0))) for channel, seq in positions.items()]
        return max([last_row + number - last_number, *(row + 1 for seq, (head, row) in heads if head < seq)])

    def _fill(self, table: _Table, slot: int, rank: int, step: StepSummary) -> None:
        elements = routed = 0
        transfers = table.details[slot].transfers
        for item in step.transfers:
            elements += item.size * item.count
            if item.name.startswith("all_to_all"):
                routed += item.size * item.count
            elif item.name.startswith(_ALL_MEMBERS_WORK) and item.shortest_seconds is not None and item.group_size > 1:
                key = (item.channel, item.name, item.size)
                shortest, _, missing = transfers.get(key, (np.inf, 0, item.group_size))
                transfers[key] = (min(shortest, item.shortest_seconds), item.count, missing - 1)
        table.values[slot, rank] = (
            *(step.seconds, step.blocked, step.loader, step.gc, step.cpu_queue, step.cpu_queue_own, step.background),
            *(step.input_size, step.backward_passes, min(elements, 1e30), min(routed, 1e30)),
        )

    def _keep_if_early(self, table: _Table, slot: int, row: int, rank: int) -> None:
        if self._baseline_from is None:
            self._baseline_from, self._early = row, _Table(BASELINE_STEPS, self.world_size)
        assert self._early
        early = self._early
        known = np.flatnonzero(early.numbers == row)
        if len(known):
            early.values[known[0], rank] = table.values[slot, rank]
        elif early.numbers[-1] < 0 and row >= self._baseline_from:
            free = int(np.argmax(early.numbers < 0))
            early.numbers[free], early.values[free], early.details[free] = row, table.values[slot], table.details[slot]

    def _follow_workload(self) -> None:
        """After a batch-size ramp the old step time is no yardstick."""
        assert self._recent and self._early
        latest = self._recent.steps(self._newest - 4 * _WORKLOAD_STEPS).complete().select(slice(-_WORKLOAD_STEPS, None))
        first = self._early.steps().complete().select(slice(_WORKLOAD_STEPS))
        if min(len(latest), len(first)) == _WORKLOAD_STEPS and not first.same_workload(latest):
            self._baseline_from = self._early = None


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

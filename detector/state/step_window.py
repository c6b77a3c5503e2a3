"""A range of a job's steps, as matrices."""

from collections.abc import Callable, Sequence
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from stallwatch.protocol.step_blocks import MEASURES

from .. import tuning
from .transfers import Integers, TransferTable

Matrix = NDArray[np.float64]

FIELDS: Final = ("seconds", *MEASURES[:-1], "elements", "routed", "starved")


_PRECISE = 2  # the first of `FIELDS`, whose difference is the compute time
_ROUGH_NAN = 0x7FC0


class StepValues:
    """The values of `FIELDS`, by slot and rank. A large job's take most of the detector's memory.

    So all but the first two are kept as bfloat16, the upper half of a float32, which is exact to 0.4%.
    """

    def __init__(self, slots: int, ranks: int) -> None:
        """A slot has no defined values until it is cleared or copied to."""
        self.shape = (slots, ranks)
        self._precise = np.empty((_PRECISE, slots, ranks), np.float32)
        self._rough = np.empty((len(FIELDS) - _PRECISE, slots, ranks), np.uint16)

    def clear(self, slot: int) -> None:
        self._precise[:, slot], self._rough[:, slot] = np.nan, _ROUGH_NAN

    def copy(self, slot: int, source: "StepValues", source_slot: int) -> None:
        self._precise[:, slot], self._rough[:, slot] = source._precise[:, source_slot], source._rough[:, source_slot]

    def write(self, slots: Integers, ranks: Integers, cells: NDArray[np.floating[Any]]) -> None:
        """Write the rows of `cells`, each to its slot and rank."""
        fields, places = np.ascontiguousarray(cells.T, np.float32), slots * self.shape[1] + ranks
        rough = ((fields[_PRECISE:].view(np.uint32) + 0x8000) >> 16).astype(np.uint16)
        # Field by field, since one index over all of them misses the CPU's cache at each value.
        for field, values in zip((*self._precise, *self._rough), (*fields[:_PRECISE], *rough), strict=True):
            field.reshape(-1)[places] = values

    def read(self, name: str, slots: Integers, columns: Integers | None) -> NDArray[np.float32]:
        """Return a copy of one field, for some slots and some or all ranks."""
        index = FIELDS.index(name)
        field = self._precise[index] if index < _PRECISE else self._rough[index - _PRECISE]
        part = field.take(slots, axis=0) if columns is None else field.take(slots[:, None] * self.shape[1] + columns)
        values: NDArray[np.float32] = part if index < _PRECISE else (part.astype(np.uint32) << 16).view(np.float32)
        return values


class StepWindow:
    """A range of steps of all ranks, or of some. `window[name]` is the matrix of one of `FIELDS`.

    Each matrix has a row for each of `rows` and a column for each of `ranks`, with NaN where nothing is known. A window
    is a view of the history, valid until the next step is added, because a large job's steps are too many to copy.
    """

    def __init__(
        self,
        rows: Integers,
        values: StepValues,
        transfers: TransferTable,
        slots: Integers | None = None,
        ranks: Integers | None = None,
        columns: Integers | None = None,
    ) -> None:
        """`slots` and `columns` say where in `values` this window's steps and ranks are."""
        self.rows, self.transfers = rows, transfers
        self.ranks = np.arange(values.shape[1]) if ranks is None else ranks
        self._values, self._slots, self._columns = values, np.arange(len(rows)) if slots is None else slots, columns
        self._matrices: dict[str, Matrix] = {}

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, name: str) -> Matrix:
        return self._cached(name, lambda: self.stored(name).astype(np.float64))

    def stored(self, name: str) -> NDArray[np.float32]:
        """Return a field as it is stored, without converting or caching it."""
        return self._values.read(name, self._slots, self._columns)

    def columns_of(self, ranks: Sequence[int] | Integers) -> Integers:
        """Return the columns of those of `ranks` that the window has, in ascending order."""
        return np.flatnonzero(np.isin(self.ranks, ranks))

    def of_ranks(self, ranks: Sequence[int] | Integers) -> "StepWindow":
        """Return the same steps of those of `ranks` that the window has."""
        kept = self.columns_of(ranks)
        if len(kept) == len(self.ranks):
            return self
        columns = kept if self._columns is None else self._columns[kept]
        part = StepWindow(self.rows, self._values, self.transfers, self._slots, self.ranks[kept], columns)
        part._matrices = {name: matrix.take(kept, axis=1) for name, matrix in self._matrices.items()}
        return part

    @property
    def own(self) -> Matrix:
        """Compute time: the part of each step that the rank did not spend waiting for peers."""
        return self._cached("own", lambda: _rest(self["seconds"], self.stored("blocked")))

    @property
    def own_running(self) -> Matrix:
        """Compute time without the time that the rank waited for a CPU."""
        return self._cached("own_running", lambda: _rest(self.own, self.stored("cpu_queue_own")))

    @property
    def most_starved(self) -> float:
        """Seconds per step that a GPU waited for its host, for whichever did so longest in each step."""
        return float(np.nanmean(np.nanmax(self["starved"], axis=1)))

    def _cached(self, name: str, make: Callable[[], Matrix]) -> Matrix:
        if name not in self._matrices:
            self._matrices[name] = make()
            self._matrices[name].flags.writeable = False  # all callers share it
        return self._matrices[name]

    def select(self, keep: NDArray[np.bool_] | slice) -> "StepWindow":
        indices = np.arange(len(self))[keep]
        transfers, slots = self.transfers.select(indices), self._slots[indices]
        part = StepWindow(self.rows[indices], self._values, transfers, slots, self.ranks, self._columns)
        if len(indices) and (np.diff(indices) == 1).all():
            part._matrices = {name: matrix[indices[0] : indices[-1] + 1] for name, matrix in self._matrices.items()}
        return part

    def complete(self) -> "StepWindow":
        """Return the steps that most ranks have reported."""
        return self.select(self.is_complete()) if len(self) else self

    def is_complete(self) -> NDArray[np.bool_]:
        """Return for each step whether most ranks have reported it. The window must have a step."""
        is_reported = np.isfinite(self["seconds"])
        present = np.count_nonzero(is_reported, axis=1)
        needed = np.full(len(self), max(1.0, np.median(present)))
        # A rank that has reported a later step lost this one by chance. One that has not may be the culprit.
        is_past = np.logical_or.accumulate(is_reported[::-1], axis=0)[::-1].all(axis=1)
        needed[is_past] *= 1 - tuning.MAX_LOST_REPORTS_SHARE
        is_enough: NDArray[np.bool_] = present >= needed
        return is_enough

    def same_workload(self, other: "StepWindow") -> bool:
        """Return whether the inputs and collectives in both windows are of about the same size."""
        for name in ("input_size", "backward_passes", "elements"):
            mine, theirs = np.nanmean(self[name], axis=1), np.nanmean(other[name], axis=1)
            chance = tuning.STANDARD_ERRORS * np.sqrt(mine.var() / len(mine) + theirs.var() / len(theirs))
            if abs(np.median(mine) - np.median(theirs)) > max(
                tuning.WORKLOAD_CHANGE_RATIO * mine.mean(), min(chance, mine.mean() / 2)
            ):
                return False
        return True


def _rest(whole: Matrix, part: NDArray[np.float32]) -> Matrix:
    """Return `whole` minus `part`, kept above zero so that ratios and logarithms exist."""
    rest: Matrix = whole - part
    return np.maximum(rest, 1e-5, out=rest)

"""How long the collectives of a step took even for the member that came last."""

from collections.abc import Sequence
from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import tuning

Integers = NDArray[np.int64]


class StepTransfers(NamedTuple):
    """One step's seconds of pure transfer, for each of some channels. NaN means that they are not known."""

    channels: Integers
    seconds: NDArray[np.float64]


NO_TRANSFERS: Final = StepTransfers(np.empty(0, np.int64), np.empty(0))


class TransferTable(NamedTuple):
    """The transfers of several steps. `names` has the name of each channel's number."""

    names: Sequence[str]
    steps: Sequence[StepTransfers]

    @classmethod
    def of_dicts(cls, steps: Sequence[dict[str, float]]) -> "TransferTable":
        numbers = {name: number for number, name in enumerate({name: None for step in steps for name in step})}
        rows = [(np.array([numbers[name] for name in step], np.int64), np.array([*step.values()])) for step in steps]
        return cls(list(numbers), [StepTransfers(*row) for row in rows])

    def as_dicts(self) -> list[dict[str, float]]:
        return [
            dict(zip(map(self.names.__getitem__, channels.tolist()), seconds.tolist(), strict=True))
            for channels, seconds in self.steps
        ]

    def select(self, indices: Integers) -> "TransferTable":
        return TransferTable(self.names, [self.steps[index] for index in indices.tolist()])

    def channels(self) -> list[str]:
        """Return the channels that any step has."""
        return [self.names[number] for number in self._numbers()]

    def _numbers(self) -> list[int]:
        is_used = np.zeros(len(self.names), bool)
        for step in self.steps:
            is_used[step.channels] = True
        numbers: list[int] = np.flatnonzero(is_used).tolist()
        return numbers

    def matrix(self, channels: Sequence[str]) -> NDArray[np.float64]:
        """Return the seconds, with a row for each step and a column for each of `channels`."""
        wanted, numbers = {name: column for column, name in enumerate(channels)}, self._numbers()
        columns = np.empty(len(self.names), np.int64)
        columns[numbers] = [wanted.get(self.names[number], -1) for number in numbers]
        seconds = np.full((len(self.steps), len(channels) + 1), np.nan)  # the last column takes all others
        for row, step in zip(seconds, self.steps, strict=True):
            row[columns[step.channels]] = step.seconds
        return seconds[:, :-1]


class TransferTimes:
    """Collects the transfers of one step. The member that arrives last waits for nobody, so its time counts."""

    def __init__(self) -> None:
        self._whole: list[StepTransfers] = []  # calls that all have reported
        # By key, the calls that some have yet to report: channel, count, group size, seconds, and members so far.
        self._awaited: dict[int, tuple[int, int, int, float, int]] = {}
        self._summed: StepTransfers | None = None
        self._was_past = False

    def add_whole(self, calls: StepTransfers) -> None:
        """Record calls that all members have reported at once."""
        self._whole.append(calls)
        self._summed = None

    def add(self, key: int, channel: int, count: int, group_size: int, seconds: float, members: int) -> None:
        """Record that `members` more ranks have reported a call, and that `seconds` is their shortest duration."""
        if known := self._awaited.get(key):
            count, seconds, members = known[1], min(seconds, known[3]), members + known[4]
        self._awaited[key], self._summed = (channel, count, group_size, seconds, members), None

    def by_channel(self, is_past: bool) -> StepTransfers:
        """Return the seconds of transfer in each channel, or NaN where a missing member may have been the last.

        `is_past` says that every rank has reported a later step. Then a few missing members were lost by chance, and
        hardly change the shortest duration.
        """
        if self._summed is None or is_past != self._was_past:
            parts = [NO_TRANSFERS, *self._whole]
            if self._awaited:
                channels, counts, sizes, seconds, members = map(np.array, zip(*self._awaited.values(), strict=True))
                is_known = sizes - members <= tuning.MAX_LOST_REPORTS_SHARE * sizes * is_past
                parts.append(StepTransfers(channels, np.where(is_known, seconds * counts, np.nan)))
            channels, places = np.unique(np.concatenate([part.channels for part in parts]), return_inverse=True)
            sums = np.bincount(places, np.concatenate([part.seconds for part in parts]), len(channels))
            self._summed, self._was_past = StepTransfers(channels, sums.astype(np.float64)), is_past
            if is_past:  # no more will come
                self._whole, self._awaited = [self._summed], {}
        return self._summed

"""Counts who has fallen silent, without going through a whole fleet at each tick."""

import math
from array import array

import numpy as np


class LastHeard:
    """When each of some exporters or nodes was last heard, in one array."""

    def __init__(self) -> None:
        self._places: dict[str, int] = {}
        self._free: list[int] = []
        self._times = array("d")

    def note(self, name: str, time: float) -> None:
        if (place := self._places.get(name)) is None:
            if not self._free:
                self._free.append(len(self._times))
                self._times.append(math.inf)
            place = self._places[name] = self._free.pop()
        self._times[place] = time

    def forget(self, name: str) -> None:
        if (place := self._places.pop(name, None)) is not None:
            self._times[place] = math.inf
            self._free.append(place)

    def count_before(self, time: float) -> int:
        """Return how many were last heard before `time`."""
        return int(np.count_nonzero(np.array(self._times) < time))

"""Keeps the reports of steady ranks as a summary has them, until something reads one.

The largest jobs report 40,000 ranks a second. Their views are spread over a gigabyte, so just touching each is costly.
"""

from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from stallwatch.protocol.batch import RankReport

from .summary import RanksAlike
from .transfers import Integers


@dataclass(slots=True)
class AlikeReports:
    """A `RanksAlike` as the leader has taken it in. A rank's *place* is its index in that one's arrays."""

    report: RankReport  # without its progress, which only the job needs
    times: NDArray[np.float64]
    reached: bytes
    bounds: Integers

    @classmethod
    def of(cls, alike: RanksAlike, now: float) -> "AlikeReports":
        times, bounds = now - np.frombuffer(alike.delays, "<f8"), np.frombuffer(alike.bounds, "<i8")
        return cls(replace(alike.report, progress=None), times, alike.reached, bounds)

    def own_parts(self, places: Integers) -> tuple[list[bytes], list[float]]:
        """Return the packed positions of the ranks at `places`, and the times of their reports."""
        spans = zip(self.bounds[places].tolist(), self.bounds[places + 1].tolist(), strict=True)
        return [self.reached[start:end] for start, end in spans], self.times[places].tolist()


class DeferredReports:
    """By rank, the latest report that its view has yet to be given."""

    def __init__(self, world_size: int) -> None:
        self.is_allowed = np.zeros(world_size, bool)  # its view asks here before it answers
        self._reports = np.full(world_size, None, object)
        self._places = np.zeros(world_size, np.int64)

    def put(self, reports: AlikeReports, ranks: Integers, places: Integers) -> None:
        self._reports[ranks], self._places[ranks] = reports, places

    def take(self, rank: int) -> tuple[RankReport, bytes, float] | None:
        """Return a rank's report, its packed positions and its time, unless they have been taken already."""
        if (reports := self._reports[rank]) is None:
            return None
        self._reports[rank], place, bounds = None, self._places.item(rank), reports.bounds
        return reports.report, reports.reached[bounds.item(place) : bounds.item(place + 1)], reports.times.item(place)

"""Builds one panel of a chart: a culprit's values beside the range of its peers'."""

import numpy as np
from numpy.typing import NDArray

from stallwatch.protocol.charts import Series

from ...state.step_window import Matrix


def rounded(values: NDArray[np.float64]) -> list[float | None]:
    """Return the values to four significant digits, with None for those that are missing."""
    return [float(f"{value:.4g}") if np.isfinite(value) else None for value in values]


def series(title: str, seconds: NDArray[np.float64], culprit: NDArray[np.float64] | None, peers: Matrix) -> Series:
    """Return a panel with the peers' minimum, median and maximum. `peers` has a row for each time."""
    peers = peers if peers.shape[1] else np.full((len(seconds), 1), np.nan)
    low, median, high = (rounded(level(peers, axis=1)) for level in (np.nanmin, np.nanmedian, np.nanmax))
    spread = [
        None if a is None or b is None or c is None else (a, b, c) for a, b, c in zip(low, median, high, strict=True)
    ]
    own = [None] * len(seconds) if culprit is None else rounded(culprit)
    return Series(title, np.round(seconds, 2).tolist(), list(own), spread)

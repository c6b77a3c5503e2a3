"""Keeps the last minutes of every node's device readings, since nobody knows beforehand which will be the culprit."""

from dataclasses import dataclass
from operator import attrgetter
from typing import Final

import numpy as np
from numpy.typing import NDArray

from ...state.hardware import NodeView

GPU_FIELDS: Final = ("celsius", "sm_hertz", "watts")
PORT_FIELDS: Final = ("moved", "errors", "retransmissions", "congestion", "downs")  # counters; shown as their rates

_SAMPLES = 128
_SAMPLE_SECONDS = 0.9
_KEPT = np.r_[1 : _SAMPLES // 2 : 2, _SAMPLES // 2 : _SAMPLES]
_UNREAD = (None,) * len(GPU_FIELDS)

_of_gpu, _of_port = attrgetter(*GPU_FIELDS), attrgetter(*PORT_FIELDS)


@dataclass(frozen=True)
class Readings:
    """One node's readings over time. Those of ports are rates per second."""

    times: NDArray[np.float64]
    gpus: NDArray[np.float32]  # by time, GPU and field
    ports: NDArray[np.float32]


class Trace:
    """The recent readings of one node. When it is full, its older half is thinned, so it reaches far back cheaply."""

    def __init__(self, node: NodeView) -> None:
        self.gpus, self.ports = _names(node)
        self._ports_from = len(self.gpus) * len(GPU_FIELDS)
        self._times = np.zeros(_SAMPLES)
        # A row is the GPUs' readings, and the rise of the ports' counters. Those themselves need double precision.
        self._rows = np.zeros((_SAMPLES, self._ports_from + len(self.ports) * len(PORT_FIELDS)), np.float32)
        self._counters = np.full(self._rows.shape[1], np.nan)
        self._counters[: self._ports_from] = 0
        self._count = self._faults = 0
        self._added_at = float("-inf")

    def is_due(self, node: NodeView) -> bool:
        """Return whether to add a row: about once a second, and at once when a fault comes or goes."""
        elapsed = node.seen_at - self._added_at
        return elapsed >= _SAMPLE_SECONDS or (elapsed > 0 and len(node.faults) != self._faults)

    def fits(self, node: NodeView) -> bool:
        """Return whether the node still has the same GPUs and ports."""
        return (self.gpus, self.ports) == _names(node)

    def add(self, node: NodeView) -> None:
        if self._count == _SAMPLES:
            self._rows[1 : _SAMPLES // 2 : 2, self._ports_from :] += self._rows[: _SAMPLES // 2 : 2, self._ports_from :]
            self._rows[: len(_KEPT)], self._times[: len(_KEPT)] = self._rows[_KEPT], self._times[_KEPT]
            self._count = len(_KEPT)
        row: list[float | None] = []
        for gpu in node.devices.gpus:
            row += _of_gpu(gpu) if gpu.is_up else _UNREAD
        for port in node.ports:
            row += _of_port(port)
        values = np.array(row, np.float64)
        self._rows[self._count], self._times[self._count] = values - self._counters, node.seen_at
        self._counters[self._ports_from :] = values[self._ports_from :]
        self._count, self._added_at, self._faults = self._count + 1, node.seen_at, len(node.faults)

    def since(self, time: float) -> Readings:
        times = self._times[: self._count, None]
        gpus, rises = np.hsplit(self._rows[: self._count], [self._ports_from])
        rates = rises / np.diff(times, axis=0, prepend=np.nan)
        rates[rates < 0] = np.nan  # a counter falls when its exporter restarts
        kept = slice(int(np.searchsorted(times[:, 0], time)), None)
        return Readings(
            times[kept, 0],
            gpus.reshape(len(times), len(self.gpus), len(GPU_FIELDS))[kept].astype(np.float32),
            rates.reshape(len(times), len(self.ports), len(PORT_FIELDS))[kept].astype(np.float32),
        )


def _names(node: NodeView) -> tuple[list[str | None], list[str]]:
    return [gpu.uuid for gpu in node.devices.gpus], [port.name for port in node.ports]

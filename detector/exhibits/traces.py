"""The last minutes of every node's readings, since nobody knows beforehand which will be the culprit."""

from dataclasses import dataclass
from typing import Final

import numpy as np
from numpy.typing import NDArray

from ..analysis import NodeView

GPU_FIELDS: Final = ("celsius", "sm_hertz", "watts")
PORT_FIELDS: Final = ("moved", "errors", "retransmissions", "congestion", "downs")  # counters; kept as their rates

_SAMPLES = 128
_SAMPLE_SECONDS = 0.9


@dataclass(frozen=True)
class Readings:
    times: NDArray[np.float64]
    gpus: NDArray[np.float32]  # by time, GPU and field
    ports: NDArray[np.float32]


class Trace:
    """When it is full, the older half is thinned, so it reaches far back in little memory."""

    def __init__(self, node: NodeView) -> None:
        self.gpus, self.ports = _names(node)
        self._times = np.zeros(_SAMPLES)
        self._gpus = np.zeros((_SAMPLES, len(self.gpus), len(GPU_FIELDS)), np.float32)
        self._ports = np.zeros((_SAMPLES, len(self.ports), len(PORT_FIELDS)), np.float32)
        self._counters = np.full(self._ports.shape[1:], np.nan)
        self._count = self._faults = 0

    def is_due(self, node: NodeView) -> bool:
        elapsed = node.seen_at - self._times[self._count - 1] if self._count else np.inf
        return bool(elapsed >= _SAMPLE_SECONDS or (elapsed > 0 and len(node.evidence) != self._faults))

    def fits(self, node: NodeView) -> bool:
        return (self.gpus, self.ports) == _names(node)

    def add(self, node: NodeView) -> None:
        if self._count == _SAMPLES:
            kept = np.r_[1 : _SAMPLES // 2 : 2, _SAMPLES // 2 : _SAMPLES]
            for array in (self._times, self._gpus, self._ports):
                array[: len(kept)] = array[kept]
            self._count = len(kept)
        at = self._count
        gpus = [[getattr(gpu, name) if gpu.is_up else None for name in GPU_FIELDS] for gpu in node.devices.gpus]
        ports = [[getattr(port, name) for name in PORT_FIELDS] for port in node.ports]
        counters = np.array(ports, float).reshape(self._counters.shape)
        rates = (counters - self._counters) / (node.seen_at - self._times[at - 1] if at else np.nan)
        self._times[at], self._gpus[at] = node.seen_at, np.array(gpus, float).reshape(self._gpus.shape[1:])
        self._ports[at] = np.where(rates >= 0, rates, np.nan)  # a counter falls when its exporter restarts
        self._count, self._counters, self._faults = at + 1, counters, len(node.evidence)

    def since(self, time: float) -> Readings:
        kept = slice(int(np.searchsorted(self._times[: self._count], time)), self._count)
        return Readings(self._times[kept], self._gpus[kept], self._ports[kept])


def _names(node: NodeView) -> tuple[list[str | None], list[str]]:
    return [gpu.uuid for gpu in node.devices.gpus], [port.name for port in node.ports]

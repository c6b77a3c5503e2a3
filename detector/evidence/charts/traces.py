"""Keeps the last minutes of every node's device readings, since nobody knows beforehand which will be the culprit."""

from dataclasses import dataclass
from operator import attrgetter
from typing import Final

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from stallwatch.devices.status import Devices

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


class PackedTrace(Struct, frozen=True, array_like=True):
    """A `Trace` as a share sends it to the leader."""

    gpus: list[str | None]
    ports: list[str]
    ages: list[float]
    rows: bytes
    counters: bytes


class Trace:
    """The recent readings of one node. When it is full, its older half is thinned, so it reaches far back cheaply."""

    def __init__(self, gpus: list[str | None], ports: list[str]) -> None:
        self.gpus, self.ports = gpus, ports
        self._ports_from = len(self.gpus) * len(GPU_FIELDS)
        self._times = np.zeros(_SAMPLES)
        # A row is the GPUs' readings, and the rise of the ports' counters. Those themselves need double precision.
        self._rows = np.zeros((_SAMPLES, self._ports_from + len(self.ports) * len(PORT_FIELDS)), np.float32)
        self._counters = np.full(self._rows.shape[1], np.nan)
        self._counters[: self._ports_from] = 0
        self._count = self._faults = 0
        self._added_at = float("-inf")

    @classmethod
    def continued(cls, trace: "Trace | None", devices: Devices, faults: int, seen_at: float) -> "Trace":
        """Return `trace` with these readings, or a new one if the node has other devices now.

        A row is added about once a second, and at once when the number of `faults` changes.
        """
        elapsed = seen_at - trace._added_at if trace else np.inf
        if trace and elapsed < _SAMPLE_SECONDS and (elapsed <= 0 or faults == trace._faults):
            return trace
        names = ([gpu.uuid for gpu in devices.gpus], [port.name for port in devices.ports])
        trace = trace if trace and (trace.gpus, trace.ports) == names else cls(*names)
        trace._add(devices, seen_at)
        trace._faults = faults
        return trace

    def packed(self, now: float) -> PackedTrace:
        ages, rows = now - self._times[: self._count], self._rows[: self._count].astype("<f4")
        return PackedTrace(self.gpus, self.ports, ages.tolist(), rows.tobytes(), self._counters.astype("<f8").tobytes())

    @classmethod
    def unpacked(cls, packed: PackedTrace, now: float) -> "Trace":
        trace, count = cls(packed.gpus, packed.ports), len(packed.ages)
        trace._times[:count] = now - np.array(packed.ages)
        trace._rows[:count] = np.frombuffer(packed.rows, "<f4").reshape(count, -1)
        trace._counters[:] = np.frombuffer(packed.counters, "<f8")
        trace._count, trace._added_at = count, now - packed.ages[-1]
        return trace

    def _add(self, devices: Devices, seen_at: float) -> None:
        if self._count == _SAMPLES:
            self._rows[1 : _SAMPLES // 2 : 2, self._ports_from :] += self._rows[: _SAMPLES // 2 : 2, self._ports_from :]
            self._rows[: len(_KEPT)], self._times[: len(_KEPT)] = self._rows[_KEPT], self._times[_KEPT]
            self._count = len(_KEPT)
        row: list[float | None] = []
        for gpu in devices.gpus:
            row += _of_gpu(gpu) if gpu.is_up else _UNREAD
        for port in devices.ports:
            row += _of_port(port)
        values = np.array(row, np.float64)
        self._rows[self._count], self._times[self._count] = values - self._counters, seen_at
        self._counters[self._ports_from :] = values[self._ports_from :]
        self._count, self._added_at = self._count + 1, seen_at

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

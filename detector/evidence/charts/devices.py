"""Draws the readings of the culprit's GPU and ports against those of its peers."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stallwatch.incident import Culprit, bare_uuid
from stallwatch.protocol.charts import Comparison, Series

from ...state.hardware import NodeView
from ...state.step_window import Matrix
from .series import series
from .traces import GPU_FIELDS, PORT_FIELDS, Readings, Trace

PEER_NODES = 32


class _Panel(NamedTuple):
    title: str
    unit: float = 1
    shows_zero: bool = True  # it is shown even when it is zero throughout


_PANELS = {
    "celsius": _Panel("Temperature, °C"),
    "sm_hertz": _Panel("SM clock, MHz", unit=1e6),
    "watts": _Panel("Power, W"),
    "moved": _Panel("Port traffic, Gb/s", unit=1e9 / 8),
    "errors": _Panel("Port errors per second"),
    "retransmissions": _Panel("Retransmissions per second"),
    "congestion": _Panel("Congestion events per second", shows_zero=False),
    "downs": _Panel("Link drops per second", shows_zero=False),
}
_STALE_SECONDS = 5.0

GpusByNode = Mapping[NodeView, set[str] | None]
"""The nodes to compare with, and the UUIDs of the GPUs to use on each. None means all of them."""


def draw_devices(
    culprit: Culprit | None,
    culprit_node: NodeView | None,
    peer_gpus: GpusByNode,
    traces: Mapping[str, Trace],
    since: float,
    opened_at: float,
) -> Comparison | None:
    """Return the panels of readings since `since`, with times relative to `opened_at`, or None if there are none."""
    nodes = [node for node in dict.fromkeys(filter(None, (culprit_node, *peer_gpus))) if node.name in traces][
        : PEER_NODES + 1
    ]
    readings = {node: traces[node.name].since(since) for node in nodes}
    if not (times := next((item.times for item in readings.values() if len(item.times)), np.zeros(0))).size:
        return None
    gpu = culprit_node.gpus.get(bare_uuid(culprit.gpu_uuid or "")) if culprit_node and culprit else None
    own_gpus, gpus = [], []
    own_ports: list[NDArray[np.float32]] = []
    ports: list[NDArray[np.float32]] = []
    for node, item in readings.items():
        trace, used, aligned = traces[node.name], peer_gpus.get(node), _at(times, item)
        for index, uuid in enumerate(trace.gpus):
            if node is culprit_node and gpu and uuid == gpu.uuid:
                own_gpus.append(aligned.gpus[:, index])
            elif used is None or uuid in used:
                gpus.append(aligned.gpus[:, index])
        for index, name in enumerate(trace.ports):
            is_own = node is culprit_node and culprit is not None and culprit.port in (None, name)
            (own_ports if is_own else ports).append(aligned.ports[:, index])
    shown = [
        *_panels(GPU_FIELDS, own_gpus, gpus, times - opened_at),
        *_panels(PORT_FIELDS, own_ports, ports, times - opened_at),
    ]
    parts = (
        (culprit_node.name, f"GPU {gpu.index}" if gpu else None, culprit.port and f"port {culprit.port}")
        if culprit_node and culprit
        else ()
    )
    is_stand_in = any(node.devices.is_stand_in for node in nodes)
    return Comparison(", ".join(filter(None, parts)), shown, is_stand_in) if shown else None


def _at(times: NDArray[np.float64], readings: Readings) -> Readings:
    """Return the nearest reading for each of `times`, or NaN where the node was silent around that time."""
    if not len(readings.times):
        gpus, ports = (np.full((len(times), *a.shape[1:]), np.nan, np.float32) for a in (readings.gpus, readings.ports))
        return Readings(times, gpus, ports)
    distances = np.abs(readings.times[np.newaxis] - times[:, np.newaxis])
    nearest = distances.argmin(axis=1)
    gpus, ports = readings.gpus[nearest], readings.ports[nearest]
    is_far = distances.min(axis=1) > np.maximum(np.diff(times, append=times[-1]), _STALE_SECONDS)
    gpus[is_far] = ports[is_far] = np.nan
    return Readings(times, gpus, ports)


def _panels(
    fields: tuple[str, ...],
    own: list[NDArray[np.float32]],
    peers: list[NDArray[np.float32]],
    seconds: NDArray[np.float64],
) -> list[Series]:
    panels = []
    for index, name in enumerate(fields):
        title, unit, shows_zero = _PANELS[name]
        mine, theirs = (_matrix(devices, index, len(seconds)) / unit for devices in (own, peers))
        everything = np.hstack([mine, theirs])
        if np.isfinite(everything).any() and (shows_zero or np.nanmax(everything) > 0):
            panels.append(series(title, seconds, np.nanmax(mine, axis=1) if own else None, theirs))
    return panels


def _matrix(devices: list[NDArray[np.float32]], field: int, length: int) -> Matrix:
    return np.array([device[:, field] for device in devices], np.float64).reshape(len(devices), length).T

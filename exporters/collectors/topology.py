"""Which RDMA adapters are nearest to each GPU, and which GPUs NVLink joins."""

import os
import threading
from pathlib import Path

from stallwatch.devices.node_health import NodeHealth
from stallwatch.devices.readings import GpuReading

from .base import Collector
from .sysfs import listed, read_text

DISTANCES = ("PIX", "PXB", "PHB", "NODE", "SYS")  # as `nvidia-smi topo -m` has them, the best first
_NVIDIA = "0x10de"
_DISPLAY_CLASS = "0x03"


class Topology(Collector):
    name = "topology"

    def __init__(self, health: NodeHealth, lock: threading.Lock, sysfs: Path) -> None:
        self.nearest: dict[str, tuple[str, list[str]]] = {}  # by GPU: the distance, and the adapters at it
        self.domains: dict[str, str] = {}
        self.gpus_on_bus: list[str] = []
        self._health = health
        self._lock = lock
        self._bus = str(sysfs / "bus/pci/devices")
        self._mapped: object = None

    def collect(self) -> None:
        with self._lock:
            gpus = {key: gpu.reading for key, gpu in self._health.gpus.items()}
            ports = [port.reading for port in self._health.ports.values()]
        self.domains = self.domains | _nvlink_domains(gpus)  # a GPU that stops answering keeps its place
        gpu_addresses = {key: gpu.pci_bus_id for key, gpu in gpus.items() if gpu.pci_bus_id}
        adapters = {port.device: port.pci_bus_id for port in ports if port.pci_bus_id and port.is_active}
        if self._mapped == (gpu_addresses, adapters):
            return
        self._mapped = (gpu_addresses, adapters)
        self.gpus_on_bus = [address for address in listed(self._bus) if self._is_gpu(f"{self._bus}/{address}")]
        nearest = {}
        for key, address in gpu_addresses.items():
            found = {name: rank for name, other in adapters.items() if (rank := self._distance(address, other)) >= 0}
            if found:
                best = min(found.values())
                nearest[key] = (DISTANCES[best], [name for name, rank in found.items() if rank == best])
        self.nearest = nearest

    def _is_gpu(self, folder: str) -> bool:
        is_passed_through = os.path.basename(os.path.realpath(f"{folder}/driver")) == "vfio-pci"
        is_nvidia = read_text(f"{folder}/vendor") == _NVIDIA
        return is_nvidia and read_text(f"{folder}/class").startswith(_DISPLAY_CLASS) and not is_passed_through

    def _distance(self, first: str, second: str) -> int:
        """An index into DISTANCES, or -1 if sysfs does not place both."""
        folders = [os.path.realpath(f"{self._bus}/{address}") for address in (first, second)]
        # From the host bridge down: pci0000:16, the root port, the ports of switches, the device.
        paths = [folder.partition("/devices/pci")[2].split("/") for folder in folders]
        if any(len(path) < 2 for path in paths):
            return -1
        shared = sum(upper == lower for upper, lower in zip(*paths, strict=False))
        if shared >= 2:
            return 0 if max(map(len, paths)) - shared <= 2 else 1
        if shared == 1:
            return 2
        return 3 if len({read_text(f"{folder}/numa_node") for folder in folders}) == 1 else 4


def _nvlink_domains(gpus: dict[str, GpuReading]) -> dict[str, str]:
    linked = {
        key: gpu for key, gpu in gpus.items() if any(up for n, up in gpu.values.items() if n.startswith("nvlink_up/"))
    }
    by_address = {(gpu.pci_bus_id or key)[-7:]: key for key, gpu in gpus.items()}
    islands: list[set[str]] = []
    for key, gpu in linked.items():
        # A far end that is no GPU of this node, or is not told, is a switch.
        island = {key, *(by_address.get(peer.lower()[-7:], "") for peer in gpu.nvlink_peers or [""])}
        joined = [other for other in islands if other & island]
        islands = [*(other for other in islands if other not in joined), island.union(*joined)]
    local = {key: f"@{min(gpus[k].index for k in island if k)}" for island in islands for key in island}
    return {key: gpu.fabric or local[key] for key, gpu in linked.items()}

"""NVML's return codes, by what they mean for us. The process that calls NVML imports this, so it imports nothing."""

from typing import Final

UNINITIALIZED: Final = 1
NOT_FOUND: Final = 6
TIMEOUT: Final = 10
LIBRARY_NOT_FOUND: Final = 12
UNKNOWN: Final = 999

FORBIDDEN: Final = frozenset((4, 17))  # by permissions or a cgroup: the deployment's fault, not the GPU's
DRIVER_GONE: Final = frozenset((UNINITIALIZED, 9, 18))

GPU_FAULTS: Final = {
    8: ("xid", "has too little power"),
    11: ("pcie", "has a broken interrupt"),
    15: ("gpu_lost", "has fallen off the bus"),
    16: ("xid", "needs a reset"),
}

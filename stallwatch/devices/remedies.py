"""What to do about each fault. A command holds only a checked PCI address, so no foreign text reaches a shell."""

from typing import Final

from .status import Symptom

_RESET: Final = "Once it is idle, stop the exporter and reset the GPU: nvidia-smi --gpu-reset{gpu}"
_CABLE: Final = "Check the cable, its two transceivers and the switch's port; `ibstat` and `mlxlink` show the link."

_BY_CAUSE: Final = {
    "thermal": "Check the fans, the airflow and the heat sink: nvidia-smi -q -d TEMPERATURE,PERFORMANCE{gpu}",
    "power_brake": "Check the power supplies and their feed; the brake may stay on until the node is power-cycled.",
    "ecc": f"If the errors come back after a reset, have the GPU replaced. {_RESET}",
    "row_remap": f"A pending remap needs only a reset; a failed one, a new GPU. {_RESET}",
    "xid": f"Keep the output of nvidia-bug-report.sh. {_RESET}",
    "gpu_lost": "Reboot the node. If the GPU goes again, have it reseated or replaced.",
    "driver_hung": "Reboot the node. This is often the driver and not the GPU: compare its version with other nodes'.",
    "nvlink": "Check Fabric Manager's log, reset the GPUs or reboot, and look again: nvidia-smi nvlink --status{gpu}",
    "pcie": "Have the GPU and its riser reseated: nvidia-smi -q{gpu}",
    "link_down": _CABLE,
    "link_flap": _CABLE,
    "link_errors": _CABLE,
    "link_degraded": _CABLE,
    "congestion": "Ask the network's team about routing and congestion control on this path.",
}


def remedy(symptom: Symptom) -> str:
    gpu = f" -i {symptom.pci_bus_id}" if symptom.pci_bus_id and not symptom.port else ""
    return _BY_CAUSE.get(symptom.cause, "Have the node checked.").format(gpu=gpu)

"""One line of the doctor's answer."""

from typing import Literal

from msgspec import Struct

from stallwatch.devices.remedies import remedy
from stallwatch.devices.status import Grade, Symptom

Area = Literal["gpus", "ports", "kernel_log", "topology", "nccl", "permissions"]
Status = Literal["fault", "warning", "blind", "note", "ok"]


class Check(Struct, frozen=True):
    area: Area
    status: Status
    message: str
    fix: str | None = None
    cause: str | None = None
    gpu_uuid: str | None = None
    pci_bus_id: str | None = None
    port: str | None = None


def of_symptom(area: Area, symptom: Symptom) -> Check:
    status: Status = "fault" if symptom.grade >= Grade.SERIOUS else "warning" if symptom.grade else "note"
    message = f"{symptom.device or 'the node'} {symptom.phrase}" + (f": {symptom.detail}" if symptom.detail else "")
    fix = remedy(symptom) if symptom.grade else None
    return Check(area, status, message, fix, symptom.cause, symptom.gpu_uuid, symptom.pci_bus_id, symptom.port)

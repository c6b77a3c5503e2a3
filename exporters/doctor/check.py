"""One line of the doctor's answer."""

from typing import Literal

from msgspec import Struct

from stallwatch.devices.remedies import remedy
from stallwatch.devices.status import Grade, Symptom

Area = Literal["gpus", "ports", "kernel_log", "topology", "nccl", "permissions"]
Status = Literal["fault", "warning", "blind", "note", "ok"]


class Check(Struct, frozen=True):
    area: Area
    """What was checked."""
    status: Status
    """`blind` means that Stallwatch cannot see this here."""
    message: str
    """What was found."""
    fix: str | None = None
    """How to mend it."""
    cause: str | None = None
    """As in an incident."""
    gpu_uuid: str | None = None
    """As in a culprit."""
    pci_bus_id: str | None = None
    """As in a culprit."""
    port: str | None = None
    """As in a culprit."""


def of_symptom(area: Area, symptom: Symptom) -> Check:
    status: Status = "fault" if symptom.grade >= Grade.SERIOUS else "warning" if symptom.grade else "note"
    message = f"{symptom.device or 'the node'} {symptom.phrase}" + (f": {symptom.detail}" if symptom.detail else "")
    fix = remedy(symptom) if symptom.grade else None
    return Check(area, status, message, fix, symptom.cause, symptom.gpu_uuid, symptom.pci_bus_id, symptom.port)

"""The part of a batch that describes a node's devices."""

from enum import IntEnum
from typing import Annotated, Final

from msgspec import Meta, Struct

from stallwatch.protocol.fields import Amount, Count, Name, PciBusId, Seconds, Text

MAX_DEVICES: Final = 256
MAX_FAULTS: Final = 128


class Grade(IntEnum):
    """How serious a symptom is."""

    NOTE = 0  # evidence only, never an incident of its own
    WARNING = 1  # an incident of severity `info`
    SERIOUS = 2  # needs attention, and is no reason to evict
    IMPAIRED = 3  # a reason to evict when a job suffers from it
    FATAL = 4  # a reason to evict, with or without a job


class Symptom(Struct, frozen=True, omit_defaults=True):
    """What is wrong, and with which device. One that names no GPU and no port is the node's."""

    cause: Name
    grade: Grade
    phrase: Text  # follows the device's name, as in "is overheating"
    detail: Text = ""
    gpu_uuid: Name | None = None
    gpu_index: Count | None = None
    pci_bus_id: PciBusId | None = None
    port: Name | None = None
    pid: Count | None = None
    xid: Count | None = None

    @property
    def device(self) -> str:
        """The device's name for messages, such as `GPU 3` or `port mlx5_1:1`, or empty for the node."""
        if self.port:
            return f"port {self.port}"
        gpu = self.gpu_index if self.gpu_index is not None else self.pci_bus_id
        return "" if gpu is None else f"GPU {gpu}"


class Fault(Struct, frozen=True, omit_defaults=True):
    """A confirmed symptom, with how long ago it began and how often it was seen."""

    symptom: Symptom
    age: Seconds
    last_age: Seconds = 0.0  # since it was last seen
    times: Count = 1
    is_event: bool = False  # a one-time event such as an Xid, and not a state that the device keeps showing
    from_start: bool = False  # it was there at the first sample, so its age is only a lower bound


class GpuStatus(Struct, frozen=True, array_like=True, gc=False):
    """One GPU's identity and latest measurements. It is sent as an array, so new fields go last."""

    index: Count
    uuid: Name | None
    pci_bus_id: PciBusId | None
    is_up: bool
    celsius: Amount | None = None
    sm_hertz: Amount | None = None
    watts: Amount | None = None
    limit_watts: Amount | None = None
    joules: Amount | None = None  # since the driver was loaded, so a fall shows a reset
    utilisation: Amount | None = None
    is_idle: bool = False
    processes: Count = 0
    resting_seconds: Seconds | None = None  # at low power since its processes last worked; None if they never did
    nvlink_domain: Name | None = None  # the same for GPUs that NVLink joins; one that starts with "@" is node-local
    nics: list[Name] = []  # the nearest RDMA devices
    slices: list[Name] = []  # the UUIDs of its MIG devices


class PortStatus(Struct, frozen=True, array_like=True, gc=False):
    """One RDMA port's identity, state and totals. It is sent as an array, so new fields go last."""

    name: Name  # as mlx5_1:1
    pci_bus_id: PciBusId | None
    model: Text
    link_layer: Text
    is_active: bool
    rate: Amount | None = None  # bytes a second
    moved: Amount | None = None  # bytes both ways since the exporter began; None if that cannot be read
    quiet_seconds: Seconds | None = None  # since it last carried real traffic; None if it never did
    errors: Amount | None = None  # these four are sums of counters, for the explorer; None if it has no such counter
    retransmissions: Amount | None = None
    congestion: Amount | None = None
    downs: Amount | None = None


class Devices(Struct, frozen=True, omit_defaults=True):
    """A node's GPUs, ports and faults, and what could not be monitored there."""

    gpus: Annotated[list[GpuStatus], Meta(max_length=MAX_DEVICES)] = []
    ports: Annotated[list[PortStatus], Meta(max_length=MAX_DEVICES)] = []
    faults: Annotated[list[Fault], Meta(max_length=MAX_FAULTS)] = []
    blind_spots: list[Text] = []
    boot: Text = ""
    is_site: bool = False  # the exporter is the node's service, and not part of one `run`
    is_stand_in: bool = False  # the readings are made up, for a demo
    from_files: bool = False  # then a fault's age shows only whether it may be related to the job's failure
    is_starting: bool = False  # faults from before the exporter began may not be listed yet

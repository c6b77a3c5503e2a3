"""The stored form of what the analysis saw at one moment.

Exports hold this, so a field is only ever added, with a default. Times are on the clock of the detector that took it.
"""

from typing import Annotated, Any, Final

from msgspec import Meta, Struct

from stallwatch.devices.status import Devices, Symptom
from stallwatch.incident import Incident
from stallwatch.protocol.batch import Activity, Network, RankReport, Stack, StepSummary
from stallwatch.protocol.charts import IncidentCharts
from stallwatch.protocol.fields import Count, Name, Rank, Size

from ..state.job import PeersRecord
from ..state.log_evidence import LogEvidence
from ..state.replicas import ReplicaDifference

EXPORT_FORMAT: Final = "stallwatch-export"
EXPORT_VERSION: Final = 1


class RankRecord(Struct, frozen=True, omit_defaults=True, gc=False):
    """The stored form of a `RankView`, with the counts of its steps and calls."""

    report: RankReport
    seen_at: float
    activity: Activity | None = None  # as it was before the rank ended, if that differs
    in_phase_at: float | None = None
    advanced_at: dict[str, float] = {}
    stacks: list[Stack] = []
    samples: list[tuple[float, dict[str, Count]]] = []
    last_step: StepSummary | None = None
    group_titles: dict[str, str] = {}
    elements: dict[str, int] = {}
    steps: Count = 0
    calls: list[tuple[str, str, int, int]] = []  # channel, operation, group size, and in how many steps


class AlikeRecord(Struct, frozen=True, gc=False):
    """Ranks for which one report has stood in a summary. Each list has an entry for each of them."""

    report: RankReport
    ranks: list[Rank]
    nodes: list[Name | None]
    gpu_uuids: list[Name | None]
    seen_at: list[float]
    reached: list[bytes]  # as MessagePack
    networks: list[Network | None]


class StepsRecord(Struct, frozen=True, omit_defaults=True):
    """The stored form of a `StepWindow`."""

    rows: list[Count]
    values: dict[str, bytes]  # by field: little-endian float32, a row for each step and a column for each rank
    transfers: list[dict[str, float | None]]
    ranks: list[Rank] | None = None  # of the columns, unless all ranks have one


class FileOriginRecord(Struct, frozen=True):
    """The stored form of a `FileOrigin`. The fields of both are in the same order."""

    blind_spots: list[str]
    may_be_moving: bool
    had_finished: bool
    unnumbered: Rank | None
    logs: LogEvidence = LogEvidence()


class JobRecord(Struct, frozen=True, omit_defaults=True):
    """The stored form of a `JobState`."""

    name: str
    world_size: Size
    ranks: Annotated[list[RankRecord], Meta(min_length=1)]
    normal_gap: float = 0.0
    stepped_at: float = 0.0
    device_timed: bool = False
    recent: StepsRecord | None = None  # these two only for slowness
    baseline: StepsRecord | None = None
    survived: list[tuple[str | None, float]] = []
    resumed_at: float | None = None
    start_up_seconds: float = 0.0
    is_closed: bool = False
    hindsight: FileOriginRecord | None = None  # `JobState.origin`
    differences: list[ReplicaDifference] = []
    is_silence_explained: bool = False
    alike: list[AlikeRecord] = []  # further ranks
    peers: PeersRecord | None = None
    is_reconnecting: bool = False


class FaultRecord(Struct, frozen=True):
    """The stored form of a `DeviceFault`. The fields of both are in the same order, after the node."""

    symptom: Symptom
    began_at: float
    last_at: float
    known_at: float
    times: Count
    is_event: bool
    from_start: bool


class NodeRecord(Struct, frozen=True):
    """The stored form of a `NodeView`."""

    name: Name
    devices: Devices
    faults: list[FaultRecord]
    seen_at: float | None  # None once all its exporters have gone


class AnalyzerMemory(Struct, frozen=True, omit_defaults=True):
    """What the detector remembered of the job from earlier ticks."""

    onsets: list[tuple[str, list[Rank], float, float]] = []  # of slowness: kind, ranks, began, last found
    traffic: list[tuple[Rank, tuple[float, float, float, float, float]]] = []  # the first totals of each node
    failures: Count = 0  # earlier attempts in a row that failed at this step


class Snapshot(Struct, frozen=True):
    """The jobs, nodes and settings from which one verdict was reached."""

    now: float
    subject: JobRecord | None  # None for an incident that is about devices alone
    other_jobs: list[JobRecord]
    nodes: list[NodeRecord]
    memory: AnalyzerMemory
    settings: dict[str, Any]  # those that bear on a verdict


class Export(Struct, frozen=True):
    """The file that `stallwatch export` writes: an incident, its charts and its snapshot."""

    format: str
    version: int
    written_by: str
    is_redacted: bool
    incident: Incident
    exhibit: IncidentCharts  # the format fixes this name
    snapshot: Snapshot

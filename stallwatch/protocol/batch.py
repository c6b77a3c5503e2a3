"""The batches that exporters send to the detector, as MessagePack.

Clocks differ between nodes, so no message holds a time: `age` is seconds before the batch was taken. A detector holds
millions of messages and they form no cycles, so the common ones set `gc=False`. A "ring" is the record buffer of one
rank's process, and its name identifies that process.
"""

import signal
from typing import Annotated, Final, Literal

from msgspec import Meta, Struct, field

from stallwatch.devices.nccl_log import NcclLogSummary
from stallwatch.devices.status import Devices
from stallwatch.protocol.fields import MAX_RANKS, Count, Name, PciBusId, Rank, Seconds, Size, Text
from stallwatch.protocol.numerics import Fingerprint, Numerics
from stallwatch.protocol.progress import MemoryGrowth, RankProgress
from stallwatch.protocol.traces import RankTrace
from stallwatch.ring import Lane

BATCH_VERSION: Final = 1
BATCH_LIMIT_BYTES: Final = 8 << 20
BATCH_SECONDS: Final = 0.5
SLOWEST_BATCH_SECONDS: Final = 3.0
"""The longest interval between batches that a detector may ask for. Orders travel in replies, and ranks wait only 5 s
for each other to receive one."""

DELAY_HEADER: Final = "Stallwatch-Delay"
"""Holds the seconds that a batch waited in the exporter's buffer."""

STANDBY_HEADER: Final = "Stallwatch-Standby"
"""Marks the response of a detector that is not the leader."""

MAX_RINGS: Final = 1024  # on one node
MAX_STEPS_PER_REPORT: Final = 256
MAX_PEERS: Final = 64
SOME_COLLECTIVE: Final = "a collective"  # the name of an operation whose kind a file does not give
GPU_ERROR: Final = "AcceleratorError"  # the exception type that torch raises for a CUDA error
LOGGED: Final = "logged"  # in place of the type of an exception, for an error that is only a line of a log
ASKED_TO_STOP: Final = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

Names = Annotated[list[Name], Meta(max_length=MAX_PEERS)]
SavedSteps = Annotated[list[Count], Meta(max_length=32)]  # of a job's latest checkpoints
NcclSettings = Annotated[dict[Name, Text], Meta(max_length=16)]


class SchedulerIdentity(Struct, frozen=True, omit_defaults=True, gc=False):
    """How the scheduler identifies a rank's job. The rank reports it, so a back end verifies it before acting."""

    slurm_job: Text = ""
    slurm_restarts: Count = 0
    restarts: Text = ""  # its launchers' restart counts: they change on a restart, but not for a sweep's next run
    host: Text = ""  # in a pod, the pod's host name
    namespace: Text = ""
    user: Text = ""  # not from the rank: the ring's owner, or the name in the token
    slurm_sluid: Text = ""  # not from the rank: its cgroup's name, where Slurm puts no job id in that


class Identity(Struct, frozen=True, omit_defaults=True, gc=False):
    """Which rank of which job a process is, and where it runs."""

    job: Name
    rank: Rank
    world_size: Size
    node: Name | None = None
    launch: Text = ""  # the rendezvous port: it separates launches that share a job's name
    job_is_local: bool = False  # `job` holds a loopback address, so it is unique only with the node's name
    gpu_uuid: Name | None = None
    gpu_model: Name | None = None
    torch_version: Text = ""
    labels: dict[Name, Text] = {}
    seat: SchedulerIdentity | None = None
    pci_bus_id: PciBusId | None = None  # of its GPU; logs name a GPU only by its address
    stage: Count | None = None  # its pipeline stage, where a file gives it
    name: Text = ""  # the job as people know it
    rendezvous: Text = ""  # the rendezvous host, unless that is loopback

    def __post_init__(self) -> None:
        if self.rank >= self.world_size:
            raise ValueError(f"rank {self.rank} is outside a world of {self.world_size}")


class Group(Struct, frozen=True, gc=False):
    """A process group. Its members are the union of `ranges`, each a start, a stop and a step."""

    key: Name  # the same on every member
    title: Text  # its name for people
    ranges: Annotated[list[tuple[Rank, Size, Size]], Meta(min_length=1)]
    timeout_seconds: Seconds | None = None

    def __post_init__(self) -> None:
        if not 0 < self.size <= MAX_RANKS:
            raise ValueError(f"a group must have 1 to {MAX_RANKS} members")

    @property
    def size(self) -> int:
        return sum(len(range(*part)) for part in self.ranges)

    @property
    def members(self) -> list[int]:
        return [rank for part in self.ranges for rank in range(*part)]


class Operation(Struct, frozen=True, omit_defaults=True, gc=False):
    """One collective, send or receive that a rank has issued."""

    group: Name  # the group's key
    lane: Annotated[str, Meta(pattern=r"^(all|make|destroy|any|(to|from)[0-9]{1,6})\Z")]  # a `ring.Lane`
    seq: Count  # its number within its channel
    name: Text
    age: Seconds  # since it was issued
    size: Count = 0
    dtype: Text = ""
    step: Count = 0
    location: Text | None = None  # the line of the user's code that issued it
    state: Literal["pending", "finished", "failed"] = "pending"
    side_thread: bool = False  # issued by a thread other than the training thread

    @property
    def channel(self) -> str:
        return channel_key(self.group, self.lane)

    @property
    def peer(self) -> int | None:
        """The rank at the other end of a send or a receive, or None."""
        if self.lane == Lane.COLLECTIVES:
            return None
        number = self.lane.removeprefix(Lane.SEND).removeprefix(Lane.RECEIVE)
        return int(number) if number.isdigit() else None


def channel_key(group: str, lane: str) -> str:
    """Return the name of a channel: one lane of one group, within which operations are numbered."""
    return f"{group}/{lane}"


class Wait(Struct, frozen=True, gc=False):
    """The operations that a rank is blocked on, and for how long."""

    operations: Annotated[list[Operation], Meta(min_length=1)]  # several for a coalesced batch
    age: Seconds
    is_inexact: bool = False  # the step is not timed on the GPU, which may be in an earlier or a later kernel


class Frontier(Struct, frozen=True, omit_defaults=True, gc=False):
    """A rank's position in each channel. All but `reached` is sent only once the rank has paused or ended."""

    reached: dict[Name, Count] = {}  # the last `seq` by channel; on CUDA, the last that the GPU has reached
    wait: Wait | None = None
    failed: Wait | None = None  # the wait that raised, and how long it had lasted
    failed_age: Seconds = 0.0  # since `failed` raised
    recent: list[Operation] = []  # its latest operations
    groups: dict[Name, Group] = {}  # by key: those that the operations above name
    device_behind: bool = False  # the GPU has not finished what the host has queued
    device_answers: bool | None = None  # whether a probe on another CUDA stream ran; None if there was no probe

    def __post_init__(self) -> None:
        waited = [op for wait in (self.wait, self.failed) if wait for op in wait.operations]
        for operation in (*waited, *self.recent):
            if operation.group not in self.groups:
                raise ValueError(f"an operation names the undefined group {operation.group!r}")


class Phase(Struct, frozen=True):
    """A `phase(...)` block of the user's script that a rank is in."""

    name: Text
    age: Seconds
    timeout_seconds: Seconds


class ExceptionInfo(Struct, frozen=True):
    """An exception that a rank raised."""

    type: Text
    message: Text
    location: Text | None = None
    uncaught: bool = True  # if false, it was only propagating when the rank destroyed its groups
    origin: "ExceptionInfo | None" = None  # the first exception in its chain


class Activity(Struct, frozen=True, omit_defaults=True, gc=False):
    """What a rank is doing, and how long ago it last made progress."""

    step: Count = 0
    starting_up: bool = False
    start_up_gap: Seconds = 0.0  # the longest pause before its first step, as an estimate of a normal pause
    idle_seconds: Seconds = 0.0  # since it last communicated or stepped
    quiet_seconds: Seconds = 0.0  # since any sign of work
    last_sign: Text = ""  # what that sign was
    pulse_age: Seconds = 0.0  # since its heartbeat thread last ran; it grows while the GIL is held
    inside: Literal["loader", "gc", "compile"] | None = None
    phase: Phase | None = None
    location: Text | None = None  # the line of the user's code that it is in
    stopped_seconds: Seconds | None = None  # how long a signal or a debugger has kept its process stopped
    child_stopped_seconds: Seconds | None = None  # the same for a child, such as a loader's worker
    handling: ExceptionInfo | None = None  # the exception that was propagating when it last destroyed a group
    host_quiet_seconds: Seconds = 0.0  # like `quiet_seconds`, but the GPU running queued kernels is no sign of work


class ExitInfo(Struct, frozen=True, omit_defaults=True):
    """How a rank ended: it has raised, is exiting, or is gone."""

    age: Seconds  # since the first of these three
    gone_age: Seconds | None = None  # since its process disappeared
    exit_code: Annotated[int, Meta(ge=0, le=255)] | None = None
    signal: Annotated[int, Meta(ge=1, le=127)] | None = None
    raised: ExceptionInfo | None = None
    oom_killed: bool = False
    cancelled: bool = False  # the user had asked the job to end


class Transfer(Struct, frozen=True, array_like=True, gc=False):
    """A summary of one step's operations that have the same channel, name and size."""

    channel: Name
    name: Text
    size: Count
    group_size: Size
    count: Count
    last_seq: Count
    shortest_seconds: Seconds | None  # the shortest is the best measure: longer ones include waiting for a late rank


class StepSummary(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """Where one rank's time went in one step."""

    number: Count
    source: Count  # what marked the step: a `ring.StepSource`
    seconds: Seconds
    blocked: Seconds  # waiting in collectives, sends and receives
    loader: Seconds = 0.0
    gc: Seconds = 0.0
    cpu_queue: Seconds = 0.0  # the training thread could run and had no CPU
    cpu_queue_own: Seconds = 0.0  # the part of `cpu_queue` outside waits
    background: Seconds = 0.0  # CPU time of the rank's other Python threads
    longest_gap: Seconds = 0.0  # its longest pause
    input_size: Count = 0
    backward_passes: Count = 0
    device_timed: bool = False  # the times were measured on the GPU, not on the host
    transfers: list[Transfer] = []
    starved: Seconds = 0.0  # the GPU was idle, with nothing queued; estimated from samples


class StepBlock(Struct, frozen=True, array_like=True, gc=False):
    """Consecutive steps with the same operations, packed by `step_blocks.py` so that they are cheap to decode."""

    calls: bytes  # `Calls` as MessagePack, so that the detector can recognise known ones without decoding
    source: Count
    device_timed: bool
    numbers: Annotated[list[Count], Meta(min_length=1, max_length=MAX_STEPS_PER_REPORT)]  # ascending
    seconds: list[Seconds]
    positions: list[list[Count]]  # for each channel of collectives, its last sequence number in each step
    measures: bytes  # for each step, its `MEASURES`
    shortest: bytes  # for each step, each call's shortest duration, or NaN
    starved: list[Seconds] = []  # empty if it is 0 in all steps


class StepTable(Struct, frozen=True, array_like=True, gc=False):
    """The `StepBlock`s of several ranks, joined so that the detector reads all their steps at once.

    The three lists have an entry for each block, and the bytes have the numbers of each step in turn.
    """

    source: Count
    device_timed: bool
    ranks: Annotated[list[Rank], Meta(min_length=1)]
    calls: list[bytes]
    counts: list[Annotated[int, Meta(ge=1, le=MAX_STEPS_PER_REPORT)]]  # of steps
    numbers: bytes
    seconds: bytes  # the step's length, and the time that its GPU was starved
    positions: bytes
    measures: bytes
    shortest: bytes


class Frame(Struct, frozen=True, array_like=True):
    """One frame of a Python stack."""

    file: Text
    line: Count
    function: Text
    is_users: bool  # it is in the user's own code, not in a library


class Stack(Struct, frozen=True):
    """The Python stack of one of a rank's threads or child processes."""

    thread: Text
    frames: list[Frame]  # innermost first
    role: Literal["training", "thread", "child"] = "thread"


class Network(Struct, frozen=True, omit_defaults=True):
    """The IP traffic and reachability of one job on one node."""

    ip_bytes: Count = 0  # both ways, on every interface of the ranks' network, since they were first seen
    ipoib_bytes: Count = 0  # the part of that which crossed InfiniBand ports
    addresses: Names = []  # the node's ends of the job's connections
    reachable: Names = []  # peers' addresses; this and `unreachable` are set only while the job is stalled
    unreachable: Names = []
    interfaces: Names = []  # only if NCCL_SOCKET_IFNAME is set


class CheckpointStatus(Struct, frozen=True, omit_defaults=True, gc=False):
    """The checkpoint state of a rank that can be asked to save."""

    by_signal: bool = False  # it saves on `run --checkpoint-signal`, and the other fields are unknown
    step: Count | None = None
    saved_step: Count | None = None
    saved_age: Seconds | None = None
    save_seconds: Seconds | None = None  # how long a save takes
    problem: Text = ""  # why the last save failed, if it did
    request: Count = 0  # the number of the last request to save
    stage: Text = ""  # how far that request has come: a `ring.Stage`
    reason: Text = ""  # why it was abandoned or failed
    counts_from_start: bool = False  # `step` counts from the start of training, not of this attempt
    has_diverged: bool = False  # the `problem` is that the state is not finite, or that replicas differ
    asks: Count = 0  # a `ring.Verb`, if the rank has begun `request` by itself and the other ranks need it too
    signalled_age: Seconds | None = None  # since SIGTERM
    stop_cause: Text = ""  # why it got that signal, as far as `run` knows
    rescue: Text = ""  # a `ring.RescueStage`
    rescue_seconds: Seconds = 0.0  # that the rescue has taken so far
    rescued_from: Text = ""  # the ranks whose state is in `saved_step`
    rescue_problem: Text = ""  # why the rescue is off, or has failed
    redone_steps: Count = 0  # after the rescue
    saved_steps: SavedSteps = []  # only on rank 0
    is_distrusted: bool = False  # it knows that its parameters differ from its replicas'


class RankReport(Struct, frozen=True, omit_defaults=True, gc=False):
    """All that an exporter reports about one rank in one batch."""

    ring: Name  # identifies this process as this rank; a restarted rank has a new one
    identity: Identity
    age: Seconds  # since the rank started
    pid: Count | None = None
    frontier: Frontier = field(default_factory=Frontier)
    activity: Activity = field(default_factory=Activity)
    ending: ExitInfo | None = None
    steps: Annotated[list[StepSummary], Meta(max_length=MAX_STEPS_PER_REPORT)] = []
    # How often the training thread was seen at each line outside waits; "" is anywhere else.
    samples: dict[Text, Count] = {}
    stacks: list[Stack] = []  # only in answer to a request
    blind_spots: list[Text] = []
    asked_to_stop: bool = False  # `run` has begun to end the job
    recording: bool = True  # false once its hooks have turned themselves off
    nccl_settings: NcclSettings = {}
    nccl_log: NcclLogSummary | None = None
    network: Network | None = None  # only on the job's first rank of each node
    group_titles: dict[Name, Text] = {}  # of the groups in its steps; sent now and then
    saver: CheckpointStatus | None = None
    runs: Annotated[list[StepBlock], Meta(max_length=MAX_STEPS_PER_REPORT)] = []  # replaces `steps` in a compact report
    packed_samples: bytes = b""  # replaces `samples` in a compact report; decoded only for a suspect
    gpu_error: Text = ""  # the sticky error that CUDA has returned to the hooks
    comm_error: Text = ""  # the title of a group on whose communicator NCCL has reported an error
    numerics: Numerics | None = None  # None until its first check, and if the checks are off
    fingerprints: Annotated[list[Fingerprint], Meta(max_length=MAX_STEPS_PER_REPORT)] = []
    progress: RankProgress | None = None
    memory_growth: Annotated[list[MemoryGrowth], Meta(max_length=2)] = []

    def had_gone_before(self, age: float) -> bool:
        """Return whether this rank had trained and gone before a ring of this age was made.

        That ring is then of a later attempt, since no rank trains before all have started.
        """
        gone_age = self.ending.gone_age if self.ending else None
        return gone_age is not None and gone_age > age and not self.activity.starting_up


class SteadyRanks(Struct, frozen=True, array_like=True, gc=False):
    """The reports of one job's ranks that train on with nothing else to report, as `steady.py` packs them."""

    fixed: bytes  # the same as in the last batch, while nothing happens
    moving: bytes
    tables: Annotated[list[StepTable], Meta(max_length=MAX_STEPS_PER_REPORT)]
    samples: bytes
    fingerprints: dict[Rank, Annotated[list[Fingerprint], Meta(max_length=MAX_STEPS_PER_REPORT)]]


class RankAnswer(Struct, frozen=True, omit_defaults=True, gc=False):
    """What one rank's exporter answers to a `Question`. With nothing in it, the rank has not answered."""

    question: Count  # its number, or 0 for the trace of a rank that has failed, which is sent unasked
    ring: Name
    stacks: bytes = b""  # a list of `Stack` as MessagePack, so that equal ones are decoded once
    is_from_outside: bool = False  # the rank did not answer, and py-spy has read its stacks
    trace: RankTrace | None = None


class Batch(Struct, frozen=True):
    """One message from an exporter: its node's ranks and devices at one moment."""

    version: int
    exporter: Name  # the node's name, or the id of one `run`
    node: Name
    life: Name  # changes when the exporter restarts
    number: Count  # counts up within one `life`
    ranks: Annotated[list[RankReport], Meta(max_length=MAX_RINGS)]
    blind_spots: list[Text] = []
    last: bool = False  # its `run` has ended, so no more batches are expected
    devices: Devices | None = None
    was_suspended: bool = False  # a `run`'s exporter was just frozen, as it is when its job is suspended
    answers: Annotated[list[RankAnswer], Meta(max_length=MAX_RINGS)] = []
    steady: Annotated[list[SteadyRanks], Meta(max_length=MAX_RINGS)] = []  # further ranks, in a compact batch


def run_of(exporter: str) -> str:
    """Return the `run` that an exporter belongs to: `run-ID` for `run-ID-0`. Any other name is returned as it is."""
    return "-".join(exporter.split("-", 2)[:2]) if exporter.startswith("run-") else exporter

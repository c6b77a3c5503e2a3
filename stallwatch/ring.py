"""The layout of a ring: the shared-memory file in which one rank records what it does.

    header | order | pulse | progress | loss | saver | stacks | records (circular) | notes (JSON lines, appended)

Every part but the notes ends in a CRC, so a reader needs no lock and no memory ordering.
The order is the one part that the exporter writes.
This module runs inside training processes: standard library only, Python 3.10.
"""

import os
import signal
import struct
import zlib
from typing import Final, NamedTuple

VERSION: Final = 2
READABLE_VERSIONS: Final = (1, 2)
"""A job keeps the hooks with which it began. Version 2 only adds flags, which an older exporter would misread."""

MAGIC: Final = b"STALLWCH"

DEFAULT_DIRECTORY: Final = "/dev/shm"
DIRECTORY_VARIABLE: Final = "STALLWATCH_RING_DIR"
PREFIX: Final = "stallwatch-"
SUFFIX: Final = ".ring"
TASK_PREFIX: Final = "task-"
"""Of the subfolders in which the tasks of a `run` have their rings."""

CANCELLED_FILE: Final = "cancelled"
"""A link that `run` makes beside the rings when the job is ended on purpose. Its target is the time.

If the job is started again, a colon and that time follow: the link does not concern younger rings.
"""

RESTARTS_VARIABLE: Final = "STALLWATCH_RESTART_COUNT"
"""How often `run` has started the job again."""

MOVED_STATUS: Final = 75
"""EX_TEMPFAIL: the job was stopped so that it can go on elsewhere."""

SAMPLE_SECONDS: Final = 0.05
"""The mean time between two samples of a rank's side thread."""

STALE_SECONDS: Final = 60.0
"""A dead rank's ring that nobody read for this long is litter."""

CRC: Final = struct.Struct("<I")
HEADER: Final = struct.Struct("<8sIId")  # magic, version, capacity in records, time of creation
ORDER: Final = struct.Struct("<QId")
PULSE: Final = struct.Struct("<ddII")
PROGRESS: Final = struct.Struct("<Q")  # steps done, as the job's checkpoints count them
LOSS: Final = struct.Struct("<d")
STACKS_HEAD: Final = struct.Struct("<dI")  # time, length of the JSON that follows
RECORD_BODY: Final = struct.Struct("<QddQQIHHIIBB2x")
OPERATION_FIELDS: Final = struct.Struct("<QQIHHI")  # from `seq` to `site`, which an operation's records share
OPERATION_BODY: Final = struct.Struct(f"<Qdd{OPERATION_FIELDS.size}sIBB2x")  # RECORD_BODY, given those packed
RECORD: Final = struct.Struct(RECORD_BODY.format + "4x")

ORDER_OFFSET: Final = 32
PULSE_OFFSET: Final = 64
PROGRESS_OFFSET: Final = 96
LOSS_OFFSET: Final = 112
SAVER_OFFSET: Final = 128
STACKS_OFFSET: Final = 4096
SAVER_ROOM: Final = STACKS_OFFSET - SAVER_OFFSET - CRC.size  # JSON, padded with spaces
RECORDS_OFFSET: Final = 65536
STACKS_ROOM: Final = RECORDS_OFFSET - STACKS_OFFSET - STACKS_HEAD.size - CRC.size
CAPACITY: Final = 32768
NOTES_LIMIT_BYTES: Final = 8 << 20


class Kind:
    """What a record says. Plain integers, because an enum lookup would show in the cost of a collective."""

    ISSUE: Final = 1  # about to call an operation; the thread is inside the call until RETURN or DONE
    RETURN: Final = 2  # the call returned and the operation goes on
    WAIT: Final = 3
    DONE: Final = 4  # a call or a wait ended because the operation finished
    FAIL: Final = 5  # ... or because it raised
    SEEN_DONE: Final = 6  # found finished, some time after it did
    COUNT: Final = 7  # `seq` operations of `channel` so far; repeated so that a reader can join late
    BEGIN: Final = 8  # of the Span in `op`
    END: Final = 9  # `value` is its length; for a SCOPE, `size` is 1 if its operations finished
    STEP: Final = 10  # `op` is the StepSource; `size` the input's elements; `seq` the backward passes
    USAGE: Final = 11  # `value` seconds of the Usage in `op`, since the last such record
    SAMPLE: Final = 12  # the training thread was seen at `site`; `op` is the GpuState, `value` the seconds it covers


class Flag:
    ON_DEVICE: Final = 1  # a GPU runs this operation: the host's records say only that it was queued
    ECHO: Final = 2  # the GPU got to this point; `value` is the time on its clock
    UNTIMED: Final = 4  # an echo without a time, or a step that must not be measured
    SIDE_THREAD: Final = 8  # not the training thread; on an echo, not the compute stream
    IN_SCOPE: Final = 16  # issued inside a call, such as `backward`, that waits for it before returning
    BATCHED: Final = 32  # waited for together with the operation in the record before
    STARTED: Final = 64  # on a STEP: start-up is over
    # The last bit has a meaning for each sort of record.
    QUEUED: Final = 128  # on the host's ISSUE: the call only queues the operation, and no RETURN follows
    WAITS: Final = 128  # on the echo of an ISSUE: the stream goes no further until the operation is done
    NEXT_UNTIMED: Final = 128  # on the echo of a STEP: the step that begins is not timed


class GpuState:
    """What the rank's side thread last saw of its GPU."""

    UNKNOWN: Final = 0
    IDLE: Final = 1  # the compute stream has run all that the host queued
    BUSY: Final = 2
    RESPONSIVE: Final = 3  # busy with the same work for a while, and it still runs a probe on another stream
    UNRESPONSIVE: Final = 4  # ... and it does not


class Span:
    SCOPE: Final = 1
    BLOCKED: Final = 2  # a wait on something that is not a known operation
    LOADER: Final = 3
    GC: Final = 4
    COMPILE: Final = 5
    PHASE: Final = 6  # `site` is its name and `value` its limit
    GRAPH_REPLAY: Final = 7


class StepSource:
    """What marks a step, from the weakest sign to the best."""

    REPEAT: Final = 1
    BACKWARD: Final = 2
    OPTIMIZER: Final = 3


class Usage:
    CPU_QUEUE: Final = 1  # the training thread could run and had no CPU
    CPU_QUEUE_OWN: Final = 2  # the part of that outside waits
    BACKGROUND: Final = 3  # CPU time of the rank's other Python threads


class Lane:
    """A channel is a group and a lane. Operations are numbered from 1 in each channel."""

    COLLECTIVES: Final = "all"
    MAKE: Final = "make"
    DESTROY: Final = "destroy"
    SEND: Final = "to"  # followed by the peer's global rank
    RECEIVE: Final = "from"
    ANY_SOURCE: Final = "any"


class Verb:
    SAVE: Final = 1
    LEAVE: Final = 2  # this and the next end the hold that follows a save
    GO_ON: Final = 3


class Stage:
    """How far a rank has come with the latest request to save."""

    AGREEING: Final = "agreeing"
    ABANDONED: Final = "abandoned"
    SAVING: Final = "saving"
    FAILED: Final = "failed"
    HOLDING: Final = "holding"
    WENT_ON: Final = "went on"


RENDEZVOUS: Final = "the rendezvous"
MAKE_WORLD: Final = "init_process_group"
MAKE_GROUP: Final = "new_group"
DESTROY_GROUP: Final = "destroy_process_group"
GROUP_OPERATIONS: Final = (RENDEZVOUS, MAKE_WORLD, MAKE_GROUP, DESTROY_GROUP)
WORLD_TITLE: Final = "the default group"
IN_GRAPH: Final = " in a CUDA graph"
"""Ends the name of an operation that a replay runs. Its times are those of the whole replay."""


class Record(NamedTuple):
    number: int  # counts from 1 and never wraps, so it shows overruns and unwritten slots
    time: float  # CLOCK_MONOTONIC
    value: float
    seq: int
    size: int  # elements
    channel: int  # this and the next three are ids that the notes define
    op: int
    dtype: int
    site: int
    step: int
    kind: int
    flags: int


class Pulse(NamedTuple):
    """What the rank's side thread last saw. It stops when the GIL is held."""

    time: float
    moved_at: float  # when the training thread's stack last changed
    site: int
    waits_for_child: int


class Order(NamedTuple):
    request: int
    verb: int
    seconds: float  # that the save may take


def is_sampled(step: int, one_in: int = 4) -> bool:
    """One step in so many, the same on all ranks. A fixed period could miss every lag of a loader with it."""
    return step * 0x9E3779B9 % 2**32 < 2**32 // one_in


def is_disabled() -> bool:
    return os.environ.get("STALLWATCH_DISABLE", "").lower() not in ("", "0", "false", "no")


def notes_offset(capacity: int) -> int:
    return RECORDS_OFFSET + capacity * RECORD.size


def dump_signal() -> int:
    """The signal on which a rank's faulthandler appends its stacks to the notes."""
    return signal.SIGRTMIN + 3


def seal(body: bytes) -> bytes:
    return body + CRC.pack(zlib.crc32(body))


def is_sealed(data: bytes) -> bool:
    return len(data) > CRC.size and seal(data[: -CRC.size]) == data


def to_ranges(ranks: list[int]) -> list[tuple[int, int, int]]:
    """Ranks as arguments of `range`: a group of thousands is usually one triple."""
    ranges: list[tuple[int, int, int]] = []
    for rank in sorted(set(ranks)):
        if ranges:
            start, stop, stride = ranges[-1]
            if stop == start + 1 or rank == stop - 1 + stride:
                ranges[-1] = (start, rank + 1, rank - stop + 1)
                continue
        ranges.append((rank, rank + 1, 1))
    return ranges

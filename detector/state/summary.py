"""What a share sends to the leader about the nodes of a large job, in place of their batches.

A summary builds on each node's last whole batch, which has told the leader who its ranks are. A *member* is a rank's
place in one `JobPart`: the ranks of its first node in ascending order, then those of the second, and so on. Like
batches, summaries hold no time: a `delay` is the seconds from the taking of a batch to the sending of the summary.
"""

from typing import Final

from msgspec import Struct

from stallwatch.devices.status import Devices
from stallwatch.protocol.batch import Network, RankAnswer, RankReport
from stallwatch.protocol.numerics import Fingerprint

AGE_STEP_SECONDS: Final = 0.5
"""The ages of ranks that count as alike differ by at most this much."""


class NodeBrief(Struct, frozen=True, array_like=True, gc=False):
    """The parts of a batch that are its node's own."""

    exporter: str
    life: str
    number: int
    based_on: int  # the number of the last whole batch
    delay: float
    ranks: int
    devices: Devices | None  # left out while only their readings change, for up to a minute
    networks: dict[int, Network]  # by rank
    fingerprints: dict[int, list[Fingerprint]]  # by rank
    answers: list[RankAnswer]


class RanksAlike(Struct, frozen=True, array_like=True, gc=False):
    """Ranks in the same state, such as all that wait in one collective. One report stands for them all.

    What each has of its own is in arrays of 64-bit numbers, since there may be thousands.
    """

    report: RankReport  # of the first member, with only the recent operations that all have
    members: bytes
    delays: bytes  # each is longer by as much as the member has been in that state for longer than the first
    reached: bytes  # each member's own `Frontier.reached`, which is decoded only if it is read
    bounds: bytes  # where each of those begins, and where the last ends


class StepColumns(Struct, frozen=True, array_like=True, gc=False):
    """The new steps of all members, as the bytes of the arrays in `StepArrays`."""

    source: int
    device_timed: bool
    members: bytes
    numbers: bytes
    cells: bytes
    gaps: bytes
    is_sound: bytes
    calls: dict[int, bytes]  # by step: the encoded calls of its rank, if its usual ones have changed
    channels: list[str]
    ends: bytes  # only in each rank's largest group
    timed: bytes  # one for each call of a group in a step, with the shortest duration of these members
    shortest: bytes


class JobPart(Struct, frozen=True, array_like=True, gc=False):
    """One share's nodes of one job, or those of no job."""

    nodes: list[NodeBrief]
    alike: list[RanksAlike]
    steps: list[StepColumns]

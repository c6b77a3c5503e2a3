"""The messages from a share to the leader and to the owners of jobs, and their replies."""

from msgspec import Struct

from stallwatch.protocol.replies import Reply
from stallwatch.protocol.tokens import Principal

from ..evidence.charts.traces import PackedTrace
from ..state.summary import JobPart


class WholeBatch(Struct, frozen=True, array_like=True, gc=False):
    """A batch that is passed on as its exporter has sent it."""

    exporter: str
    principal: Principal
    body: bytes
    delay: float
    is_summarised: bool  # the node's next batches will be, and the share keeps the history of its device readings
    readings: PackedTrace | None  # that history, once the leader has asked for detail on the node


class Summary(Struct, frozen=True):
    """The batches that have reached one share since its last summary."""

    share: str
    whole: list[WholeBatch] = []
    parts: list[JobPart] = []
    refused: int = 0  # batches that the share has refused itself


class RefusedBatch(Struct, frozen=True, array_like=True):
    """Why a batch was not taken in, with the status that HTTP would have."""

    status: int
    message: str


class Grant(Struct, frozen=True, array_like=True, gc=False):
    """A launch of a job that the leader has admitted, and given to another detector."""

    tenant: tuple[str, str]  # its user and namespace
    given: str  # its name in its reports
    launch: str
    name: str  # one that no other tenant's job has


class OwnerRoute(Struct, frozen=True, array_like=True, gc=False):
    """A detector that gets a node's batches, and the jobs in them that it analyses."""

    owner: str
    term: str  # changes whenever the leader takes all of its jobs from it
    grants: list[Grant]
    jobs: frozenset[str]  # the names of its jobs that have ranks on the node, or have had
    retired: list[str]  # the node's rings whose attempts are over, perhaps under another owner


class NodeRoute(Struct, frozen=True, array_like=True, gc=False):
    """The other detectors that get a node's batches after the leader, for as long as its ranks stay the same."""

    owners: list[OwnerRoute]
    has_all_ranks: bool  # so the leader needs only the node's devices


class OwnedBatch(Struct, frozen=True, array_like=True, gc=False):
    """A batch that is passed on to the owner of a job in it."""

    principal: Principal
    body: bytes
    delay: float
    route: OwnerRoute


class OwnerReply(Struct, frozen=True):
    """An owner's reply to a list of batches. Each is under its place in that list, in one of the dictionaries."""

    replies: dict[int, Reply]
    refusals: dict[int, RefusedBatch]


class SummaryReply(Struct, frozen=True):
    """The leader's reply to a summary. Its dictionaries and lists are of exporters."""

    usual: Reply  # for each exporter that has no entry below
    replies: dict[str, Reply] = {}
    refusals: dict[str, RefusedBatch] = {}
    unknown: list[str] = []  # the leader lacks what their briefs build on, so it needs those batches whole
    detailed: frozenset[str] = frozenset()  # their batches are wanted whole until further notice
    routes: dict[str, NodeRoute] = {}  # of whole batches. The others of those are for the leader alone


def joined_answer(first: Reply | RefusedBatch, second: Reply | RefusedBatch) -> Reply | RefusedBatch:
    """Return what an exporter is told when two detectors have each answered for their own jobs in its batch."""
    if isinstance(first, RefusedBatch):
        return first
    if isinstance(second, RefusedBatch):
        return second
    return Reply(
        first.stack_requests + second.stack_requests,
        first.orders + second.orders,
        min(first.batch_seconds, second.batch_seconds),
        first.questions + second.questions,
        first.is_compact or second.is_compact,
    )

"""The message from a share to the leader, and its reply."""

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


class SummaryReply(Struct, frozen=True):
    """The leader's reply to a summary. Its dictionaries and lists are of exporters."""

    usual: Reply  # for each exporter that has no entry below
    replies: dict[str, Reply] = {}
    refusals: dict[str, RefusedBatch] = {}
    unknown: list[str] = []  # the leader lacks what their briefs build on, so it needs those batches whole
    detailed: frozenset[str] = frozenset()  # their batches are wanted whole until further notice

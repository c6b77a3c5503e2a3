"""What the detector answers: to an exporter's batch, and to a `stallwatch run` that asks for its status."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from stallwatch.incident import Incident
from stallwatch.protocol.batch import BATCH_SECONDS
from stallwatch.protocol.fields import Count, Name, Seconds


class StackRequest(Struct, frozen=True):
    """The detector's request for a rank's stacks."""

    ring: Name
    may_signal: bool = False  # set only for a hung rank, since a signal can disturb a healthy one


class RankOrder(Struct, frozen=True):
    """An order that the exporter passes to a rank, such as to save a checkpoint."""

    ring: Name
    request: Count  # the number of the request to save that it belongs to
    verb: Annotated[int, Meta(ge=1, le=255)]  # a `ring.Verb`
    seconds: Seconds


QuestionKind = Literal["stacks", "trace"]


class Question(Struct, frozen=True):
    """A request for what some ranks do now, or for their latest steps. It never signals or pauses a rank."""

    number: Count
    kind: QuestionKind
    rings: list[Name]


class Reply(Struct, frozen=True):
    """The detector's response to a batch."""

    stack_requests: list[StackRequest] = []
    orders: list[RankOrder] = []
    batch_seconds: Seconds = BATCH_SECONDS  # the interval for routine batches; longer with many nodes
    questions: list[Question] = []  # repeated until they are answered
    is_compact: bool = False  # it asks for compact batches, which are harder to make and far cheaper to take in


class Directive(Struct, frozen=True):
    """An instruction from the detector to a `stallwatch run`, which carries it out once.

    - signal: send the ranks their checkpoint signal.
    - moved: if the job ends from here on, an eviction is the reason.
    - end_ranks: end the ranks in `rings`, and let their launcher start new ones.
    - leave: this node is evicted.
    - halt: stop the job and do not restart it.
    """

    id: Name
    verb: Literal["signal", "moved", "end_ranks", "leave", "halt"]
    rings: list[Name] = []
    is_saved: bool = False  # the checkpoint is saved, and the ranks have been ordered to exit


class RunStatus(Struct, frozen=True):
    """What one `stallwatch run` needs from the detector: its incidents, and what to do with its job."""

    incidents: list[Incident] = []
    stopped: list[str] = []  # ids of the incidents that stall the job's current attempt
    is_looping: bool = False  # the job is in a restart loop
    directives: list[Directive] = []
    stopped_rings: list[str] = []  # this exporter's ranks in stalled jobs; its tasks may each run a different job

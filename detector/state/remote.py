"""An attempt as the leader knows it while another detector analyses it."""

from dataclasses import dataclass

from msgspec import Struct
from msgspec.structs import replace

from stallwatch.protocol.overview import JobRow, JobStatus

from .attempt import Attempt


class JobOutline(Struct, frozen=True, gc=False):
    """What the leader needs to know of a job's state, apart from its findings."""

    status: JobStatus
    row: JobRow
    blind_spots: list[str]
    comparisons: int  # of its replicas
    odd_replicas: int
    has_compared_replicas: bool
    has_steps: bool


@dataclass(eq=False, kw_only=True)
class RemoteAttempt(Attempt):
    """Its `job` has only the ranks' identities and ends: enough to say which of them use a faulty device."""

    owner: str
    reported: JobOutline
    is_unheard: bool = False  # its owner does not report
    released_at: float | None = None  # when it was given to another detector, which has yet to report it

    @property
    def is_monitored(self) -> bool:
        return not self.is_unheard and self.released_at is None

    @property
    def outline(self) -> JobOutline:
        """What its owner has reported, unless that may be out of date."""
        if self.is_monitored or self.is_over:
            return self.reported
        status = replace(self.reported.status, watched_ranks=0, state="blind")
        return replace(self.reported, status=status, row=replace(self.reported.row, watched_ranks=0, state="blind"))

    @property
    def has_steps(self) -> bool:
        return self.reported.has_steps

    @property
    def has_compared_replicas(self) -> bool:
        return self.reported.has_compared_replicas

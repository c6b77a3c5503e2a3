"""The reports from the owner of some jobs to the leader, and the leader's replies.

What may fail for one job or incident is encoded by itself, so that it costs the others nothing.
"""

from datetime import datetime
from typing import Literal

import numpy as np
from msgspec import Struct, msgpack

from stallwatch.incident import Incident
from stallwatch.protocol.batch import RankReport
from stallwatch.protocol.charts import IncidentCharts

from ...analysis.finding import Finding
from ...evidence.snapshot import NodeRecord, Snapshot
from ...evidence.trace.collect import JobTrace
from ...remediation.cluster_view import JobSummary
from ...remediation.orders import Orders
from ...runs.accountant import Charge, JobTotals, SavedRun
from ...state.attempt import Launch
from ...state.remote import JobOutline


def _plain(value: object) -> object:
    if isinstance(value, np.generic):
        return value.item()
    raise NotImplementedError(f"a {type(value).__name__} cannot be sent to another detector")


encode = msgpack.Encoder(enc_hook=_plain).encode


class Assessment(Struct, array_like=True):
    """What one tick has found in an attempt: the arguments of the tracker's `update` and `update_lost_work`."""

    findings: list[Finding]
    blind_spots: list[str]
    can_see: bool
    lost_work: tuple[str, int | None] | None = None


class JobDigest(Struct, frozen=True, array_like=True):
    """The state of an attempt, from which the leader makes its `RemoteAttempt`."""

    launch: Launch
    age: float
    failure: Literal["hung", "failed"] | None
    is_looping: bool
    outline: JobOutline
    summary: JobSummary
    ranks: list[tuple[str, RankReport]] | None  # with their exporters. None while they are the same


class JobNews(Struct, frozen=True, array_like=True):
    """One attempt's part of a report."""

    key: int
    name: str
    body: bytes  # a `NewsBody`


NewsBody = tuple[JobDigest | None, Assessment | None]


class IncidentEvidence(Struct, frozen=True, array_like=True):
    incident: str
    snapshot: Snapshot | None
    charts: IncidentCharts | None
    trace: JobTrace | None


class TickResults(Struct, frozen=True):
    """What has come of the incidents in the leader's last reply, and of the runs' accounts."""

    evidence: list[bytes] = []  # each an `IncidentEvidence`
    charges: list[tuple[str, Charge]] = []  # with their incidents
    runs: dict[str, SavedRun | None] = {}  # None: to be deleted
    open_runs: frozenset[str] = frozenset()  # those of `runs` that the owner still keeps
    totals: list[JobTotals] = []
    retired: dict[int, bool] = {}  # the keys of attempts that are over. False if all ranks have taken another name
    errors: dict[str, int] = {}
    watched_gpu_seconds: float = 0.0


class OwnerReport(Struct, frozen=True):
    """It is sent again until it is answered. The leader takes each `number` in once."""

    owner: str
    term: str
    number: int
    results: TickResults = TickResults()
    news: list[JobNews] = []
    is_about_to_tick: bool = False


class IncidentCopy(Struct, frozen=True, array_like=True):
    """An open incident of an attempt, once the tracker has taken in its assessment."""

    incident: Incident
    finding: int | None  # the place in the assessment of the one that supports it
    is_proven: bool  # that finding has the incident's full severity
    is_adopted: bool  # another detector has opened it
    lasted_seconds: float | None


class Guidance(Struct, frozen=True):
    """The reply to a report. With another `term` than the report's, the owner must start afresh."""

    term: str
    now: float  # on the leader's clock, as are the times in `nodes`
    wall_clock: datetime  # at that moment. The times of incidents and runs are the leader's
    exporters: int
    silence_explained_seconds: float
    orders: Orders
    nodes: list[NodeRecord] | None = None  # before a tick: those whose faults bear on the owner's jobs
    incidents: dict[int, list[IncidentCopy]] = {}  # by key
    runs: list[SavedRun] = []  # that new attempts may continue
    withdrawn: list[int] = []  # the keys of attempts that the owner is to drop

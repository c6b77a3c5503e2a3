"""What remediation knows of the cluster at one moment. It is a copy, because remediation has a thread of its own."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from stallwatch.incident import Incident
from stallwatch.protocol.batch import CheckpointStatus, ExitInfo, SchedulerIdentity

from .records import Action

Condition = Literal["moving", "hung", "failed", "ended", "blind"]

_SLACK_SECONDS = 2.0


class RankSummary(NamedTuple):
    """One rank. `seat`, `saver` and `ending` are the fields of the same names in its report."""

    ring: str
    node: str
    exporter: str
    seat: SchedulerIdentity | None
    saver: CheckpointStatus | None
    ending: ExitInfo | None


@dataclass(frozen=True)
class JobSummary:
    """One attempt of a job."""

    name: str
    world_size: int
    ranks: list[RankSummary]
    condition: Condition
    lost_work: str  # a sentence that says what a restart would lose
    step_seconds: float | None = None  # the median of its latest steps
    measured_steps: int = 0
    is_slow: bool = False
    looping_incident: str | None = None  # the id of its incident, if it is in a restart loop
    age_seconds: float = 0.0
    rescue_seconds: float | None = None  # how long its rescue has taken so far; None if none is to be waited for
    is_spoiled: bool = False  # its numbers are wrong, so its present state is worth nothing

    @cached_property
    def nodes(self) -> set[str]:
        return {rank.node for rank in self.ranks}

    @cached_property
    def exporters(self) -> set[str]:
        return {rank.exporter for rank in self.ranks}

    @cached_property
    def rings(self) -> set[str]:
        return {rank.ring for rank in self.ranks}

    @property
    def can_save(self) -> bool:
        """Whether every rank can be asked for a checkpoint."""
        return all(rank.saver for rank in self.ranks)

    @property
    def saves_on_signal(self) -> bool:
        return any(rank.saver and rank.saver.by_signal for rank in self.ranks)

    @property
    def is_over(self) -> bool:
        """Whether the processes of all ranks have gone."""
        return all(rank.ending and rank.ending.gone_age is not None for rank in self.ranks)


@dataclass(frozen=True)
class OpenIncident:
    """An open incident, with what remediation must know about the strength of its evidence."""

    incident: Incident
    exporters: list[str]
    is_current: bool  # the analysis has just found it again; false if it was only loaded from the database
    is_indirect: bool = False  # its evidence comes from other nodes or from the job, and not from the blamed node
    disputed_gpus: frozenset[str] = frozenset()  # blamed GPUs that another node reports as its own


@dataclass(frozen=True)
class ClusterView:
    """The open incidents, and the jobs and nodes that actions may concern."""

    verdicts: dict[str, OpenIncident] = field(default_factory=dict)  # by incident id
    jobs: list[JobSummary] = field(default_factory=list)  # oldest first; some have recently ended
    nodes: set[str] = field(default_factory=set)
    gpu_nodes: dict[str, str] = field(default_factory=dict)  # for each evicted GPU, the node that reports it
    is_warm: bool = True  # the detector has run long enough for every exporter to have reported
    just_ended: list[OpenIncident] = field(default_factory=list)  # wrong numbers, at which a job may end at once
    are_nodes_reconnecting: bool = False  # as `ExporterRegistry` has it

    def job_on(self, name: str | None, nodes: list[str]) -> JobSummary | None:
        """Return the latest attempt of the job with this name that ran on any of these nodes."""
        return next((job for job in reversed(self.jobs) if job.name == name and job.nodes.intersection(nodes)), None)

    def running_on(self, nodes: list[str]) -> list[JobSummary]:
        return [job for job in self.jobs if not job.is_over and job.nodes.intersection(nodes)]

    def attempt_of(self, action: Action) -> JobSummary | None:
        """Return the attempt that the action moves or stops."""
        return next((job for job in self.jobs if job.rings.intersection(action.rings)), None)

    def successor_of(self, action: Action, now: float) -> JobSummary | None:
        """Return the moved job's next attempt. One that ran before the action began is another job of that name."""
        moved = self.attempt_of(action)
        later = self.jobs[self.jobs.index(moved) + 1 :] if moved else [job for job in self.jobs if not job.is_over]
        later = [job for job in later if job.age_seconds <= now - action.proposed_at + _SLACK_SECONDS]
        runs = {name for name in action.exporters if name.startswith("run-")}
        return next((job for job in reversed(later) if job.name == action.job or job.exporters & runs), None)

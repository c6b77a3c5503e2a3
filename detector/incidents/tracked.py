"""One incident in the tracker, and how incidents are matched to findings."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from stallwatch.incident import FAULT_FAMILIES, SEVERITIES, Cost, Culprit, Incident
from stallwatch.text import plan, verdict

from ..analysis.finding import Finding
from ..state.attempt import Attempt, Launch

UNWATCHED = "unwatched"
"""Takes the place of a family of faults in an incident about idle GPU processes without hooks."""

FaultScope = tuple[str, str]
"""A node, and a family of faults. Each has at most one open incident, unless it harms several jobs."""


def fault_scopes_of(cause: str, culprits: Iterable[Culprit]) -> frozenset[FaultScope]:
    """Return the nodes that a verdict blames, each with the family of its cause. A cause that is no device has none."""
    return frozenset(
        (culprit.node, FAULT_FAMILIES[cause]) for culprit in culprits if culprit.node and cause in FAULT_FAMILIES
    )


def topic_of(kind: str, cause: str) -> str:
    """Return the topic of a verdict. An attempt has at most one open incident on each topic."""
    if kind in ("misconfiguration", "corruption"):
        return cause if kind == "misconfiguration" else kind
    return "stall" if kind in ("hang", "crash", "stopped") else "pipeline" if cause == "pipeline_stage" else "slow"


@dataclass(eq=False)
class TrackedIncident:
    """An incident, with what the detector must remember to follow it."""

    incident: Incident
    launch: Launch
    exporters: set[str]
    found_at: float  # when a finding last supported it
    attempt: Attempt | None = None
    revised_at: float = 0.0
    seeks_attempt: bool = False  # it comes from the store, and its job has not reported yet
    remembered_until: float | None = None  # its first `found_at`, if it comes from the store
    job_has_ended: bool = False
    unseen_at: float = float("-inf")  # when its device could last not be read
    lasted_seconds: float | None = None  # None until this occurrence is first recorded
    finding: Finding | None = None  # the latest that its attempt's analysis gave
    cost: Cost | None = None  # the latest. The incident gets it at its next revision
    counted_gpu_hours: float = 0.0  # the highest cost so far, which is what the metric has counted
    occurrences: int = 1
    notes: list[str] = field(default_factory=list)
    proven_verdict: object = None  # the latest verdict that a finding supported at the incident's full severity
    recorded_verdict: object = None  # the `proven_verdict` of which there is a snapshot

    @property
    def topic(self) -> str:
        return topic_of(self.incident.kind, self.incident.cause)

    @property
    def is_open(self) -> bool:
        return self.incident.status == "open"

    @property
    def ranks(self) -> frozenset[int]:
        return frozenset(culprit.rank for culprit in self.incident.culprits if culprit.rank is not None)

    @property
    def fault_scopes(self) -> frozenset[FaultScope]:
        """The devices that it is about. They follow from stored fields, so a restarted detector knows them too."""
        if self.incident.kind == "hang" and self.incident.job is None:
            return frozenset((name, UNWATCHED) for name in self.exporters)  # a site's exporter has its node's name
        return fault_scopes_of(self.incident.cause, self.incident.culprits)

    @property
    def blames_device(self) -> bool:
        return bool(fault_scopes_of(self.incident.cause, self.incident.culprits))

    def awaits_its_job(self, now: float) -> bool:
        """Return whether its job has just been taken over from another detector, and may yet report."""
        return self.seeks_attempt and self.incident.job is not None and now < (self.remembered_until or now)

    def is_current(self, now: float, within_seconds: float) -> bool:
        """Return whether this detector has itself found the problem within the last `within_seconds`."""
        return self.found_at != self.remembered_until and now - self.found_at <= within_seconds

    def with_verdict(
        self, finding: Finding, subject: str, impact: str, notes: list[str], blind_spots: list[str]
    ) -> Incident:
        """Return the incident with `finding` as its verdict."""
        if finding.urgency >= SEVERITIES.index(self.incident.severity):  # else the evidence no longer shows all of it
            self.proven_verdict = finding.verdict
        nodes = list(dict.fromkeys(culprit.node for culprit in finding.culprits if culprit.node))
        is_futile = finding.is_looping and finding.action == "restart"
        recommendation = None if is_futile else plan.recommendation(finding.action, finding.kind, nodes)
        incident = replace(
            self.incident,
            status="open",
            resolved_at=None,
            kind=finding.kind,
            cause=finding.cause,
            owner=finding.owner,
            severity=max(self.incident.severity, finding.severity, key=SEVERITIES.index),
            action=finding.action,
            culprits=finding.culprits,
            slowdown=None if finding.slowdown is None else round(finding.slowdown, 3),
            first_step=finding.first_step,
            subject=subject,
            headline=finding.headline,
            impact=impact,
            evidence=[*finding.evidence, *notes],
            blind_spots=[*blind_spots, *finding.blind_spots],
            next_steps=plan.next_steps(finding.action, recommendation, finding.next_steps),
            recommendation=recommendation,
            unconfirmed=None,
            lost_work=finding.lost_work,
            ended_with_job=False,
        )
        return verdict.with_summary(incident)

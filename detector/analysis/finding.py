"""What the analysis concludes about one job at one moment."""

from dataclasses import dataclass, field

from stallwatch.incident import SEVERITIES, Culprit, Kind, Owner, RecommendedAction, Severity


@dataclass(frozen=True)
class Finding:
    """One problem, as one tick sees it. The incident tracker turns a series of findings into an incident."""

    kind: Kind
    cause: str
    owner: Owner
    severity: Severity
    headline: str  # who and why, in a few words
    impact: str  # who waits, or how much slower
    lasted_seconds: float
    culprits: list[Culprit] = field(default_factory=list)
    evidence: list[str] = field(default_factory=list)
    blind_spots: list[str] = field(default_factory=list)
    next_steps: list[str] = field(default_factory=list)  # without the step for `action`, which the plan adds
    action: RecommendedAction = "none"
    slowdown: float | None = None  # step time, as a multiple of what it would be without the problem
    lost_share: float = 1.0  # of the job's GPU time
    healthy_step_seconds: float | None = None  # set where the loss is the rise in step time, and no part of the account
    involved: frozenset[int] = frozenset()  # the ranks of the groups that are slow or stuck
    while_ending: bool = False  # found after ranks began to die or were asked to stop
    rests_on_silence: bool = False  # its nodes are named only because they do not report
    xid: int | None = None  # of the main fault
    first_step: int | None = None  # that the fault touched
    lost_work: str | None = None  # the entry of `evidence` that says what a restart would lose
    repeats: int = 0  # earlier attempts in a row that failed at this step
    is_looping: bool = False  # so many did that another restart will not help

    @property
    def urgency(self) -> int:
        """The severity as a number, which is 0 for `info`."""
        return SEVERITIES.index(self.severity)

    @property
    def verdict(self) -> tuple[object, ...]:
        """The parts that a replay must reach again."""
        return self.kind, self.cause, self.owner, self.severity, self.action, self.culprits

    @property
    def ranks(self) -> frozenset[int]:
        """The ranks among the culprits."""
        return frozenset(culprit.rank for culprit in self.culprits if culprit.rank is not None)

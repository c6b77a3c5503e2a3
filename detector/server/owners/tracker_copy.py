"""Takes the place of the incident tracker on a detector that is not the leader."""

from collections.abc import Sequence

from ... import tuning
from ...analysis.finding import Finding
from ...incidents.tracked import TrackedIncident
from ...incidents.tracker import IncidentTracker
from ...runs.accountant import Charge
from ...state.attempt import Attempt
from .messages import Assessment, IncidentCopy


class TrackerCopy(IncidentTracker):
    """Collects what the leader's tracker is to be told, and holds copies of its incidents for evidence and accounts.

    There is only one real tracker, since a device's fault and what it does to a job must become one incident.
    """

    def __init__(self) -> None:
        super().__init__(None)
        self.assessments: dict[Attempt, Assessment] = {}
        self.charges: list[tuple[str, Charge]] = []
        self.closed: list[Attempt] = []
        self._open_of: dict[Attempt, list[TrackedIncident]] = {}

    def has_incidents(self, attempt: Attempt) -> bool:
        return attempt in self._open_of

    def update(
        self, attempt: Attempt, findings: list[Finding], blind_spots: list[str], can_see: bool, now: float
    ) -> None:
        self.assessments[attempt] = Assessment(findings, blind_spots, can_see)

    def update_lost_work(self, attempt: Attempt, text: str, saved_step: int | None, now: float) -> None:
        self.assessments[attempt].lost_work = (text, saved_step)

    def charge(self, incident_id: str, gpu_seconds: float, ranks: int, has_gpus: bool, now: float) -> bool:
        self.charges.append((incident_id, Charge(gpu_seconds, ranks, has_gpus)))
        return True

    def close(self, attempt: Attempt, now: float) -> None:
        self.closed.append(attempt)
        self.release(attempt, now)

    def release(self, attempt: Attempt, now: float) -> None:
        for tracked in self._open_of.pop(attempt, ()):
            tracked.attempt = None

    def expire(self, attempts: Sequence[Attempt], now: float, is_final: bool = False) -> None:
        """Drop the copies that have long had no attempt. Only the leader resolves and stores incidents."""
        for tracked in self.all():
            if tracked.attempt is None and now - tracked.found_at > tuning.CRASH_OPEN_SECONDS:
                del self._incidents[tracked.incident.id]

    def take_copies(self, attempt: Attempt, copies: list[IncidentCopy], assessed_at: float) -> None:
        """Make these the attempt's open incidents. They are the leader's reply to its last assessment."""
        self.release(attempt, assessed_at)
        for copy in copies:
            new = TrackedIncident(copy.incident, attempt.launch, attempt.exporters, float("-inf"))
            new.remembered_until = new.found_at if copy.is_adopted else None
            tracked = self._incidents.setdefault(copy.incident.id, new)
            tracked.incident, tracked.attempt, tracked.lasted_seconds = copy.incident, attempt, copy.lasted_seconds
            if copy.finding is not None:
                tracked.finding, tracked.found_at = self.assessments[attempt].findings[copy.finding], assessed_at
                tracked.proven_verdict = tracked.finding.verdict if copy.is_proven else tracked.proven_verdict
            self._open_of.setdefault(attempt, []).append(tracked)

"""Turns findings, which come and go, into incidents: one per root cause, however many ranks and restarts."""

import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime, timezone

from msgspec.structs import replace

from stallwatch.incident import FAULT_FAMILIES, SEVERITIES, Cost, Incident
from stallwatch.text import format, plan, verdict

from .. import tuning
from ..analysis.finding import Finding
from ..state.attempt import Attempt, Launch
from .tracked import TrackedIncident, fault_scopes_of, topic_of

_REVISE_SECONDS = 5.0
_JOB_ENDED = "This was resolved because the job ended, and not because it recovered."
_CLEAR_SECONDS = {  # by topic
    "stall": tuning.STALL_CLEAR_SECONDS,
    "slow": tuning.SLOWNESS_CLEAR_SECONDS,
    "corruption": tuning.CORRUPTION_CLEAR_SECONDS,
}


class IncidentTracker:
    """Opens, updates and resolves incidents. It holds the open ones, and those resolved within the hour."""

    def __init__(self, gpu_hour_price: float | None, wall_clock: Callable[[], datetime] | None = None) -> None:
        self.wall_clock = wall_clock or (lambda: datetime.now(timezone.utc))
        self.gpu_hour_price = gpu_hour_price
        self._incidents: dict[str, TrackedIncident] = {}
        self._changed: dict[str, TrackedIncident] = {}
        self._lost_gpu_seconds: defaultdict[str, float] = defaultdict(float)  # by owner

    def __getitem__(self, incident_id: str) -> TrackedIncident:
        return self._incidents[incident_id]

    def ids(self) -> list[str]:
        return list(self._incidents)

    def all(self) -> list[TrackedIncident]:
        return list(self._incidents.values())

    def open(self) -> list[TrackedIncident]:
        return [tracked for tracked in self._incidents.values() if tracked.is_open]

    def lost_gpu_seconds(self, owner: str) -> float:
        """Return the GPU time that all incidents of this owner have cost since the detector started."""
        return self._lost_gpu_seconds[owner]

    def take_changes(self) -> list[TrackedIncident]:
        """Return the incidents that have changed since the last call."""
        changed, self._changed = self._changed, {}
        return list(changed.values())

    def adopt(
        self, incident: Incident, launch: str, exporters: Iterable[str], now: float, is_saved: bool = True
    ) -> None:
        """Continue an incident that was open when the detector last stopped. Its job has a while to report again."""
        found_at = now + tuning.ADOPTION_SECONDS
        tracked = TrackedIncident(incident, (incident.job or "", launch), set(exporters), found_at, seeks_attempt=True)
        tracked.remembered_until = found_at
        tracked.cost, tracked.counted_gpu_hours = incident.cost, incident.cost.gpu_hours if incident.cost else 0.0
        tracked.lasted_seconds = max(0.0, (self.wall_clock() - incident.opened_at).total_seconds())
        self._incidents[incident.id] = tracked
        if not is_saved:
            self._changed[incident.id] = tracked

    def inherit(self, incident: Incident, launch: str, exporters: Iterable[str], now: float) -> None:
        """Continue a device's incident whose job is known to have ended."""
        self.adopt(incident, launch, exporters, now)
        tracked = self._incidents[incident.id]
        tracked.seeks_attempt, tracked.job_has_ended = False, True
        tracked.found_at = tracked.remembered_until = now

    def update(
        self, attempt: Attempt, findings: list[Finding], blind_spots: list[str], can_see: bool, now: float
    ) -> None:
        """Bring the attempt's incidents in line with its findings.

        Unless `can_see`, a missing finding proves nothing and resolves nothing.
        """
        current = {tracked.topic: tracked for tracked in self.open_incidents_of(attempt)}
        for finding in findings:
            tracked = current.pop(topic_of(finding.kind, finding.cause), None)
            if tracked and _is_another_fault(tracked, finding):
                self.resolve(tracked, now)
                tracked = None
            tracked = tracked or self._about_same_device(attempt, finding, current) or self._open(attempt, finding, now)
            self._record(tracked, attempt, finding, blind_spots, now)
        for topic, tracked in current.items():
            if not can_see:
                self.revise(
                    tracked, replace(tracked.incident, blind_spots=blind_spots or tracked.incident.blind_spots), now
                )
            elif tracked.incident.cause == "replica_divergence" and not attempt.has_compared_replicas:
                continue  # a detector that has just started has yet to come to the slice that differs
            elif now - tracked.found_at > _CLEAR_SECONDS.get(topic, tuning.CONFIGURATION_CLEAR_SECONDS):
                tracked.attempt = None
                if tracked.fault_scopes:  # the device decides
                    _stop_growth(tracked)
                else:
                    self.resolve(tracked, now)

    def update_lost_work(self, attempt: Attempt, text: str, saved_step: int | None, now: float) -> None:
        """Say what is saved and lost in the attempt's hang or crash. A rescue can end after the verdict is final."""
        for tracked in self.open_incidents_of(attempt):
            old = tracked.incident
            if tracked.topic == "stall" and (old.lost_work or saved_step is not None):
                evidence = [text if line == old.lost_work else line for line in old.evidence] + [text] * (
                    not old.lost_work
                )
                new = replace(old, evidence=evidence, lost_work=text, saved_step=saved_step)
                self.revise(tracked, new, now, at_once=saved_step != old.saved_step or attempt.is_over)

    def close(self, attempt: Attempt, now: float) -> None:
        """Resolve the incidents of an attempt that is over. A crash stays open, because nothing has fixed it."""
        for tracked in self.open_incidents_of(attempt):
            tracked.attempt, tracked.job_has_ended = None, True
            if tracked.incident.kind == "crash" or tracked.fault_scopes:
                _stop_growth(tracked)
                self.revise(tracked, tracked.incident, now, at_once=True)
            else:
                self.resolve(tracked, now)

    def release(self, attempt: Attempt, now: float) -> None:
        """Keep the attempt's incidents open for the detector that continues it, as after a restart."""
        for tracked in self.open_incidents_of(attempt):
            tracked.attempt, tracked.seeks_attempt = None, True
            tracked.found_at = tracked.remembered_until = now + tuning.ADOPTION_SECONDS

    def charge(self, incident_id: str, gpu_seconds: float, ranks: int, has_gpus: bool, now: float) -> bool:
        """Add to an incident's cost, and return whether it is tracked. An estimate that was too high is taken back."""
        if (tracked := self._incidents.get(incident_id)) is None:
            return False
        is_growing = tracked.found_at == now and tracked.incident.kind != "crash"
        per_hour = tracked.cost.gpu_hours_per_hour if tracked.cost else 0.0
        per_hour = ranks * tracked.finding.lost_share if is_growing and tracked.finding else per_hour
        gpu_hours = max(0.0, (tracked.cost.gpu_hours if tracked.cost else 0.0) + gpu_seconds / 3600)
        tracked.cost = Cost(gpu_hours, per_hour, has_gpus, None, ranks)
        self._lost_gpu_seconds[tracked.incident.owner] += 3600 * max(0.0, gpu_hours - tracked.counted_gpu_hours)
        tracked.counted_gpu_hours = max(gpu_hours, tracked.counted_gpu_hours)
        self.revise(tracked, tracked.incident, now, at_once=tracked.revised_at == now or not tracked.incident.cost)
        return True

    def expire(self, attempts: Sequence[Attempt], now: float, is_final: bool = False) -> None:
        """Resolve the crashes that are over, and drop what was resolved long ago.

        With `is_final`, nobody will watch these jobs again. A device's incident stays open all the same.
        """
        began_at = {
            a.job.name: a.began_at
            for a in attempts
            if now - a.began_at > tuning.HEALTHY_RESTART_SECONDS and a.has_steps
        }
        for tracked in list(self._incidents.values()):
            if tracked.cost and tracked.found_at != now:  # its last charges may have come between two revisions
                self.revise(tracked, tracked.incident, now, at_once=is_final)
            if tracked.is_open and tracked.attempt is None:
                # A job of the same name that was already running is no restart.
                is_restarted = tracked.incident.kind == "crash" and (
                    began_at.get(tracked.incident.job or "", float("-inf"))
                    > tracked.found_at - tuning.HEALTHY_RESTART_SECONDS
                )
                is_over = not tracked.fault_scopes and (
                    is_restarted or now - tracked.found_at > tuning.CRASH_OPEN_SECONDS
                )
                if is_over or (is_final and not tracked.blames_device):
                    self.resolve(tracked, now)
            elif not tracked.is_open and now - max(tracked.found_at, tracked.revised_at) > tuning.RECURRENCE_SECONDS:
                del self._incidents[tracked.incident.id]

    def open_incidents_of(self, attempt: Attempt) -> list[TrackedIncident]:
        """Return the attempt's open incidents, after attaching to it any adopted ones that are its own."""
        found = []
        for tracked in self._incidents.values():
            is_its_job = (
                tracked.seeks_attempt and tracked.launch == attempt.launch and tracked.exporters & attempt.exporters
            )
            if tracked.is_open and (tracked.attempt is attempt or is_its_job):
                tracked.attempt, tracked.seeks_attempt = attempt, False
                found.append(tracked)
        return found

    def _about_same_device(
        self, attempt: Attempt, finding: Finding, unmatched: dict[str, TrackedIncident]
    ) -> TrackedIncident | None:
        """Return the open incident about the same devices.

        A device's fault and what it then does to the job, through any number of restarts, are one incident.
        """
        scopes = fault_scopes_of(finding.cause, finding.culprits)
        for tracked in self._incidents.values() if scopes else ():
            is_free = tracked.attempt is None and (
                tracked.incident.kind == "device_fault" or tracked.incident.job == attempt.job.name
            )
            if tracked.is_open and tracked.fault_scopes & scopes and (is_free or tracked in unmatched.values()):
                if not is_free:
                    del unmatched[tracked.topic]
                if tracked.job_has_ended:
                    tracked.occurrences += 1
                tracked.attempt = tracked.lasted_seconds = None
                return tracked
        return None

    def _open(self, attempt: Attempt, finding: Finding, now: float) -> TrackedIncident:
        """Return an earlier incident of this job that the finding repeats, or else a new one."""
        earlier = [c for c in self._incidents.values() if c.incident.job == attempt.job.name and _is_alike(c, finding)]
        for tracked in reversed(earlier):
            # A stall that has just begun must not inherit a page.
            is_milder = finding.kind == "hang" and finding.urgency < SEVERITIES.index(tracked.incident.severity)
            is_same = finding.repeats or (tracked.exporters & attempt.exporters and not is_milder)
            if is_same and not (tracked.is_open and tracked.attempt):
                tracked.occurrences += 1
                tracked.lasted_seconds = None
                return tracked
        tracked = self.create(finding, attempt.job.name, attempt.launch, now)
        tracked.notes = [f"The same happened to this job in incident {earlier[-1].incident.id}."] if earlier else []
        return tracked

    def create(self, finding: Finding, job: str | None, launch: Launch, now: float) -> TrackedIncident:
        """Start tracking a new incident. It has no verdict, and is not reported, until it is revised."""
        incident = Incident(
            id=secrets.token_hex(4),
            job=job,
            status="open",
            opened_at=self.wall_clock(),
            kind=finding.kind,
            cause=finding.cause,
            owner=finding.owner,
            severity="info",
            action="none",
            culprits=[],
            summary="",
        )
        tracked = self._incidents[incident.id] = TrackedIncident(incident, launch, set(), now)
        return tracked

    def _record(
        self, tracked: TrackedIncident, attempt: Attempt, finding: Finding, blind_spots: list[str], now: float
    ) -> None:
        """Make the finding the verdict, unless the old one is better."""
        job, old = attempt.job, tracked.incident
        keeps_verdict = tracked.attempt is attempt and tracked.is_open and _keeps_its_verdict(old, finding)
        is_first = tracked.lasted_seconds is None
        since_last_tick = 0.0 if attempt.is_over else max(0.0, now - tracked.found_at)
        elapsed = finding.lasted_seconds if is_first else since_last_tick
        tracked.finding = finding
        tracked.lasted_seconds = lasted = max(finding.lasted_seconds, (tracked.lasted_seconds or 0.0) + elapsed)
        tracked.attempt, tracked.launch, tracked.found_at = attempt, attempt.launch, now
        tracked.job_has_ended = tracked.seeks_attempt = False
        tracked.exporters |= attempt.exporters
        if keeps_verdict:
            self.revise(tracked, replace(old, blind_spots=blind_spots or old.blind_spots), now)
            return
        times = [f"This has happened {tracked.occurrences} times in this job."] if tracked.occurrences > 1 else []
        impact = finding.impact + (f" for {format.duration(lasted)}" if finding.slowdown else "")
        new = tracked.with_verdict(finding, job.name, impact, [*times, *tracked.notes], blind_spots)
        if job.is_final and (gpus := job.world_size * finding.lost_share) and lasted:  # files have no run's account
            tracked.cost = Cost(gpus * lasted / 3600, gpus, job.has_gpus, None, job.world_size)
        new = replace(new, job=job.name, name=job.display_name, labels=job.labels)
        has_other_checkpoint = finding.kind == "corruption" and new.next_steps != old.next_steps
        self.revise(tracked, new, now, at_once=is_first or finding.while_ending or has_other_checkpoint)

    def revise(self, tracked: TrackedIncident, new: Incident, now: float, at_once: bool = False) -> None:
        """Replace the incident. To save writes, a change of its cost and running durations waits a few seconds."""
        old, cost = tracked.incident, tracked.cost and tracked.cost.priced(self.gpu_hour_price)
        new = new if new.cost == cost else replace(new, cost=cost)
        is_significant = (new.verdict, new.culprits, len(new.evidence), len(new.blind_spots)) != (
            old.verdict,
            old.culprits,
            len(old.evidence),
            len(old.blind_spots),
        )
        if new != old and (is_significant or at_once or now - tracked.revised_at >= _REVISE_SECONDS):
            tracked.incident, tracked.revised_at = new, now
            self._changed[new.id] = tracked

    def merge(self, tracked: TrackedIncident, into: TrackedIncident, now: float) -> None:
        """Resolve an incident that has turned out to share its cause with another."""
        evidence = [*tracked.incident.evidence, f"This continues as incident {into.incident.id}."]
        tracked.incident = verdict.with_summary(
            replace(plan.without_recommendation(tracked.incident), evidence=evidence, action="none")
        )
        self.resolve(tracked, now)

    def resolve(self, tracked: TrackedIncident, now: float, ends_with_job: bool = False) -> None:
        """Resolve an incident. `ends_with_job` records that this is no recovery."""
        old = tracked.incident
        if ends_with_job or (
            tracked.job_has_ended and old.kind not in ("crash", "stopped") and not tracked.fault_scopes
        ):
            old = replace(old, evidence=[*old.evidence, _JOB_ENDED], ended_with_job=True)
        self.revise(tracked, replace(old, status="resolved", resolved_at=self.wall_clock()), now)
        tracked.attempt = None


def _is_another_fault(tracked: TrackedIncident, finding: Finding) -> bool:
    """Return whether the finding blames wholly other ranks or a later step, so that it needs an incident of its own."""
    if tracked.fault_scopes & fault_scopes_of(finding.cause, finding.culprits):
        return False
    if finding.kind == "corruption" and (finding.first_step or 0) > (tracked.incident.first_step or 0):
        return True
    if finding.while_ending and tracked.incident.severity == "page":
        return False
    return bool(tracked.ranks and finding.ranks and tracked.ranks.isdisjoint(finding.ranks))


def _is_alike(tracked: TrackedIncident, finding: Finding) -> bool:
    """Return whether the finding repeats the incident: same cause, and same ranks or, for an exception, same line."""
    incident = tracked.incident
    if (incident.kind, incident.cause) != (finding.kind, finding.cause):
        return False
    if finding.kind == "corruption" and incident.first_step != finding.first_step:
        return False
    lines, new_lines = (
        {c.location for c in culprits if c.location} for culprits in (incident.culprits, finding.culprits)
    )
    return lines == new_lines if finding.cause == "exception" and lines else tracked.ranks == finding.ranks


def _stop_growth(tracked: TrackedIncident) -> None:
    """Record that an incident which stays open no longer costs anything."""
    tracked.cost = tracked.cost and replace(tracked.cost, gpu_hours_per_hour=0.0)


def _keeps_its_verdict(incident: Incident, finding: Finding) -> bool:
    """Return whether the incident rests on better evidence than the new finding.

    A hang that was seen live outranks what the ranks' exits suggest, and a ticket outranks a later `info`.
    """
    if finding.repeats and finding.severity == "page" and incident.cause == finding.cause:
        return False
    if finding.cause in FAULT_FAMILIES or (
        incident.cause in FAULT_FAMILIES and finding.urgency and not finding.while_ending
    ):
        return False  # a device is named, or is no longer to blame
    if finding.while_ending:
        # Stopping the job can take the proof away, as when it wakes a stopped process.
        return incident.severity == "page" and (incident.cause != finding.cause or finding.severity != "page")
    if finding.kind == "hang":
        # A node that was named only for its silence is cleared when it reports again.
        is_known = any(culprit.rank is not None or incident.cause != "unknown" for culprit in incident.culprits)
        return is_known and not finding.culprits and incident.severity == "page"
    return finding.urgency < SEVERITIES.index(incident.severity)

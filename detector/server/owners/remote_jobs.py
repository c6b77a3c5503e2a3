"""The leader's copies of the attempts that other detectors analyse."""

import logging
from collections.abc import Collection, Iterable

from msgspec import msgpack

from ...pipeline import Pipeline
from ...state.attempt import Attempt
from ...state.remote import RemoteAttempt
from .digests import digest_of, remote_attempt, update_remote
from .messages import Assessment, IncidentCopy, IncidentEvidence, JobDigest

_RELEASED_SECONDS = 30.0  # for a job's new owner to report it

_decode_evidence = msgpack.Decoder(IncidentEvidence).decode

log = logging.getLogger(__name__)


class RemoteJobs:
    """Puts what owners report into the leader's pipeline, just as if its own analysis had found it."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._released: list[RemoteAttempt] = []

    def add(self, digest: JobDigest, owner: str, now: float) -> RemoteAttempt:
        attempt = remote_attempt(digest, owner, now)
        self._pipeline.registry.add_remote(attempt)
        self._pipeline.monitor.view_builder.reported[attempt] = digest.summary
        return attempt

    def update(self, attempt: RemoteAttempt, digest: JobDigest, now: float) -> None:
        update_remote(attempt, digest, now)
        self._pipeline.monitor.view_builder.reported[attempt] = digest.summary

    def assess(self, attempt: RemoteAttempt, assessment: Assessment, now: float) -> list[IncidentCopy]:
        """Give the tracker an attempt's findings, and return its open incidents."""
        tracker, copies = self._pipeline.tracker, []
        tracker.update(attempt, assessment.findings, assessment.blind_spots, assessment.can_see, now)
        if assessment.lost_work:
            tracker.update_lost_work(attempt, *assessment.lost_work, now)
        for tracked in tracker.open_incidents_of(attempt):
            place = next((index for index, item in enumerate(assessment.findings) if item is tracked.finding), None)
            is_proven = place is not None and tracked.proven_verdict == assessment.findings[place].verdict
            is_adopted = tracked.remembered_until is not None
            copies.append(IncidentCopy(tracked.incident, place, is_proven, is_adopted, tracked.lasted_seconds))
            self._pipeline.recorder.leave_to_owner(tracked)
        return copies

    def add_evidence(self, encoded: bytes) -> None:
        pipeline = self._pipeline
        try:
            evidence = _decode_evidence(encoded)
        except ValueError:
            pipeline.monitor.errors["exhibits"] += 1
            log.exception("the evidence from another detector cannot be read")
            return
        if evidence.snapshot:
            pipeline.recorder.add_snapshot(evidence.incident, evidence.snapshot)
        if evidence.charts:
            pipeline.recorder.add_charts(evidence.incident, evidence.charts)
        if evidence.trace:
            pipeline.traces.add(evidence.incident, evidence.trace)

    def retire(self, attempt: RemoteAttempt, has_ranks: bool, now: float) -> None:
        if has_ranks:
            self._pipeline.monitor.view_builder.remember(attempt, now, self._pipeline.thresholds)
            self._pipeline.registry.retire_rings(view.ring for view in attempt.job.ended_views())
        self._pipeline.tracker.close(attempt, now)
        self._remove(attempt)

    def release(self, names: Collection[str], now: float) -> None:
        """Take the attempts of these jobs from their owners, which may be the leader.

        Each is shown as not monitored until its new owner has it, so that remediation does not think its nodes idle.
        """
        pipeline = self._pipeline
        for attempt in [item for item in pipeline.registry.all_attempts if item.job.name in names and item.job.ranks]:
            if isinstance(attempt, RemoteAttempt):
                copy = attempt
                pipeline.tracker.release(attempt, now)
            else:
                copy = self.add(digest_of(attempt, pipeline, "", True, now), "", now)
                pipeline.monitor.release(attempt, now)
            if copy.released_at is None:
                self._released.append(copy)
            copy.released_at = now

    def drop_continued(self, now: float) -> None:
        """Drop the released attempts that their new owners have whole, or that have not come back."""
        if not self._released:
            return
        whole = {item.launch for item in in_use(self._pipeline.registry.all_attempts) if not item.job.missing_ranks()}
        released, self._released = self._released, []
        for attempt in released:
            if attempt.launch in whole or now - (attempt.released_at or now) > _RELEASED_SECONDS:
                self._remove(attempt)
            else:
                self._released.append(attempt)

    def _remove(self, attempt: RemoteAttempt) -> None:
        self._pipeline.registry.remove_remote(attempt)
        del self._pipeline.monitor.view_builder.reported[attempt]


def in_use(attempts: Iterable[Attempt]) -> Iterable[Attempt]:
    """Return the attempts but for the released ones."""
    return (item for item in attempts if not (isinstance(item, RemoteAttempt) and item.released_at is not None))

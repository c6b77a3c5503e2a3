"""The detector without its I/O: batches and times in, incidents and requests out."""

import logging
from collections import Counter
from dataclasses import dataclass, field

from stallwatch.incident import Incident, JobStatus, Status
from stallwatch.messages import Batch, Reply, StackRequest
from stallwatch.settings import Settings

from .analysis import Finding, find_slowness, find_stop, is_settling, stacks_wanted
from .casebook import Casebook
from .fleet import Attempt, Fleet

_GIVE_UP_SECONDS = 3600.0
_ASK_AGAIN_SECONDS = 1.0
_ARRIVAL_SECONDS = 10.0

log = logging.getLogger(__name__)


@dataclass
class _Memo:
    """Slowness is judged again only when there are new steps."""

    version: int = 0
    slowness: list[Finding] = field(default_factory=list)
    asked_at: float = float("-inf")
    failure: str | None = None


class Engine:
    def __init__(self, settings: Settings) -> None:
        self.fleet = Fleet()
        self.casebook = Casebook(settings.gpu_hour_price)
        self.errors: Counter[str] = Counter()
        self.limits = settings.thresholds
        self._memos: dict[Attempt, _Memo] = {}
        self._requests: dict[Attempt, dict[str, StackRequest]] = {}

    def take(self, batch: Batch, delay_seconds: float, now: float) -> Reply:
        self.fleet.take(batch, now - delay_seconds, now)
        if batch.last:
            self.judge(now)  # `run` asks for the verdict as soon as this batch is answered
        rings = [report.ring for report in batch.ranks]
        return Reply([waiting.pop(ring) for waiting in self._requests.values() for ring in rings if ring in waiting])

    def judge(self, now: float) -> None:
        for attempt in list(self.fleet.attempts):
            memo, job = self._memos.setdefault(attempt, _Memo()), attempt.job
            views = job.ranks.values()
            last_end = max((view.gone_at or now for view in views), default=float("-inf"))
            job.is_closed |= attempt.is_over and now - last_end > 2 * self.limits.settle_seconds
            if views:
                try:
                    self._judge(attempt, memo, now)
                    memo.failure = None
                except Exception as error:  # one job's odd state must not blind the detector to the others
                    self.errors["analysis"] += 1
                    if memo.failure is None:
                        log.exception("the analysis of %r failed", job.name)
                    memo.failure = f"its analysis failed: {type(error).__name__}: {error}"
            if job.is_closed or now - max(view.seen_at for view in views) > _GIVE_UP_SECONDS:
                self.casebook.close(attempt, now)
                self.fleet.retire(attempt)
                del self._memos[attempt]
                self._requests.pop(attempt, None)
        self.casebook.expire(self.fleet.attempts, now)
        self.fleet.forget_old_exporters(now)

    def close_everything(self, now: float) -> None:
        for attempt in self.fleet.attempts:
            attempt.job.is_closed = True
        self.judge(now)
        self.casebook.expire([], now, everything=True)

    def _judge(self, attempt: Attempt, memo: _Memo, now: float) -> None:
        job, limits = attempt.job, self.limits
        stop = find_stop(job, now, limits)
        is_silent = any(job.is_silent(view, now, limits.silent_seconds) for view in job.ranks.values())
        # A job that is ending has not recovered: its incidents are resolved when it is over.
        is_ending = is_settling(job, now, limits) or any(v.ending and v.ending.cancelled for v in job.ranks.values())
        if job.history.version != memo.version:
            memo.version, memo.slowness = job.history.version, find_slowness(job, limits)
        findings = [*([stop] if stop else []), *([] if is_silent else memo.slowness)]
        blind_spots = job.blind_spots(now, limits.silent_seconds)
        self.casebook.review(attempt, findings, blind_spots, not is_silent and not is_ending, now)
        if now - memo.asked_at >= _ASK_AGAIN_SECONDS and (wanted := stacks_wanted(job, now, limits, stop)):
            self._requests[attempt], memo.asked_at = {request.ring: request for request in wanted}, now

    def incidents(self, exporter: str | None = None) -> list[Incident]:
        """Those that are open or were resolved within the hour."""
        return [case.incident for case in self.casebook.cases.values() if exporter in (None, *case.exporters)]

    def status(self, now: float, exporter: str | None = None) -> Status:
        silent_seconds = self.limits.silent_seconds
        jobs, spots = [], self.fleet.blind_spots(now, silent_seconds, exporter)
        if not self.fleet.exporters and exporter is None:
            spots.append("no exporter reports to this detector")
        for attempt in self.fleet.attempts:
            job = attempt.job
            if job.ranks and exporter in (None, *attempt.exporters):
                watched = job.world_size - len(job.unseen_ranks(now, silent_seconds))
                step = max(view.report.activity.step for view in job.ranks.values())
                state = "ended" if attempt.is_over else "running" if watched else "blind"
                jobs.append(JobStatus(job.name, job.world_size, watched, step, state))  # type: ignore[arg-type]
                failure = self._memos.get(attempt, _Memo()).failure
                is_arriving = len(job.ranks) < job.world_size and now - attempt.began_at < _ARRIVAL_SECONDS
                own = [] if is_arriving or attempt.is_over else job.blind_spots(now, silent_seconds)
                spots += [f"{job.name}: {spot}" for spot in (*own, *([failure] if failure else []))]
        return Status(jobs, spots)

"""Keeps an account for each monitored attempt, in the run that it belongs to."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Final, NamedTuple

from stallwatch.config.thresholds import Thresholds
from stallwatch.protocol.runs import PARTS, Run

from ..incidents.tracker import IncidentTracker
from ..state.attempt import Attempt
from .account import RunAccount
from .linking import AttemptFacts, KnownRun, is_related, restarted_run, run_of_same_attempt
from .state import RunState

RESUMABLE_SECONDS: Final = 7 * 86400.0  # a job that the scheduler has requeued may wait for days
RECENT_SECONDS: Final = 600.0
MAX_RESUMABLE: Final = 1000

_SETTLE_SECONDS = 0.5
_SETTLED_PER_SECOND = 50  # of all attempts together
_SAVE_SECONDS = (2.0, 30.0)
_SAVE_SHARE = 0.01  # of a run's age: so much of it becomes `unseen` if the detector is killed
_SAVED_PER_SECOND = 20
_LATE_SAVE_SECONDS = 5.0
_WAIT_FOR_END_SECONDS = 20.0  # that a restart waits for its own ranks, and for the attempt before it to be closed


class SavedRun(NamedTuple):
    """A run as it goes to the store."""

    summary: Run
    state: bytes  # a packed `RunState`
    is_resumable: bool


class Charge(NamedTuple):
    """A cost of an incident."""

    gpu_seconds: float
    ranks: int
    has_gpus: bool


class JobTotals(NamedTuple):
    """The figures of one job in the metrics."""

    job: str
    gpu_seconds: dict[str, float]  # by part
    goodput: float


@dataclass
class _OpenRun:
    account: RunAccount
    before: tuple[KnownRun, SavedRun] | None  # the run before this attempt
    charged: dict[str, float]  # by incident: the GPU seconds that the tracker has been told of
    counted: dict[str, float]  # by part: the GPU seconds that are in the metrics
    settled_at: float = float("-inf")
    saved_at: float = float("-inf")


class RunAccountant:
    """Call `update` for each attempt after its evaluation, and `close` before it is retired."""

    def __init__(self, tracker: IncidentTracker) -> None:
        self._tracker = tracker
        self._open: dict[Attempt, _OpenRun] = {}
        self._idle: dict[str, tuple[KnownRun, SavedRun]] = {}  # by id, the oldest first
        self._waiting_since: dict[Attempt, float] = {}
        self._replaced: set[Attempt] = set()  # their accounts were closed before they were retired
        self._stray_charges: dict[str, Charge] = {}
        self._changed: dict[str, SavedRun | None] = {}  # None: to be deleted
        self._gpu_seconds: dict[str, tuple[dict[str, float], float]] = {}  # by job, with when they last grew
        self._goodput: dict[str, float] = {}
        self._expired_at = float("-inf")

    @property
    def gpu_seconds(self) -> Mapping[str, Mapping[str, float]]:
        """The GPU time of each current or recent job by part, since this detector started. It never falls."""
        return {job: parts for job, (parts, _) in self._gpu_seconds.items()}

    @property
    def goodput(self) -> Mapping[str, float]:
        """The goodput of each current or recent job's latest run."""
        return self._goodput

    def running(self) -> dict[Attempt, RunState]:
        return {attempt: run.account.state for attempt, run in self._open.items()}

    def adopt(self, runs: Iterable[SavedRun], now: float) -> None:
        """Learn of stored runs, the oldest first, that an attempt may continue."""
        wall_clock = self._tracker.wall_clock()
        for saved in runs:
            if state := RunState.unpacked(saved.state):
                started_at = now - (wall_clock - state.started_at).total_seconds()
                self._idle[state.id] = (KnownRun.of(state, started_at), saved)

    def take_changes(self) -> dict[str, SavedRun | None]:
        changed, self._changed = self._changed, {}
        return changed

    def take_stray_charges(self) -> dict[str, Charge]:
        """Return, by incident, what is to be added to a cost that only the store holds, as after a requeue."""
        charges, self._stray_charges = self._stray_charges, {}
        return charges

    def take_totals(self) -> list[JobTotals]:
        """Return `gpu_seconds` and `goodput`, and count from zero again. It is for a detector that shows no metrics."""
        totals = [JobTotals(job, parts, self._goodput[job]) for job, (parts, _) in self._gpu_seconds.items()]
        self._gpu_seconds, self._goodput = {}, {}
        return totals

    def add_totals(self, totals: JobTotals, now: float) -> None:
        """Add what another detector has counted."""
        parts, _ = self._gpu_seconds.get(totals.job) or (dict.fromkeys(PARTS, 0.0), now)
        self._gpu_seconds[totals.job] = ({part: parts[part] + totals.gpu_seconds[part] for part in parts}, now)
        self._goodput[totals.job] = totals.goodput

    def add_change(self, run_id: str, saved: SavedRun | None) -> None:
        """Have a run stored that another detector keeps. No attempt here continues it until it is adopted."""
        self._changed[run_id] = saved
        self._idle.pop(run_id, None)

    def runs_for(self, attempt: Attempt) -> list[SavedRun]:
        """Return the runs that decide which one the attempt continues, for the detector that analyses it."""
        facts = AttemptFacts.of(attempt)
        return [saved for known, saved in self._idle.values() if is_related(facts, known)]

    def charge(self, incident_id: str, charge: Charge, now: float) -> None:
        """Add to the cost of an incident, also if only the store still holds it."""
        if not self._tracker.charge(incident_id, *charge, now):
            known = self._stray_charges.get(incident_id)
            total = charge.gpu_seconds + (known.gpu_seconds if known else 0.0)
            self._stray_charges[incident_id] = charge._replace(gpu_seconds=total)

    def release(self, attempt: Attempt, now: float, thresholds: Thresholds) -> None:
        """Save the run of an attempt that another detector continues, and keep it for that one."""
        self._waiting_since.pop(attempt, None)
        self._replaced.discard(attempt)
        if run := self._open.pop(attempt, None):
            self.adopt([self._save(run, run.account.estimate(now, thresholds), now)], now)

    def update(self, attempt: Attempt, now: float, thresholds: Thresholds) -> None:
        run = None if attempt in self._replaced else self._open.get(attempt) or self._begin(attempt, now, thresholds)
        if run is None:
            return
        for tracked in self._tracker.open():
            if tracked.attempt is attempt and tracked.found_at == now and tracked.finding:
                run.account.observe(tracked, now)
        if now - run.settled_at >= max(_SETTLE_SECONDS, len(self._open) / _SETTLED_PER_SECOND):
            run.settled_at = now
            run.account.settle(now, thresholds)
        self._charge(attempt, run, now, thresholds)
        if now - run.saved_at >= self._save_seconds(run, now):
            self._save(run, run.account.estimate(now, thresholds), now)

    def save_all(self, now: float, thresholds: Thresholds) -> None:
        """Bring every run up to date, as before the detector stops."""
        for run in self._open.values():
            self._save(run, run.account.estimate(now, thresholds), now)

    def close(self, attempt: Attempt, now: float, thresholds: Thresholds) -> None:
        self._waiting_since.pop(attempt, None)
        self._replaced.discard(attempt)
        run, job = self._open.pop(attempt, None), attempt.job
        if run is None:
            return
        account = run.account
        if not job.ranks:  # they have turned out to be another job's
            self._changed[account.state.id] = run.before[1] if run.before else None
            self._idle |= {account.state.id: run.before} if run.before else {}
            return
        ended_at = max(view.gone_at or view.seen_at for view in job.ranks.values())
        account.close(ended_at, now, thresholds)
        self._charge(attempt, run, now, thresholds)
        saved = self._save(run, account.state, now)
        self._idle[account.state.id] = (KnownRun.of(account.state, account.started_at), saved)

    def expire(self, now: float) -> None:
        """Drop the runs that no attempt will continue, and the metrics of jobs that ended a while ago."""
        if now - self._expired_at < RECENT_SECONDS / 10:
            return
        self._expired_at = now
        kept = [
            (name, (known, saved))
            for name, (known, saved) in self._idle.items()
            if now - known.updated_at < (RESUMABLE_SECONDS if saved.is_resumable else RECENT_SECONDS)
        ]
        self._idle = dict(kept[-MAX_RESUMABLE:])
        self._gpu_seconds = {job: item for job, item in self._gpu_seconds.items() if now - item[1] < RECENT_SECONDS}
        self._goodput = {job: value for job, value in self._goodput.items() if job in self._gpu_seconds}

    def _begin(self, attempt: Attempt, now: float, thresholds: Thresholds) -> _OpenRun | None:
        """Open the account of a new attempt. Return None while it is too early to say which run it belongs to."""
        job, facts = attempt.job, AttemptFacts.of(attempt)
        may_wait = not job.is_closed and now - self._waiting_since.setdefault(attempt, now) < _WAIT_FOR_END_SECONDS
        idle = {name: known for name, (known, _) in self._idle.items()}
        if not (same := run_of_same_attempt(facts, idle)):
            stopped = {
                run.account.state.id: old
                for old, run in self._open.items()
                if run.account.state.name == facts.name and _has_stopped(old, now, thresholds)
            }
            for run_id, old in stopped.items():
                account = self._open[old].account
                idle[run_id] = KnownRun.of(account.state, account.started_at)._replace(is_over=True)
            has_failed_before = any(run.job == facts.job and not run.last.ended_cleanly for run in idle.values())
            followed = stopped.get(restarted_run(facts, idle) or "")
            if may_wait and (followed or (has_failed_before and job.missing_ranks())):
                return None
            if followed:  # some of its ranks never reported their end, as when their node has failed
                self.close(followed, now, thresholds)
                self._replaced.add(followed)
        self._waiting_since.pop(attempt, None)
        name = same or restarted_run(facts, idle)
        before = self._idle.pop(name) if name else None
        state = RunState.unpacked(before[1].state) if before else None
        charged = {name: loss.gpu_seconds for name, loss in state.losses.items()} if state else {}
        counted = state.gpu_seconds() if state else {}
        if state and before and same:
            account = RunAccount(state, before[0].started_at, job, is_resumed=True)
        elif state and before:
            account = RunAccount.restarted(state, before[0].started_at, job, facts)
        else:
            account = RunAccount.new(job, facts, self._tracker.wall_clock(), now)
        run = self._open[attempt] = _OpenRun(account, before, charged, counted)
        return run

    def _charge(self, attempt: Attempt, run: _OpenRun, now: float, thresholds: Thresholds) -> None:
        costs, ranks, has_gpus = run.account.costs(now, thresholds), attempt.job.world_size, run.account.state.has_gpus
        for name, gpu_seconds in costs.items():
            if change := gpu_seconds - run.charged.get(name, 0.0):
                self.charge(name, Charge(change, ranks, has_gpus), now)
        run.charged = costs

    def _save_seconds(self, run: _OpenRun, now: float) -> float:
        least, most = _SAVE_SECONDS
        by_age = min(max(_SAVE_SHARE * (now - run.account.started_at), least), most)
        return max(by_age, len(self._open) / _SAVED_PER_SECOND)

    def _save(self, run: _OpenRun, state: RunState, now: float) -> SavedRun:
        summary = state.summary(2 * self._save_seconds(run, now) + _LATE_SAVE_SECONDS)
        saved = self._changed[state.id] = SavedRun(summary, state.packed(), not state.last.ended_cleanly)
        run.saved_at = now
        # An estimate may be corrected later, and a counter cannot be. So it counts only what lasts: hangs and starts.
        estimated = {part: summary.gpu_seconds.get(part, 0.0) for part in ("hang", "startup", "restart")}
        parts, _ = self._gpu_seconds.get(state.job) or (dict.fromkeys(PARTS, 0.0), now)
        for part, value in (run.account.state.gpu_seconds() | estimated).items():
            if (more := value - run.counted.get(part, 0.0)) > 0:
                parts[part], run.counted[part] = parts[part] + more, value
        self._gpu_seconds[state.job], self._goodput[state.job] = (parts, now), summary.goodput
        return saved


def _has_stopped(attempt: Attempt, now: float, thresholds: Thresholds) -> bool:
    job = attempt.job
    is_silent = now - job.progress.seen_at > thresholds.silent_seconds
    return bool(job.ranks) and (is_silent or attempt.followed_at is not None or bool(job.ended_views()))

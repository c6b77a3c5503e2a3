"""Notices a job that fails at the same step after each restart."""

from dataclasses import dataclass, replace

from stallwatch.protocol.batch import run_of

from .. import tuning
from ..analysis.checkpoints import step_of
from ..analysis.finding import Finding
from ..state.attempt import Attempt


@dataclass
class _Failure:
    """The latest of `times` failures in a row at one step."""

    step: int
    times: int
    at: float
    restart_id: frozenset[str]  # see `_restart_id`


class RestartLoopDetector:
    """Counts the attempts of each job that fail at the same step in a row. At `limit`, it is a loop."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._last: dict[tuple[str, str], _Failure] = {}
        self._earlier: dict[Attempt, _Failure | None] = {}

    def check(self, attempt: Attempt, stall: Finding, now: float) -> Finding:
        """Return the hang or crash with its count of repeats, and as a page if the job is in a loop."""
        step, keys = step_of(attempt.job), _keys_of(attempt)
        if attempt not in self._earlier:
            self._last = {
                key: last
                for key, last in self._last.items()
                if now - last.at < tuning.RESTART_MEMORY_SECONDS + now - attempt.began_at
            }
            self._earlier[attempt] = max(filter(None, map(self._last.get, keys)), key=lambda f: f.at, default=None)
        if stall.owner in ("node", "infrastructure"):
            return stall  # moving the job may well help
        earlier, restart_id = self._earlier[attempt], _restart_id(attempt)
        times = (
            earlier.times + 1
            if earlier and earlier.step == step and earlier.restart_id != restart_id and _is_step_comparable(attempt)
            else 1
        )
        if stall.action == "none" and not stall.while_ending:
            return replace(stall, repeats=times - 1)  # it may yet pass
        self._last |= dict.fromkeys(keys, _Failure(step, times, now, restart_id))
        if times < self._limit:
            return replace(stall, repeats=times - 1)
        attempt.is_looping = True
        return replace(
            stall,
            repeats=times - 1,
            severity="page",
            impact=f"it fails after step {step:,} every time",
            evidence=[
                *stall.evidence,
                f"{times} attempts in a row have failed after step {step:,}. Restarts do not help.",
            ],
            next_steps=["Fix the fault, skip that step's data, or resume from an older checkpoint.", *stall.next_steps],
            is_looping=True,
        )

    def failures_before(self, attempt: Attempt) -> int:
        """Return how many attempts in a row had failed at the step where this one has."""
        earlier = self._earlier.get(attempt)
        is_same = earlier and earlier.step == step_of(attempt.job) and earlier.restart_id != _restart_id(attempt)
        return earlier.times if earlier and is_same else 0

    def restore(self, attempt: Attempt, failures: int, now: float) -> None:
        """Set the count of earlier failures for a replay, which has not seen them."""
        if failures:
            self._earlier[attempt] = _Failure(step_of(attempt.job), failures, now, frozenset(("an earlier restart",)))

    def forget(self, attempt: Attempt) -> None:
        if self._earlier.pop(attempt, attempt) is attempt:  # it did not fail, which ends the series
            for key in _keys_of(attempt):
                self._last.pop(key, None)


def _is_step_comparable(attempt: Attempt) -> bool:
    """Return whether a failure at the same step shows that the job has got no further.

    Where steps are counted from each start, a job with a leak also fails at one step, but gets further every time.
    """
    views = attempt.job.distinct_views()
    ran = max(view.report.age - view.report.activity.idle_seconds for view in views) - attempt.job.start_up_seconds
    return ran < tuning.NO_PROGRESS_SECONDS or any(v.saver and v.saver.counts_from_start for v in views)


def _restart_id(attempt: Attempt) -> frozenset[str]:
    """Return a value that a restart changes. The runs of a sweep, which may all fail at their first step, share it."""
    scheduled = [item for view in attempt.job.ranks.values() if (item := view.identity.seat)]
    pods = attempt.exporters if any(item.namespace for item in scheduled) else ()
    return frozenset((*(item.restarts for item in scheduled), *pods))


def _keys_of(attempt: Attempt) -> list[tuple[str, str]]:
    """Return what links a job's attempts: one `run`, or one scheduler's job. A script tried again by hand has none."""
    scheduled = (view.identity.seat for view in attempt.job.ranks.values())
    owners = {item.slurm_job or item.namespace for item in scheduled if item} - {""}
    return [
        *(("run", run_of(name)) for name in attempt.exporters if name.startswith("run-")),
        *((attempt.job.name, owner) for owner in owners),
    ]

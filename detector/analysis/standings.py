"""Where each rank stands: now, or at the moment when the job began to die."""

from stallwatch.messages import Wait
from stallwatch.ring import Lane

from . import endings
from .diagnosis import has_left
from .job import JobState, RankView
from .wait_graph import Standing

SETTLED_SECONDS = 1.0
"""A shorter wait is part of training, and reports from different nodes are not simultaneous enough to judge it."""


def live_standings(job: JobState, views: list[RankView]) -> dict[int, Standing]:
    if any(view.frontier.wait for view in views):
        standings = {view.rank: _live(job, view, view.frontier.wait) for view in views}
    else:
        # A job can wait where no hook sees it, on a future or by polling. Then what is pending is the best guide.
        standings = {view.rank: _live(job, view, _oldest_pending(view)) for view in views}
    return _without_leavers_waits(standings)


def _live(job: JobState, view: RankView, wait: Wait | None) -> Standing:
    is_frozen = view.ending is not None or view.activity.stopped_seconds is not None
    waited = min(wait.age, view.activity.idle_seconds, view.seen_at - job.resumed_at) if wait else 0.0
    if waited < SETTLED_SECONDS or is_frozen:
        return Standing(view, view.frontier.reached, is_frozen=is_frozen)
    return Standing(view, view.frontier.reached, wait, waited)


def _oldest_pending(view: RankView) -> Wait | None:
    if view.report.identity.gpu_model is not None:
        return None  # only on the host does `pending` mean that it has not finished
    pending = [op for op in view.frontier.recent if op.state == "pending" and op.lane == Lane.COLLECTIVES]
    oldest = max((op for op in pending if not op.side_thread), key=lambda op: op.age, default=None)
    return Wait([oldest], oldest.age) if oldest else None


def _without_leavers_waits(standings: dict[int, Standing]) -> dict[int, Standing]:
    """On NCCL, destroying a group waits for the peers. If they still need this rank, it is the one at fault."""
    if not any(s.wait and s.wait.operations[0].lane == Lane.DESTROY for s in standings.values()):
        return standings
    awaited = list({op.channel: op for s in standings.values() if s.wait for op in s.wait.operations}.values())
    return {
        rank: Standing(standing.view, standing.reached)
        if standing.wait and standing.wait.operations[0].lane == Lane.DESTROY and has_left(standing.view, awaited)
        else standing
        for rank, standing in standings.items()
    }


def standings_at_death(job: JobState, time: float | None) -> dict[int, Standing]:
    """With a `time`, whatever was issued later does not count: a late rank often arrives after its peers gave up."""
    standings = {}
    for rank, view in job.ranks.items():
        frontier = view.frontier
        wait, until = frontier.wait, view.ended_at or view.seen_at
        began = view.seen_at - wait.age if wait else 0.0
        if frontier.failed:
            wait, until = frontier.failed, view.seen_at - frontier.failed_age
            began = until - wait.age
        reached = dict(frontier.reached)
        if time is not None:
            until = min(until, time)
            wait = wait if began <= time else None
            for operation in frontier.recent:
                if view.seen_at - operation.age > time:
                    reached[operation.channel] = min(reached.get(operation.channel, 0), operation.seq - 1)
        is_frozen = view.activity.stopped_seconds is not None or bool(
            view.ending and endings.is_clean(view.ending) and not frontier.failed
        )
        if view.report.recording:
            standings[rank] = Standing(view, reached, wait, max(0.0, until - began) if wait else 0.0, is_frozen)
    return standings


def without_stale(
    job: JobState, standings: dict[int, Standing], time: float, silent_seconds: float
) -> dict[int, Standing]:
    """A report from before `time` does not say where a rank stood then, if it was still moving or has been silent."""
    if job.hindsight:
        return standings
    now = max(view.seen_at for view in job.ranks.values())

    def is_stale(view: RankView) -> bool:
        was_moving = view.activity.idle_seconds < SETTLED_SECONDS
        return view.seen_at < time and not view.ending and (was_moving or job.is_silent(view, now, silent_seconds))

    return {rank: standing for rank, standing in standings.items() if not is_stale(standing.view)}

"""How far each rank has come and what it waits in: at present, or at the moment when the job began to fail."""

from collections.abc import Collection
from functools import cache

from msgspec.structs import replace

from stallwatch.protocol.batch import Operation, Wait
from stallwatch.ring import Lane

from ... import tuning
from ...state.job import JobState
from ...state.rank_view import RankView
from . import exit_status
from .rank_diagnosis import has_left, is_gpu_position_stale, queued_by
from .wait_graph import RankPosition, WaitGraph


def live_positions(job: JobState, views: list[RankView]) -> dict[int, RankPosition]:
    """Return the present positions of `views`, by rank."""
    if any(view.state.frontier.wait for view in views):
        positions = {view.rank: _live(job, view, view.state.frontier.wait) for view in views}
    else:
        # A job can wait where no hook sees it, on a future or by polling. Then what is pending is the best guide.
        positions = {view.rank: _live(job, view, _oldest_pending(view)) for view in views}
    return _with_unseen_gpu_waits(job, _without_early_destroy_waits(positions))


def _live(job: JobState, view: RankView, wait: Wait | None) -> RankPosition:
    """Return a rank's position. A short wait does not count, nor does that of a stopped or dead rank."""
    activity = view.activity
    is_frozen = view.ending is not None or activity.stopped_seconds is not None
    waited = min(wait.age, activity.idle_seconds, view.seen_at - job.resumed_at) if wait else 0.0
    if waited < tuning.MIN_WAIT_SECONDS or is_frozen:
        return RankPosition(view, None, is_frozen=is_frozen)
    return RankPosition(view, None, wait, waited)


def _oldest_pending(view: RankView) -> Wait | None:
    """Return the oldest unfinished collective of a rank without a GPU, as if it waited in that."""
    if view.identity.gpu_model is not None:
        return None  # only on the host does `pending` mean that it has not finished
    pending = [op for op in view.frontier.recent if op.state == "pending" and op.lane == Lane.COLLECTIVES]
    oldest = max((op for op in pending if not op.side_thread), key=lambda op: op.age, default=None)
    return Wait([oldest], oldest.age) if oldest else None


def _with_unseen_gpu_waits(job: JobState, positions: dict[int, RankPosition]) -> dict[int, RankPosition]:
    """Add the waits on GPUs that no record shows.

    A wait in C++ is not seen, but a rank whose GPU has begun a collective that a peer's has not is likely to be in one.
    A rank whose GPU cannot be asked is taken to have come as far as its host, if that leaves somebody else to wait for.
    """
    stale = {rank: p for rank, p in positions.items() if not p.is_frozen and is_gpu_position_stale(p.view)}
    if not stale:
        return _guess_waits(job, positions)
    queued = {rank: queued_by(position.view) for rank, position in positions.items()}
    guessed = _guess_waits(job, positions | {rank: RankPosition(p.view, queued[rank]) for rank, p in stale.items()})
    if set(WaitGraph(guessed).culprits()) - stale.keys():
        return guessed

    @cache
    def least_queued(channel: str) -> int:
        return min((counts[channel] for counts in queued.values() if channel in counts), default=0)

    def still_holds(wait: Wait | None) -> bool:
        """Return whether an old wait must still hold, because some member's host has not queued its operation."""
        operations = (op for op in wait.operations if op.peer is None) if wait else ()
        return any(op.seq > least_queued(op.channel) for op in operations)

    ended = {rank: RankPosition(p.view, p.reached) for rank, p in stale.items() if not still_holds(p.wait)}
    return _guess_waits(job, positions | ended, skipped=stale.keys())


def _guess_waits(
    job: JobState, positions: dict[int, RankPosition], skipped: Collection[int] = ()
) -> dict[int, RankPosition]:
    """Let each rank without a wait, whose GPU has begun a collective that a peer's has not, wait in that."""
    begun = {
        rank: operations
        for rank, position in positions.items()
        if position.wait is None and position.view.identity.gpu_model and not position.is_frozen
        if rank not in skipped
        and (operations := [op for op in position.view.state.frontier.recent if _has_begun(op, position)])
    }
    groups = {op.channel: positions[rank].view.frontier.groups[op.group] for rank in begun for op in begun[rank]}
    slowest = {
        channel: min(positions[rank].reached.get(channel, 0) for rank in group.members if rank in positions)
        for channel, group in groups.items()
    }
    guessed = {}
    for rank, operations in begun.items():
        first_missed = {op.channel: op for op in reversed(operations) if slowest[op.channel] < op.seq}
        if missed := list(first_missed.values()):
            guessed[rank] = _live(job, positions[rank].view, Wait(missed, max(op.age for op in missed)))
            guessed[rank] = replace(guessed[rank], counts=positions[rank].counts)
    # A guess must not make a deadlock.
    return positions | guessed if guessed and not WaitGraph(positions | guessed).deadlocks() else positions


def _has_begun(operation: Operation, position: RankPosition) -> bool:
    is_pending = operation.state == "pending" and operation.lane == Lane.COLLECTIVES and not operation.side_thread
    return is_pending and operation.seq <= position.reached.get(operation.channel, 0)


def _without_early_destroy_waits(positions: dict[int, RankPosition]) -> dict[int, RankPosition]:
    """Drop the wait of a rank that is destroying a group in which its peers still need it.

    On NCCL, destroying a group waits for the peers, but it is this rank that is at fault.
    """
    if not any(p.wait and p.wait.operations[0].lane == Lane.DESTROY for p in positions.values()):
        return positions
    awaited = list({op.channel: op for p in positions.values() if p.wait for op in p.wait.operations}.values())
    return {
        rank: RankPosition(position.view, position.reached)
        if position.wait and position.wait.operations[0].lane == Lane.DESTROY and has_left(position.view, awaited)
        else position
        for rank, position in positions.items()
    }


def positions_at_crash(job: JobState, time: float | None) -> dict[int, RankPosition]:
    """Return the last positions of all ranks, in which a failed operation counts as a wait.

    With a `time`, whatever was issued later does not count: a late rank often arrives after its peers gave up.
    """
    positions = {}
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
            view.ending and exit_status.is_clean(view.ending) and not frontier.failed
        )
        if view.fixed.recording:
            positions[rank] = RankPosition(view, reached, wait, max(0.0, until - began) if wait else 0.0, is_frozen)
    return _with_unseen_gpu_waits(job, positions) if job.has_processes else positions


def without_stale(
    job: JobState, positions: dict[int, RankPosition], time: float, silent_seconds: float
) -> dict[int, RankPosition]:
    """Drop the ranks whose positions at `time` are unknown.

    Those last reported before `time`, and were still moving then or have been silent since.
    """
    if not job.has_durations:
        return positions
    now = max(view.seen_at for view in job.ranks.values())

    def is_stale(view: RankView) -> bool:
        was_moving = view.activity.idle_seconds < tuning.MIN_WAIT_SECONDS
        return view.seen_at < time and not view.ending and (was_moving or job.is_silent(view, now, silent_seconds))

    return {rank: position for rank, position in positions.items() if not is_stale(position.view)}

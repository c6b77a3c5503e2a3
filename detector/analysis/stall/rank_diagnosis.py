"""Diagnoses one rank that others wait for: whether it is stuck, quiet or working, and why."""

import signal
from dataclasses import dataclass, field, replace
from enum import IntEnum

from stallwatch.config.thresholds import Thresholds
from stallwatch.incident import Owner
from stallwatch.protocol.batch import GPU_ERROR, ExceptionInfo, Frame, Operation, Stack
from stallwatch.ring import WORLD_TITLE, Lane
from stallwatch.text import format

from ... import tuning
from ...state.job import shortened
from ...state.rank_view import RankView
from .. import advice
from . import exit_status

_STACK_FRAMES = 4
_GPU_STALLED = "has a GPU that does not advance"


class State(IntEnum):
    """How sure it is that a rank will not go on by itself. The higher, the sooner its hang pages."""

    DECLARED = 0  # inside a phase, within its limit
    WORKING = 1  # it shows signs of work
    QUIET = 2  # it shows none
    STUCK = 3  # there is proof, such as a stopped or dead process


@dataclass(frozen=True)
class Diagnosis:
    """The state of one rank, its cause, and the words for both."""

    view: RankView
    state: State
    cause: str
    phrase: str  # follows the rank's name
    seconds: float  # how long this state has been seen
    location: str | None = None
    evidence: list[str] = field(default_factory=list)
    owner: Owner = "job"
    needs_long_stall: bool = False  # a healthy driver can hold up the probe for a while too
    host_seconds: float = 0.0  # since its host's last sign of work, if its GPU has run out of work since
    advice: str = ""  # what to do, if that is more exact than the advice for its cause


def diagnose(
    view: RankView, awaited: list[Operation], stall_seconds: float, thresholds: Thresholds, is_gpu_frozen: bool
) -> Diagnosis:
    """Return the diagnosis of a rank whose peers have waited in the operations `awaited` for `stall_seconds`."""
    diagnosis = _proof(view, awaited, is_gpu_frozen) or (
        _without_proof(view, awaited, stall_seconds, thresholds)
        if view.has_process
        else _from_position(view, awaited, stall_seconds)
    )
    return replace(diagnosis, evidence=[*diagnosis.evidence, *describe_stacks(view)])


def diagnose_ending(view: RankView) -> Diagnosis:
    """Return the diagnosis of a rank that has exited, was killed or has raised."""
    assert view.ending
    ending = view.ending
    cause, phrase = exit_status.explain(ending)
    if ending.raised:
        return _raised(view, ending.raised, cause, phrase, ending.age)
    evidence = [f"{view.title} {phrase}{' with status 0' if cause == 'exited_early' else ''}{_after_step(view)}."]
    if view.has_process and ending.oom_killed:
        evidence.append("The count of out-of-memory kills in its cgroup rose as it died.")
    elif view.has_process and ending.signal is None and ending.exit_code is None:
        evidence.append("Its exit status is unknown: its parent collected it before the exporter could read it.")
    owner: Owner = "unknown" if cause == "process_died" and not ending.exit_code else "job"
    diagnosis = Diagnosis(view, State.STUCK, cause, phrase, ending.age, last_known_location(view), evidence, owner)
    return diagnosis if view.has_process else replace(diagnosis, advice=advice.for_logged_exit(ending))


def _raised(view: RankView, raised: ExceptionInfo, cause: str, phrase: str, seconds: float) -> Diagnosis:
    known, raised = exit_status.own_signature(raised), exit_status.own_exception(raised)
    evidence = [f"{view.title}{_after_step(view)}: {exit_status.quote(raised)}"]
    origin = raised.origin
    if origin and known and known.role == "cause" and exit_status.signature_of(origin) is known:
        evidence.append(f"It began with {exit_status.quote(origin)}")
    diagnosis = Diagnosis(view, State.STUCK, cause, phrase, seconds, raised.location, evidence)
    if known:
        diagnosis = replace(diagnosis, owner=known.owner, advice=known.next)
    if diagnosis.owner == "node":  # whichever line ran next is not to blame
        return replace(diagnosis, location=None)
    if raised.type == GPU_ERROR:
        evidence.append(
            "CUDA reports a kernel's error at a later call. CUDA_LAUNCH_BLOCKING=1 shows the kernel's line."
        )
    return diagnosis


def has_left(view: RankView, awaited: list[Operation]) -> bool:
    """Return whether the rank has destroyed a group in which others still expect it."""
    frontier = view.frontier
    last = min(frontier.recent, key=lambda op: op.age, default=None)
    if last is None or last.lane != Lane.DESTROY or _has_queued_operations(view):
        return False
    is_world = frontier.groups[last.group].title == WORLD_TITLE
    known = {channel.partition("/")[0] for channel in frontier.reached}
    return any(
        op.lane != Lane.DESTROY and (op.group == last.group or (is_world and op.group in known)) for op in awaited
    )


def _has_queued_operations(view: RankView) -> bool:
    """Return whether its GPU has yet to reach queued operations, although its host may be done."""
    return view.frontier.device_behind and view.gone_at is None and queued_by(view) != view.frontier.reached


def _proof(view: RankView, awaited: list[Operation], is_gpu_frozen: bool) -> Diagnosis | None:
    """Return the diagnosis if something proves that the rank is stuck."""
    activity, name = view.activity, f"Rank {view.rank}"
    ending = None if view.ending and exit_status.is_clean(view.ending) and _has_queued_operations(view) else view.ending
    if ending and not ending.cancelled and not exit_status.is_victim(view) and not _ended_in_cleanup(view):
        return diagnose_ending(view)
    if view.fixed.gpu_error:
        error = ExceptionInfo(GPU_ERROR, view.fixed.gpu_error)
        cause, phrase = exit_status.explain_exception(error)
        return _raised(view, error, cause, phrase if cause == "ecc" else "has a CUDA error", activity.idle_seconds)
    if activity.stopped_seconds is not None:
        evidence = [f"{name} (pid {view.fixed.pid}) has been stopped for {format.duration(activity.stopped_seconds)}."]
        location = stack_location(view) or last_known_location(view)
        return Diagnosis(
            view, State.STUCK, "process_stopped", "is stopped", activity.stopped_seconds, location, evidence, "unknown"
        )
    if has_left(view, awaited):
        if raised := activity.handling or view.report.activity.handling:
            cause = exit_status.cause_of_exception(raised)
            return _raised(view, raised, cause, f"raised {raised.type}", activity.idle_seconds)
        evidence = [f"{name} has destroyed its process group{_after_step(view)}."]
        location = last_known_location(view)
        return Diagnosis(view, State.STUCK, "exited_early", "left early", activity.idle_seconds, location, evidence)
    if activity.inside == "loader" and activity.child_stopped_seconds is not None:
        evidence = [f"{name} waits for a batch, and one of its worker processes is stopped."]
        phrase, seconds = "has a stopped data loader worker", activity.child_stopped_seconds
        return Diagnosis(view, State.STUCK, "data_loader", phrase, seconds, _location(view), evidence)
    # Start-up, a phase and a compile may load kernels, which can hold up all streams.
    may_load_kernels = activity.starting_up or activity.phase is not None or activity.inside == "compile"
    if is_gpu_frozen and not may_load_kernels:
        idle = activity.idle_seconds
        evidence = [
            f"The GPU of rank {view.rank} has finished none of its queued work for {format.duration(idle)}. "
            "It also fails a probe on an empty stream, which its peers' GPUs pass."
        ]
        return Diagnosis(view, State.STUCK, "unknown", _GPU_STALLED, idle, None, evidence, "unknown", True)
    return None


def _ended_in_cleanup(view: RankView) -> bool:
    """Return whether the launcher ended it after it had stalled, so that its exit is not the cause."""
    assert view.ending
    was_signalled = exit_status.stop_signal(view.ending) is not None or view.ending.signal == signal.SIGKILL
    return (
        was_signalled
        and view.activity.idle_seconds > tuning.CLEANUP_IDLE_SECONDS
        and not view.ending.oom_killed
        and not view.frontier.wait
    )


def _without_proof(view: RankView, awaited: list[Operation], stall_seconds: float, thresholds: Thresholds) -> Diagnosis:
    """Return the diagnosis of a rank that is alive, from what it was last seen doing."""
    activity, name, location = view.activity, f"Rank {view.rank}", _location(view)
    quiet = activity.quiet_seconds
    # On a loaded node a heartbeat can be late. The GIL explains a pause only if it was held for most of it.
    holds_gil = activity.pulse_age >= max(tuning.HELD_GIL_SECONDS, quiet / 2)
    cause, doing, stuck = {
        "loader": ("data_loader", "is loading data", "is stuck in its data loader"),
        "gc": ("gc", "is collecting garbage", "is stuck collecting garbage"),
    }.get(activity.inside or "", ("user_code", "is busy in its own code", "is stuck in its own code"))

    def result(state: State, phrase: str, why: str, seconds: float = quiet) -> Diagnosis:
        return Diagnosis(view, state, cause, phrase, seconds, location, [f"{name} {why}."])

    if phase := activity.phase:
        limit = format.duration(phase.timeout_seconds)
        why = f"has been in its declared phase for {format.duration(phase.age)}, with a limit of {limit}"
        if phase.age <= phase.timeout_seconds:
            return result(State.DECLARED, f"is in the phase {phase.name!r}", why)
        return result(State.STUCK, f"has overrun the phase {phase.name!r}", why, phase.age)
    if activity.inside == "compile":
        return result(State.WORKING, "is compiling", "is inside torch.compile")
    if activity.starting_up:
        return result(State.WORKING, "is still starting up", "has not finished a training step yet")
    if quiet < min(stall_seconds / 2, thresholds.quiet_seconds):
        return result(State.WORKING, doing, f"is working: {activity.last_sign or 'it communicates with other ranks'}")
    if may_wait_unseen(view, awaited):
        why = "has work queued on its GPU, and is inside a native call that holds the GIL, as when the queue is full"
        return replace(result(State.QUIET, _GPU_STALLED, why), cause="unknown", owner="unknown")
    if holds_gil and activity.inside != "gc":
        cause = "gil_held"
        why = f"has run no Python on any thread for {format.duration(activity.pulse_age)}: a native call holds the GIL"
        return result(State.QUIET, "holds the GIL", why)
    if view.frontier.device_behind and not holds_gil:
        why = f"has work queued on its GPU, which has reached no collective or step for {format.duration(quiet)}"
        if view.frontier.device_answers:
            why += ". The GPU still runs a probe on another stream, so a long or endless kernel is likely"
        return replace(result(State.QUIET, _GPU_STALLED, why), cause="unknown", owner="unknown")
    if wait := view.frontier.wait:
        why = f"is still inside {wait.operations[0].name}, which its peers have finished"
        return replace(
            result(State.QUIET, f"does not leave {wait.operations[0].name}", why), cause="unknown", owner="unknown"
        )
    why = f"has shown no sign of work for {format.duration(max(quiet, activity.host_quiet_seconds))}{_after_step(view)}"
    return replace(result(State.QUIET, stuck, why), host_seconds=activity.host_quiet_seconds)


def _after_step(view: RankView) -> str:
    return f", after step {view.report.activity.step}" if view.has_process else ""


def _from_position(view: RankView, awaited: list[Operation], stall_seconds: float) -> Diagnosis:
    """Return the diagnosis of a rank of which only the position is known, and not what kept it there."""
    if wait := view.frontier.wait:
        name = wait.operations[0].name
        phrase, why = f"does not leave {name}", f"is still inside {name}, which its peers have finished"
        why += ": its GPU has stopped, or no longer answers"
    else:
        name = next((op.name for op in awaited if op.peer is None), "a send or a receive")
        phrase, why = f"does not reach {name}", "has nothing pending, so it stalled outside the collectives"
    location = last_known_location(view)
    return Diagnosis(view, State.STUCK, "unknown", phrase, stall_seconds, location, [f"{view.title} {why}."], "unknown")


def _location(view: RankView) -> str | None:
    """Return the user's line of code at which a live rank, or the loader worker that it waits for, is."""
    if view.activity.pulse_age >= tuning.HELD_GIL_SECONDS:
        return stack_location(view)  # the side thread's last sample is from before the call that stopped it
    in_worker = _user_line(_fetching_workers(view)) if view.activity.inside == "loader" else None
    return in_worker or view.activity.location


def stack_location(view: RankView) -> str | None:
    """Return the innermost line of the user's code in the stack of the training thread."""
    return _user_line([stack for stack in view.stacks if stack.role == "training"])


def last_known_location(view: RankView) -> str | None:
    """Return the line of a rank that cannot be asked: where it waited, left its group or sat still."""
    frontier, activity = view.frontier, view.report.activity
    if frontier.wait:
        return frontier.wait.operations[0].location
    last = min(frontier.recent, key=lambda op: op.age, default=None)
    if last and last.lane == Lane.DESTROY:
        return last.location
    sat_still = activity.quiet_seconds - activity.pulse_age > tuning.SAT_STILL_SECONDS
    return activity.location if sat_still and not (view.ending and exit_status.is_clean(view.ending)) else None


def is_gpu_position_stale(view: RankView) -> bool:
    """Return whether its GPU may have come further than is known, because its side thread cannot get the GIL.

    DTensor and some extensions keep the GIL while they launch a kernel, and a full queue blocks them there.
    """
    activity = view.activity
    is_held = activity.pulse_age >= tuning.HELD_GIL_SECONDS and activity.stopped_seconds is None
    return is_held and view.has_process and view.frontier.device_behind


def queued_by(view: RankView) -> dict[str, int]:
    """Return how far its host has come in each channel."""
    queued = dict(view.frontier.reached)
    for operation in view.frontier.recent:
        queued[operation.channel] = max(queued.get(operation.channel, 0), operation.seq)
    return queued


def may_wait_unseen(view: RankView, awaited: list[Operation]) -> bool:
    """Return whether its GPU may be waiting like its peers': its host has queued all the collectives they wait in."""
    queued = queued_by(view) if is_gpu_position_stale(view) else None
    return queued is not None and all(op.peer is None and queued.get(op.channel, 0) >= op.seq for op in awaited)


def _fetching_workers(view: RankView) -> list[Stack]:
    return [s for s in view.stacks if s.role == "child" and any(frame.function.endswith("fetch") for frame in s.frames)]


def _user_line(stacks: list[Stack]) -> str | None:
    return next((f"{frame.file}:{frame.line}" for stack in stacks for frame in stack.frames if frame.is_users), None)


def describe_stacks(view: RankView) -> list[str]:
    """Return a line of evidence for each of the rank's threads that matter."""
    others = [s for s in view.stacks if s.role == "thread" and any(frame.is_users for frame in s.frames)]
    shown = [*(s for s in view.stacks if s.role == "training"), *_fetching_workers(view), *others]
    return shortened(
        (f"Stack of rank {view.rank}, {stack.thread}: {describe_frames(stack.frames)}" for stack in shown), most=3
    )


def describe_frames(whole: list[Frame]) -> str:
    """Return the innermost frame and then the user's frames, on one line."""
    frames = [frame for index, frame in enumerate(whole) if index == 0 or frame.is_users]
    frames = frames if len(frames) > 1 or any(frame.is_users for frame in frames) else whole
    return " < ".join(f"{frame.function} ({frame.file}:{frame.line})" for frame in frames[:_STACK_FRAMES])

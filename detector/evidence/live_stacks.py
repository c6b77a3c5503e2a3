"""Groups the answers of a job's ranks by where in the user's code they are."""

from collections import defaultdict
from functools import cache

import msgspec

from stallwatch.protocol.batch import Stack
from stallwatch.protocol.stacks import STACKS_VERSION, AlikeRanks, JobStacks, UnansweredRanks

from ..state.rank_view import RankView
from .charts.positions import INSIDE, relevant_stacks
from .inquiries import Inquiry

_MAX_GROUPS = 100


def group_stacks(inquiry: Inquiry, now: float, silent_seconds: float) -> JobStacks:
    """Return the stacks that an inquiry has got, with the odd ranks first, and the ranks that did not answer."""
    job, decode = inquiry.attempt.job, cache(_decoded)
    alike: defaultdict[tuple[str, object], list[RankView]] = defaultdict(list)
    samples: dict[tuple[str, object], list[Stack]] = {}
    unanswered: defaultdict[str, list[RankView]] = defaultdict(list)
    for rank, view in sorted(job.ranks.items()):
        answer = inquiry.answers[rank].answer if rank in inquiry.answers else None
        stacks, shape, location = decode(answer.stacks if answer else b"")
        if stacks:
            key = (_doing(view) + location, shape)
            alike[key].append(view)
            samples.setdefault(key, stacks)
        if not (answer and stacks) or answer.is_from_outside:
            is_silent = answer is None and job.is_silent(view, now, silent_seconds)
            unanswered[_reason(view, is_silent, was_reached=answer is not None)].append(view)
    groups = [AlikeRanks(*_named(views), key[0], samples[key]) for key, views in alike.items()]
    groups.sort(key=lambda group: (len(group.ranks), group.doing.startswith("waiting")))
    if len(groups) > _MAX_GROUPS:
        rest = [job.ranks[rank] for group in groups[_MAX_GROUPS // 2 : -_MAX_GROUPS // 2] for rank in group.ranks]
        groups[_MAX_GROUPS // 2 : -_MAX_GROUPS // 2] = [AlikeRanks(*_named(rest), "in many other places", [])]
    silent = [UnansweredRanks(*_named(views), reason) for reason, views in unanswered.items()]
    if missing := job.missing_ranks():
        silent.append(UnansweredRanks(sorted(missing), [], "no exporter has reported it"))
    return JobStacks(STACKS_VERSION, job.name, job.display_name, job.world_size, groups, silent)


def _decoded(packed: bytes) -> tuple[list[Stack], object, str]:
    """Return a rank's stacks, a value that is equal for ranks at the same lines, and the innermost of those lines.

    Frames in libraries are not compared, since they differ from moment to moment in a rank that is working.
    """
    try:
        stacks = relevant_stacks(msgspec.msgpack.decode(packed, type=list[Stack]))
    except (msgspec.MsgspecError, UnicodeError):  # an exporter packed them, and nothing has checked them yet
        stacks = []
    frames = [frame for stack in stacks if stack.role == "training" for frame in stack.frames]
    own = [frame for frame in frames if frame.is_users] or frames
    location = f" at {own[0].file}:{own[0].line} in {own[0].function}" if own else ""
    return stacks, tuple((frame.file, frame.line) for frame in own), location


def _doing(view: RankView) -> str:
    if view.activity.stopped_seconds is not None:
        return "stopped"
    if wait := view.frontier.wait:
        return f"waiting in {wait.operations[0].name}"
    return INSIDE.get(view.activity.inside or "", "running")


def _reason(view: RankView, is_silent: bool, was_reached: bool) -> str:
    if view.ending:
        return "its process has ended" if view.gone_at is not None else "it is exiting"
    if is_silent:
        return "its exporter is silent"
    if view.activity.stopped_seconds is not None:
        return "its process is stopped"
    if not view.fixed.recording:
        return "its hooks are off"
    return "its Python does not run, as when native code holds the GIL" if was_reached else "its exporter was too slow"


def _named(views: list[RankView]) -> tuple[list[int], list[str]]:
    return sorted(view.rank for view in views), sorted({view.node for view in views})

"""The guards that keep a proposal from starting. They count from the action log, so a restart resets none."""

from collections import Counter
from dataclasses import dataclass
from fnmatch import fnmatchcase

from stallwatch.config.settings import Settings
from stallwatch.text import format

from .action_log import ActionLog
from .cluster_view import ClusterView
from .records import Action


@dataclass(frozen=True)
class Blocker:
    """Why a proposal must wait."""

    reason: str
    needs_person: bool = False  # only an approval lifts it; otherwise it ends when its reason does


def protected_among(nodes: list[str], settings: Settings) -> list[str]:
    """Return those of the nodes that `remediation.protected_nodes` matches."""
    return [node for node in nodes if any(fnmatchcase(node, p) for p in settings.remediation.protected_nodes)]


def blocker_of(
    action: Action, action_log: ActionLog, cluster_view: ClusterView, settings: Settings, now: float
) -> Blocker | None:
    """Return why the action may not start, or None if it may. An approval overrides all but protection and a pause."""
    if matched := protected_among(action.nodes, settings):
        return Blocker(f"{format.names(matched)} is protected")
    if action_log.paused_by:
        return Blocker(f"{action_log.paused_by} has paused all actions")
    if action.approved_by:
        return None
    if reason := action.needs_approval or _circuit_breaker(action, action_log, settings, now):
        return Blocker(reason, needs_person=True)
    job = cluster_view.job_on(action.job, action.nodes)
    if action.is_for_slowness and job and job.condition == "moving" and not job.can_save:
        return Blocker("the job cannot be asked for a checkpoint, so stopping it needs approval")
    if reason := _exceeded_limit(action, action_log, cluster_view, settings, now):
        return Blocker(reason)
    if settings.mode == "approve":
        return Blocker("the mode is approve")
    if action.nodes and cluster_view.are_nodes_reconnecting:
        return Blocker("other nodes may have the same fault, and have yet to report after an outage")
    return None


def release_blocker(node: str, action_log: ActionLog, settings: Settings, now: float) -> str:
    """Return why a node that has passed its test may not be released without a person, or ""."""
    rules = settings.remediation
    if protected_among([node], settings):
        return "it is protected"
    if action_log.paused_by:
        return f"{action_log.paused_by} has paused all actions"
    if settings.mode != "auto":
        return f"the mode is {settings.mode}"
    since = now - rules.budget_seconds
    released = {(name, at) for action in action_log.actions for name, at in action.readmitted.items() if at > since}
    if len(released) >= rules.budget:
        budget = f"{format.count(rules.budget, 'node')} in {format.duration(rules.budget_seconds)}"
        return f"the budget of {budget} is spent on other releases (remediation.budget)"
    return ""


def _recent(action: Action, action_log: ActionLog, settings: Settings, now: float) -> list[Action]:
    """Return the other evictions that began within the budget's window.

    A dry run counts earlier dry runs, so that it shows what `auto` would do.
    """
    since = now - settings.remediation.budget_seconds
    return [
        other
        for other in action_log.actions
        if other.began_at and other.began_at > since and other.nodes and other.is_dry == action.is_dry
        if other.id != action.id
        and other.state != "withdrawn"
        and not (other.is_overruled and action_log.dismissal_of(other.incident))
    ]


def _circuit_breaker(action: Action, action_log: ActionLog, settings: Settings, now: float) -> str:
    """Return why the cause may not lie in the node, or "": many nodes show it, or it has followed the job."""
    if not action.nodes:
        return ""
    cause = action.incident.cause
    alike = [other for other in _recent(action, action_log, settings, now) if other.incident.cause == cause]
    nodes = {node for other in (*alike, action) for node in other.nodes}
    if len(nodes) >= settings.thresholds.many_nodes:
        return f"{len(nodes)} nodes have shown {cause}, which may have a common cause"
    moved = [
        other for other in alike if action.job and other.job == action.job and other.incident.id != action.incident.id
    ]
    if any(other.was_stopped and other.nodes != action.nodes for other in moved):
        return f"the job was already moved for {cause}, so the fault may follow the job"
    return ""


def _exceeded_limit(
    action: Action, action_log: ActionLog, cluster_view: ClusterView, settings: Settings, now: float
) -> str:
    """Return the limit that this eviction would exceed, or "": the budget or the capacity floor."""
    rules, recent = settings.remediation, _recent(action, action_log, settings, now)
    if not action.nodes:
        return ""
    out = {node for other in recent for node in other.nodes} if action.is_dry else action_log.nodes_out
    new = set(action.nodes) - out
    # Moving a second job off a node that is already out is part of the same eviction.
    moves = Counter((node, other.job) for other in recent for node in other.nodes)
    spent = sum(max(times for (node, _), times in moves.items() if node == name) for name in {n for n, _ in moves})
    is_same_eviction = not new and not any(other.job == action.job for other in recent)
    if not is_same_eviction and spent + len(action.nodes) > rules.budget:
        budget = f"{format.count(rules.budget, 'node')} in {format.duration(rules.budget_seconds)}"
        return f"the budget of {budget} is spent (remediation.budget)"
    node_count = len(cluster_view.nodes | out | new)
    allowed = max(int(node_count * (1 - rules.capacity_floor) + 1e-9), int(rules.capacity_floor < 1))
    if new and len(out | new) > allowed:
        return f"fewer than {rules.capacity_floor:.0%} of the nodes would be left (remediation.capacity_floor)"
    return ""

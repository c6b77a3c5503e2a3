"""The orders for ranks, and the directives for their `run`s.

They are derived from the action log on every tick, so each is repeated until it has been obeyed.
"""

from collections import defaultdict
from collections.abc import Set
from dataclasses import dataclass, field
from typing import Any

from stallwatch.config.settings import Settings
from stallwatch.protocol.replies import Directive, RankOrder
from stallwatch.ring import Stage, Verb

from ..incidents.evaluator import Evicting
from ..state.rank_view import RankView
from .action_log import ActionLog
from .cluster_view import ClusterView, JobSummary
from .records import Action

_HALT_SECONDS = 60.0


@dataclass
class Orders:
    """What the ranks and `run`s of all live actions must do."""

    by_ring: dict[str, RankOrder] = field(default_factory=dict)
    by_run: dict[str, list[Directive]] = field(default_factory=dict)
    # By checkpoint request, what ranks that wait at their checkpoint do next. With the value None they go on waiting,
    # and with no entry they resume training. It is None itself until the action log has been read.
    verbs: dict[int, int | None] | None = None
    stopping: set[str] = field(default_factory=set)  # the rings of ranks that an action is ending
    signalled: set[str] = field(default_factory=set)  # the rings of ranks that are saving in their own signal handler
    jobs: set[str] = field(default_factory=set)  # the names of the jobs that live actions concern

    @property
    def evicting(self) -> Evicting:
        return Evicting(frozenset(self.stopping), frozenset(self.signalled))

    def of_rings(self, rings: Set[str]) -> "Orders":
        """Return the part that another detector needs for these ranks of its jobs."""
        by_ring = {ring: self.by_ring[ring] for ring in rings if ring in self.by_ring}
        return Orders(by_ring, {}, self.verbs, self.stopping & rings, self.signalled & rings, self.jobs)

    def for_rank(self, view: RankView) -> RankOrder | None:
        """Return the order to send in reply to this rank's latest report, if there is one."""
        saver = view.saver
        if view.ending or saver is None:
            return None
        if saver.stage == Stage.HOLDING:
            verb = None if self.verbs is None else self.verbs.get(saver.request, Verb.GO_ON)
            return RankOrder(view.ring, saver.request, verb, 0.0) if verb else None
        order = self.by_ring.get(view.ring)
        return order if order and order.request != saver.request else None

    def for_run(self, exporter: str) -> list[Directive]:
        return self.by_run.get(exporter, [])

    def add_halt(self, action: Action) -> None:
        """Add the directives that stop a job for good."""
        for name in action.exporters:
            self.by_run.setdefault(name, []).append(Directive(action.id, "halt"))

    def add_move(self, action: Action, job: JobSummary, settings: Settings) -> None:
        """Add the orders and directives for the step that an action on this job is in."""
        rings: defaultdict[str, list[str]] = defaultdict(list)
        for rank in job.ranks:
            rings[rank.exporter].append(rank.ring)
        if action.state == "relaunch" or action.targets is not None:
            self.stopping |= job.rings
        elif action.has_signalled:
            self.signalled |= job.rings
        if action.state == "save" and action.request and not job.saves_on_signal:
            seconds = settings.remediation.save_seconds
            self.by_ring |= {ring: RankOrder(ring, action.request, Verb.SAVE, seconds) for ring in job.rings}
        leaving = {rank.exporter for rank in job.ranks if rank.node in action.nodes}
        for name, own in rings.items():
            verb: Any = None
            if action.state == "relaunch":
                verb = "moved" if action.backend != "local" else "leave" if name in leaving else "end_ranks"
            elif action.state == "save" and action.request and job.saves_on_signal:
                verb = "signal"
            if verb:
                self.by_run.setdefault(name, []).append(
                    Directive(f"{action.id}-{action.request:x}-{verb}", verb, own, action.is_saved)
                )


def orders_of(action_log: ActionLog, cluster_view: ClusterView, settings: Settings, now: float) -> Orders:
    orders = Orders(
        verbs={action.request: Verb.LEAVE if action.state == "relaunch" else None for action in action_log.live},
        jobs={action.job for action in action_log.live if action.job},
    )
    for action in action_log.actions:
        if action.origin == "loop" and action.state == "done" and now - action.changed_at < _HALT_SECONDS:
            orders.add_halt(action)
        elif action.state in ("save", "verify", "stop", "relaunch") and (job := cluster_view.attempt_of(action)):
            orders.add_move(action, job, settings)
    return orders

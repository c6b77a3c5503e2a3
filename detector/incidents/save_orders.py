"""The orders to save that need no action of remediation, because they harm no job.

They ask a failed job for a rescue, pass a request that some of a job's ranks have begun on to the others, and tell a
rank that its parameters must not be saved.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from stallwatch.protocol.replies import RankOrder
from stallwatch.ring import RescueStage, Stage, Verb

from ..analysis.corruption.divergence import distrusted_ranks
from ..analysis.finding import Finding
from ..analysis.rescues import rescue_verbs
from ..state.attempt import Attempt
from ..state.cluster import ClusterState
from ..state.rank_view import RankView

_RELAY_SECONDS = 5.0  # as long as the ranks wait for each other's votes
_SAVE_SECONDS = 1800.0
_STALLED_SECONDS = 1.0


@dataclass
class _AttemptOrders:
    rescue: dict[int, int] | None = None  # the verbs of the ranks that are not plain survivors
    distrusted: dict[int, int] | None = None  # by rank: the last step at which it was sound. None if that is not known
    relayed: dict[tuple[int, int], float] = field(default_factory=dict)  # by request and verb: when it was first seen

    def has_any(self, now: float) -> bool:
        is_relaying = any(now - seen_at < _RELAY_SECONDS for seen_at in self.relayed.values())
        return is_relaying or self.rescue is not None or self.distrusted is not None


class SaveOrders:
    """Holds the orders of each attempt that has any."""

    def __init__(self) -> None:
        self._orders: dict[Attempt, _AttemptOrders] = {}

    def update(self, attempt: Attempt, stall: Finding | None, cluster: ClusterState) -> None:
        """Order a rescue while the attempt will not go on by itself, and tell the replicas that are wrong."""
        replicas, orders = attempt.job.replicas, self._orders.get(attempt)
        if replicas.differences or (orders and orders.distrusted and replicas.has_compared_all):
            self._of(attempt).distrusted = distrusted_ranks(attempt.job)
        if attempt.failure and stall:
            self._of(attempt).rescue = rescue_verbs(stall, attempt.job, cluster)
        elif attempt in self._orders:
            self._orders[attempt].rescue = None

    def forget(self, attempt: Attempt) -> None:
        self._orders.pop(attempt, None)

    def note_requests(self, ranks: Iterable[tuple[Attempt, RankView]], now: float) -> None:
        """Note the requests to save that these ranks have begun."""
        for attempt, view in ranks:
            saver = view.saver
            if saver and saver.stage == Stage.AGREEING and saver.asks in (Verb.SAVE_AND_GO_ON, Verb.SAVE_AND_STOP):
                self._of(attempt).relayed.setdefault((saver.request, saver.asks), now)

    def has_any(self, now: float) -> bool:
        return any(orders.has_any(now) for orders in self._orders.values())

    def orders_for(self, ranks: Iterable[tuple[Attempt, RankView]], now: float) -> list[RankOrder]:
        due = {attempt: orders for attempt, orders in self._orders.items() if orders.has_any(now)}
        return [order for attempt, view in ranks if attempt in due and (order := _order_for(view, due[attempt], now))]

    def _of(self, attempt: Attempt) -> _AttemptOrders:
        return self._orders.setdefault(attempt, _AttemptOrders())


def _order_for(view: RankView, orders: _AttemptOrders, now: float) -> RankOrder | None:
    saver = view.saver
    if saver is None:
        return None
    # A ring holds one order, so these two are sent only until the rank has them.
    if orders.distrusted is not None and not (saver.by_signal or saver.stage == Stage.HOLDING):
        sound_step = orders.distrusted.get(view.rank)
        if saver.is_distrusted != (sound_step is not None):
            return RankOrder(view.ring, sound_step or 0, Verb.TRUST if saver.is_distrusted else Verb.DISTRUST, 0.0)
    if orders.rescue is not None and saver.step and saver.rescue in (RescueStage.READY, RescueStage.RUNNING):
        verb = orders.rescue.get(view.rank, Verb.RESCUE)
        # The verdict outlasts a hang that has cleared by a moment.
        if saver.rescue == RescueStage.RUNNING or view.state.activity.idle_seconds >= _STALLED_SECONDS:
            return RankOrder(view.ring, saver.step, verb, _SAVE_SECONDS)
    for (request, verb), seen_at in orders.relayed.items():
        if request != saver.request and now - seen_at < _RELAY_SECONDS:
            return RankOrder(view.ring, request, verb, _SAVE_SECONDS)
    return None

"""Saves when the detector asks, or at SIGTERM, on all ranks at the same step.

Each rank's side thread sets a *fence* at the rank's next step, which training does not pass until the ranks have
agreed, and votes for it. All ranks train on to the largest fence, check that everyone has arrived, and save. Then they
wait for the order to exit or to continue, so that no step is lost.
"""

import contextlib
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from stallwatch.ring import MOVED_STATUS, SAVES, Order, Stage, Verb

from .. import phase
from ..guard import state
from .progress import CheckpointProgress, say
from .store_vote import CheckpointAbandoned, SpoiledState, StoreVote, World, describe, poll
from .unplanned_saves import UnplannedSaves

if TYPE_CHECKING:
    from ..rescue.target import RescueTarget

AGREE_SECONDS = 5.0
ARRIVE_SECONDS = 20.0
HOLD_SECONDS = 120.0

_LEAVE_SECONDS = 1.0
_TWO_SAVERS = "it has two Checkpointers or save callbacks; give all its objects to one Checkpointer"


@dataclass
class _ActiveRequest:
    """One request, from its arrival until it has ended."""

    order: Order
    world: World
    fence: int
    began_at: float = field(default_factory=time.monotonic)
    decided: threading.Event = field(default_factory=threading.Event)
    step: int | None = None  # at which the ranks have agreed to save

    def vote(self, name: str) -> StoreVote:
        return StoreVote(self.world, f"request/{self.order.request:x}/{name}")


class _RequestReceiver:
    """The one object in this process that receives requests."""

    saver: "CheckpointRequests | None" = None
    last_stepper: "CheckpointRequests | None" = None  # the latest to have taken its first step


class CheckpointRequests:
    """Handles the checkpoint requests of one rank. `on_checkpoint_request` returns it, and only `step` is public.

    `non_finite` returns the name of a tensor that has diverged, if there is one. Then nothing is saved. `on_distrust`
    is called with the last sound step if this rank stops agreeing with its replicas. Whoever gives it must leave such
    a rank's parameters out of a save. `clean_up` is called after `save` if that has failed on any rank, while other
    ranks may still be in theirs. The other arguments are those of UnplannedSaves.
    """

    def __init__(
        self,
        save: Callable[[], object],
        non_finite: Callable[[], str | None] = lambda: None,
        rescue_target: "RescueTarget | None" = None,
        replaceable_handler: object = None,
        on_distrust: Callable[[int], None] | None = None,
        clean_up: Callable[[], None] = lambda: None,
    ) -> None:
        self._on_distrust, self._clean_up = on_distrust, clean_up
        self.done = 0
        self.progress = CheckpointProgress()
        self.is_saving = False
        self.stage = ""  # of the active request
        self.active_at = time.monotonic()  # when the rank last finished a step or a save
        self._non_finite = non_finite
        self._save = save
        self._lock = threading.Lock()
        self._active: _ActiveRequest | None = None
        self._begun: set[int] = set()
        self._has_stepped = self._has_second_saver = False
        self.unplanned = UnplannedSaves(self, rescue_target, replaceable_handler)

    @property
    def is_active(self) -> bool:
        return self._active is not None

    def step(self) -> None:
        """Count one step, and save if Stallwatch has asked for a checkpoint or the job has got SIGTERM.

        Call it once a step on every rank, when the step is complete. A save that fails is a warning, never an
        exception. After a save for an eviction, it raises SystemExit with status 75.
        """
        with self._lock:
            self.done += 1
            current = self._active
        self.active_at = time.monotonic()
        if _RequestReceiver.saver is self or self._take_over():
            self.progress.step(self.done)
            if not self._has_stepped:
                self._follow_last_stepper()
            self.unplanned.at_boundary(self.done)
        self._has_stepped = True
        if current is not None and self.done >= current.fence and not self.unplanned.has_pending_gradients:
            self._at_fence(current)

    def start_at(self, done: int) -> None:
        """Set the number of steps that were done before this process started."""
        self.done = done
        self.progress.step(done)
        if done:
            self.progress.has_checkpoint(done)
        self.progress.update(counts_from_start=True)
        self._take_over()

    def _follow_last_stepper(self) -> None:
        if _RequestReceiver.last_stepper:
            _RequestReceiver.last_stepper.unplanned.close()
        _RequestReceiver.last_stepper = self

    def _take_over(self) -> bool:
        """Become the object that receives requests, and return whether that is possible.

        One object may follow another. Two that step side by side cannot both be brought to the same step.
        """
        other = _RequestReceiver.saver
        if other and other is not self and other._has_stepped and self._has_stepped:
            if not other._has_second_saver and state.ring:
                say(f"warning: this job cannot be saved for an eviction: {_TWO_SAVERS}")
            if not other._has_second_saver:
                other.unplanned.close(_TWO_SAVERS)
                self.unplanned.close(_TWO_SAVERS)
            other._has_second_saver = True
            return False
        _RequestReceiver.saver, state.on_order = self, self._on_order
        self.progress.update()
        return True

    def _on_order(self, order: Order) -> None:
        """Act on the latest order in the ring. It runs on the side thread, many times for each order."""
        if order.verb in SAVES:
            self.begin(order)
        elif order.verb == Verb.TRUST:
            self.progress.update(is_distrusted=False)
        elif order.verb == Verb.DISTRUST:
            if self._on_distrust and not self.progress.is_distrusted:
                threading.Thread(target=self._on_distrust, args=(order.request,), name="stallwatch-keep").start()
            self.progress.update(is_distrusted=True)
        else:
            self.unplanned.at_order(order)

    def begin(self, order: Order, is_own: bool = False) -> bool:
        """Start the vote on a request, unless another is active. Return whether this request has ever been begun.

        A request that `is_own` is passed on to the other ranks by the detector.
        """
        if order.request in self._begun or self._active is not None:
            return order.request in self._begun
        world = World.current()
        with self._lock:
            if self._active is not None:
                return order.request in self._begun
            self._begun.add(order.request)
            current = self._active = _ActiveRequest(order, world, self.done + 1)
        asks = order.verb if is_own or order.verb == Verb.SAVE_AND_GO_ON else 0
        self._enter(Stage.AGREEING, request=order.request, reason="", asks=asks)
        threading.Thread(target=self._agree, args=(current,), name="stallwatch-request", daemon=True).start()
        return True

    def _agree(self, current: _ActiveRequest) -> None:
        # Not on the training thread, which may be in a collective with a peer that waits at its fence.
        try:
            current.step = current.vote("step").cast(
                current.fence, AGREE_SECONDS, "not every rank got the request in time"
            )
        except Exception as error:
            self._end(current, Stage.ABANDONED, describe(error))
        current.decided.set()

    def _at_fence(self, current: _ActiveRequest) -> None:
        """At the fence: wait for the vote, and save if this is the agreed step. Otherwise return, and train on."""
        with phase("a requested checkpoint", current.order.seconds + HOLD_SECONDS):
            if not current.decided.wait(2 * AGREE_SECONDS):
                self._end(current, Stage.ABANDONED, "the job's store does not answer")
            if current.step is None or self._active is not current or self.done < current.step:
                return
            try:
                timeout = ARRIVE_SECONDS + time.monotonic() - current.began_at
                current.vote("arrive").cast(self.done, timeout, f"not every rank reached step {self.done}")
            except Exception as error:
                self._end(current, Stage.ABANDONED, describe(error))
                return
            if not self._save_together(current):
                return
            if current.order.verb == Verb.SAVE_AND_GO_ON:
                self._announce(current, "ahead of the time limit")
                self._end(current, Stage.WENT_ON, "")
            elif current.order.verb == Verb.SAVE_AND_STOP:
                self._stop(current)
            else:
                self._hold(current)

    def _save_together(self, current: _ActiveRequest) -> bool:
        self._enter(Stage.SAVING)
        began_at, self.is_saving = time.monotonic(), True
        try:
            self._on_every_rank(current, "finite", self._check)
            with contextlib.ExitStack() as on_failure:
                on_failure.callback(self._clean_up)
                self._on_every_rank(current, "saved", self._save)
                on_failure.pop_all()
        except Exception as error:
            self.progress.failed(self.done, error, current.world.rank == 0)
            self._end(current, Stage.FAILED, describe(error))
            return False
        finally:
            self.is_saving, self.active_at = False, time.monotonic()
        self.progress.saved(self.done, began_at)
        return True

    def _check(self) -> None:
        if self._has_second_saver:
            raise CheckpointAbandoned(_TWO_SAVERS)
        if name := self._non_finite():
            raise SpoiledState(f"{name} has non-finite values")
        if self.progress.is_distrusted and not self._on_distrust and World.current().rank == 0:
            raise SpoiledState("the parameters of rank 0, which such a save takes, differ from its replicas'")

    def _on_every_rank(self, current: _ActiveRequest, name: str, action: Callable[[], object]) -> None:
        """Call `action`, and wait until all ranks have. If it fails on one, all raise CheckpointAbandoned."""
        vote = current.vote(name)
        try:
            action()
        except Exception as error:
            if isinstance(error, CheckpointAbandoned):
                vote.veto(type(error)(describe(error)))
            else:
                vote.veto(CheckpointAbandoned(f"rank {current.world.rank}: {describe(error)}"))
        vote.cast(self.done, current.order.seconds, "not every rank finished in time")

    def _stop(self, current: _ActiveRequest) -> None:
        """After a save at SIGTERM, end as the signal would have. A rank that did not get it exits with status 75."""
        self._announce(current, "before stopping")
        self.progress.update(stage=Stage.STOPPED)
        with contextlib.suppress(CheckpointAbandoned, RuntimeError, OSError):  # this process may host the store
            current.vote("stop").cast(self.done, _LEAVE_SECONDS, "")
        self.stage = Stage.STOPPED
        self.unplanned.wait_if_signalled()
        time.sleep(_LEAVE_SECONDS)
        sys.exit(MOVED_STATUS)

    def _announce(self, current: _ActiveRequest, occasion: str) -> None:
        if current.world.rank == 0:
            say(f"saved step {self.done} {occasion}")

    def _hold(self, current: _ActiveRequest) -> None:
        """After a save, wait for the order to exit or to continue. With no order in `HOLD_SECONDS`, continue."""
        self._enter(Stage.HOLDING)
        self._announce(current, "on request")
        vote = current.vote("leave")

        def outcome() -> int | None:
            order = state.ring.read_order() if state.ring else None
            if order and order.request == current.order.request and order.verb != Verb.SAVE:
                return vote.decide(order.verb)
            return vote.result()

        verb: int = Verb.LEAVE  # if the store has gone, so has the rank that held it
        with contextlib.suppress(RuntimeError, OSError):
            verb = poll(outcome, HOLD_SECONDS) or vote.decide(Verb.GO_ON)
        if verb == Verb.LEAVE:
            sys.exit(MOVED_STATUS)
        self._end(current, Stage.WENT_ON, "")

    def _end(self, current: _ActiveRequest, stage: str, reason: str) -> None:
        if self._active is current:
            self._enter(stage, reason=reason)
            self._active = None

    def _enter(self, stage: str, **status: object) -> None:
        self.stage = stage
        self.progress.update(stage=stage, **status)

"""Tells a BoundaryRecorder of the job's backward passes and optimizer steps, and turns it off if it does harm."""

import contextlib
import functools
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import guard
from ..checkpoints.store_vote import describe
from ..patching import hidden_with_callees, hide_from_compiler, is_being_traced, wrap
from . import NoRescue
from .boundaries import BoundaryRecorder

_ALWAYS_CHEAP_SECONDS = 0.002
_CHEAP_SHARE = 0.02  # of a step
_BUSY_STEPS = 8  # in a row, in which a record takes too much CPU time
_SLOW_STEPS = 64  # the same for wall time, which a busy host can stretch for a while


class TrainingHooks:
    """Runs a recorder on the training thread. After any error it calls `on_off` with the reason, and stops for good."""

    current: "TrainingHooks | None" = None

    def __init__(
        self, recorder: BoundaryRecorder, on_off: Callable[[str], None], on_error: Callable[[BaseException], None]
    ) -> None:
        """`on_error` is told of each exception that leaves a backward pass."""
        self.recorder, self.on_error = recorder, on_error
        self._on_off = on_off
        self._cpu_seconds: deque[float] = deque(maxlen=_BUSY_STEPS)
        self._wall_seconds: deque[float] = deque(maxlen=_SLOW_STEPS)
        _install()
        TrainingHooks.current = self

    def remove(self) -> None:
        if TrainingHooks.current is self:
            TrainingHooks.current = None

    def at_boundary(self, step: int, step_seconds: float) -> None:
        self.guarded(self._record_boundary, step, step_seconds)

    def guarded(self, action: Callable[..., object], *args: Any) -> None:
        try:
            action(*args)
        except Exception as error:
            if guard.came_from_signal_handler(error):
                raise
            self.remove()
            self._on_off(describe(error))

    def _record_boundary(self, step: int, step_seconds: float) -> None:
        # All ranks look at the same step. If only some stopped calling such a `state_dict`, the others would hang.
        before = None if self.recorder.host_step else _collectives_issued()
        began_at, cpu_before = time.perf_counter(), time.thread_time()
        if self.recorder.at_boundary(step):
            self._cpu_seconds.append(time.thread_time() - cpu_before)
            self._wall_seconds.append(time.perf_counter() - began_at)
        if before is not None and before != _collectives_issued():
            raise NoRescue("the `state_dict` of one of its objects uses a collective")
        limit = max(_ALWAYS_CHEAP_SECONDS, _CHEAP_SHARE * step_seconds)
        for costs in (self._cpu_seconds, self._wall_seconds):
            if len(costs) == costs.maxlen and costs[-1] > limit and (cost := min(costs)) > limit:
                raise NoRescue(f"recording its objects and buffers would add {2000 * cost:.0f} ms to each step")


@functools.cache
def _install() -> None:
    def before_step(optimizer: Any, args: Any, kwargs: Any) -> Any:
        if TrainingHooks.current is None:
            return None
        # A closure, as Lightning's, holds the forward and backward passes. The update begins only after it.
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": _then_update(kwargs["closure"])}
        if len(args) == 2 and callable(args[1]):
            return (args[0], _then_update(args[1])), kwargs
        _before_optimizer_step()
        return None

    vars(before_step)["_torchdynamo_disable"] = True  # a compiled `step` must call this and not trace it
    register_optimizer_step_pre_hook(hide_from_compiler(before_step))
    wrap(torch.autograd, "_engine_run_backward", _backward)


def _then_update(closure: Callable[..., Any]) -> Callable[..., Any]:
    def run_closure(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        _before_optimizer_step()
        return loss

    vars(run_closure)["_torchdynamo_disable"] = True
    return hide_from_compiler(run_closure)


@hidden_with_callees
def _before_optimizer_step() -> None:
    if hooks := TrainingHooks.current:
        hooks.guarded(hooks.recorder.at_optimizer_step)


@hidden_with_callees
def _before_backward() -> None:
    hooks = TrainingHooks.current
    if hooks and torch._C._current_graph_task_id() == -1:  # activation checkpointing nests one pass in another
        hooks.guarded(hooks.recorder.at_backward)


def _backward(original: Callable[..., Any]) -> Callable[..., Any]:
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        if is_being_traced() or not kwargs.get("accumulate_grad"):  # `autograd.grad` is a part of the forward pass
            return original(*args, **kwargs)
        _before_backward()
        try:
            return original(*args, **kwargs)
        except Exception as error:
            if hooks := TrainingHooks.current:
                hooks.on_error(error)
            raise

    return run_backward


def _collectives_issued() -> list[int]:
    counts = []
    groups: Any = dist.distributed_c10d._world.pg_map
    for group in groups:
        with contextlib.suppress(RuntimeError):  # a backend that does not count
            counts.append(group._get_sequence_number_for_group())
    return counts

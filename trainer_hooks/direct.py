"""Takes plain calls of a group's methods straight to its backend, because a Python kernel alone costs 11 µs.

Any other call goes on to the dispatcher unrecorded, and the kernel sees it there. So each is counted once.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from . import plain_calls
from .guard import state, tell, turn_off
from .operators import Operator
from .patching import hide_from_compiler, is_being_traced, is_native, out_of_sight
from .recorder import Recorder

_c10d: Any = torch._C._distributed_c10d
_ProcessGroup = _c10d.ProcessGroup


class _Method(NamedTuple):
    operator: str
    of_backend: str  # takes the same arguments
    arguments: int  # as many as torch.distributed passes
    last_argument: type  # the options, or the tag
    takes_list: bool  # of one tensor. The others take an output and an input


_METHODS = {
    "allreduce": _Method("allreduce_", "allreduce", 2, _c10d.AllreduceOptions, True),
    "broadcast": _Method("broadcast_", "broadcast", 2, _c10d.BroadcastOptions, True),
    "reduce": _Method("reduce_", "reduce", 2, _c10d.ReduceOptions, True),
    "send": _Method("send", "send", 3, int, True),
    "recv": _Method("recv_", "recv", 3, int, True),
    "all_gather_single": _Method("_allgather_base_", "_allgather_base", 3, _c10d.AllgatherOptions, False),
    "reduce_scatter_single": _Method(
        "_reduce_scatter_base_", "_reduce_scatter_base", 3, _c10d.ReduceScatterOptions, False
    ),
    "all_to_all_single": _Method("alltoall_base_", "alltoall_base", 5, _c10d.AllToAllOptions, False),
}

_wrapped: dict[str, tuple[Any, Any]] = {}  # by name: the native method, and its wrapper


def install() -> None:
    """Wraps nothing if ProcessGroup has a subclass, now or later: C++ would take a wrapper for an override."""
    if _ProcessGroup.__subclasses__() or "__init_subclass__" in vars(_ProcessGroup):
        return
    _ProcessGroup.__init_subclass__ = classmethod(_make_way)
    plain_calls.watch_for_observers()
    for name, method in _METHODS.items():
        original, of_backend = getattr(_ProcessGroup, name), getattr(_c10d.Backend, method.of_backend)
        if is_native(original) and is_native(of_backend):
            wrapper = _wrapper(method, original, of_backend)
            wrapper.__code__ = wrapper.__code__.replace(co_name=name)  # as in `waits.py`, for whoever keeps a wrapper
            _wrapped[name] = (vars(_ProcessGroup)[name], wrapper)
            setattr(_ProcessGroup, name, functools.wraps(original)(hide_from_compiler(wrapper)))


def uninstall() -> None:
    while _wrapped:
        name, (native, wrapper) = _wrapped.popitem()
        if vars(_ProcessGroup).get(name) is wrapper:
            setattr(_ProcessGroup, name, native)


def _make_way(subclass: Any, /, **kwargs: Any) -> None:
    uninstall()
    super(_ProcessGroup, subclass).__init_subclass__(**kwargs)


def _wrapper(method: _Method, original: Callable[..., Any], of_backend: Callable[..., Any]) -> Callable[..., Any]:
    operator = Operator(method.operator)
    _, _, count, last_type, takes_list = method
    issue, is_collective = plain_calls.issuer(operator), last_type is not int
    returned, give_up = out_of_sight(Recorder.returned), out_of_sight(turn_off)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_being_traced() or not (recorder := state.recorder):
            return original(self, *args, **kwargs)
        issued = outputs = None
        try:
            if kwargs or len(args) != count or type(args[-1]) is not last_type:
                pass
            elif not takes_list:
                if args[0] is not None and args[1] is not None and all(map(_are_small_numbers, args[2:-1])):
                    outputs, payload_at = [args[0]], operator.tensors_at
                    issued = issue(recorder, self, args[payload_at], args[1 - payload_at], None)
            elif type(tensors := args[0]) is list and len(tensors) == 1:
                if is_collective:
                    outputs = tensors
                    issued = issue(recorder, self, tensors[0], None, None)
                elif _are_small_numbers([args[1], args[2]]):
                    issued = issue(recorder, self, tensors[0], None, args[1])
        except Exception as error:
            give_up(error)
        if issued is None:
            return original(self, *args, **kwargs)
        backend, operation = issued
        try:
            work = of_backend(backend, *args)
        except BaseException:
            tell(Recorder.failed, [operation])
            raise
        try:
            returned(recorder, operation, work, is_collective and not args[-1].asyncOp, outputs)
        except Exception as error:
            give_up(error)
        return work

    return call


@hide_from_compiler
def _are_small_numbers(numbers: Any) -> bool:
    """A call that pybind would refuse must not be counted."""
    if type(numbers) is not list:
        return False
    return not numbers or ({*map(type, numbers)} == {int} and min(numbers) >= 0 and max(numbers) < 2**31)

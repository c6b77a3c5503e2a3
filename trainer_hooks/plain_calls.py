"""Records a collective, if the dispatcher would do nothing with it but hand it to the group's backend.

Only for the versions of torch in `lifecycle.py`: others lack some of these names, or do more in their operators.
"""

import os
from collections.abc import Callable
from typing import Any
from weakref import ref

import torch
import torch.autograd.profiler as python_profiler
import torch.profiler.profiler

from .guard import tell
from .operations import Operation
from .operators import Operator
from .patching import hide_from_compiler, wrap
from .recorder import Recorder

Issue = Callable[[Recorder, Any, Any, Any, int | None], tuple[Any, Operation] | None]
"""Takes a process group, its payload, another tensor or None, and a peer. Gives the backend and the operation."""

_native: Any = torch._C
_c10d = _native._distributed_c10d
_Tensor = torch.Tensor
_keys_of_tensor, _keys_of_thread = _native._dispatch_keys, _native._dispatch_tls_local_include_set
_bits = _native.DispatchKeySet.raw_repr
_get_backend = _c10d.ProcessGroup._get_backend
_is_profiling = _native._autograd._profiler_enabled
_registers_work = _c10d._allow_inflight_collective_as_graph_input
_python_kernels = torch.library._impls


def _keys(*names: str) -> int:
    keys = _native.DispatchKeySet(_native.DispatchKey.Undefined)
    for name in names:
        keys = keys.add(getattr(_native.DispatchKey, name))
    return int(_bits(keys))


# In inference mode and outside it. Any other key stands for a mode, a transform, a layout or a lazy view.
_THREAD_KEYS = (_keys("BackendSelect"), _keys("BackendSelect", "ADInplaceOrView"))
_DEVICES = {
    _keys(name, f"Autocast{name}", *more): torch.device(name.lower())
    for name in ("CPU", "CUDA")
    for more in ((), (f"Autograd{name}", "ADInplaceOrView"))
}
_BACKENDS = [getattr(_c10d, name, None) for name in ("ProcessGroupNCCL", "ProcessGroupGloo", "FakeProcessGroup")]
_OWN_KERNELS = ("distributed/c10d/Ops.cpp:", os.path.join(os.path.dirname(__file__), "dispatcher.py:"))


class _Observers:
    """Of every operator in the process. Torch cannot be asked whether there are any."""

    may_exist = "KINETO_USE_DAEMON" in os.environ


def watch_for_observers() -> None:
    def enable(original: Callable[..., Any]) -> Callable[..., Any]:
        def enable_observer() -> Any:
            _Observers.may_exist = True
            tell(lambda recorder: recorder.groups.routes.clear())
            return original()

        return enable_observer

    wrap(torch.profiler.profiler, "_enable_execution_trace_observer", enable)


def issuer(operator: Operator) -> Issue:
    def issue(recorder: Recorder, group: Any, tensor: Any, other: Any, peer: int | None) -> Any:
        if (
            type(tensor) is not _Tensor
            or (tensor.requires_grad and torch.is_grad_enabled())
            or python_profiler._is_profiler_enabled
            or _is_profiling()
            or _registers_work()
        ):
            return None
        keys = _bits(_keys_of_tensor(tensor))
        if other is not None and not _is_plain_beside(other, keys):
            return None
        # All that a route depends on, but for kernels added in C++: those are noticed when a group is next made.
        call = (operator, ref(group), peer, tensor.dtype, keys, _bits(_keys_of_thread()), len(_python_kernels))
        try:
            route = recorder.groups.routes[call]
        except KeyError:
            route = recorder.groups.routes[call] = _route(recorder, operator, group, tensor, peer)
        if route is None:
            return None
        device, channel, op, dtype, on_device = route
        backend = _get_backend(group, device)  # never kept, or it would outlive its group
        operation = recorder.issue(channel, op, tensor.numel(), dtype, on_device, operator.in_loop)
        return operation and (backend, operation)

    return hide_from_compiler(issue, with_callees=True)


def _is_plain_beside(tensor: Any, keys: int) -> bool:
    return (
        type(tensor) is _Tensor
        and not (tensor.requires_grad and torch.is_grad_enabled())
        and _DEVICES.get(_bits(_keys_of_tensor(tensor))) == _DEVICES.get(keys)
    )


def _route(recorder: Recorder, operator: Operator, group: Any, tensor: Any, peer: int | None) -> Any:
    device = _DEVICES.get(_bits(_keys_of_tensor(tensor)))
    if device is None or _bits(_keys_of_thread()) not in _THREAD_KEYS:
        return None
    if type(group) is not _c10d.ProcessGroup or _Observers.may_exist or _has_foreign_kernel(operator):
        return None
    try:
        backend = _get_backend(group, device)
    except RuntimeError:
        return None
    ids = operator.ids(recorder, group, tensor, peer) if type(backend) in _BACKENDS else None
    return ids and (device, *ids, tensor.is_cuda)


def _has_foreign_kernel(operator: Operator) -> bool:
    listing = _native._dispatch_dump(f"c10d::{operator.torch_name}")
    kernels = [line for line in listing.splitlines() if "boxed ]" in line and not line.startswith("Meta")]
    return not kernels or not all(any(own in line for own in _OWN_KERNELS) for line in kernels)

"""Calls a group's methods in plain and unusual ways. Usage: calls.py FOLDER CASE...

Each case runs in a process of its own. `CASE.json` gets what the job saw and, under the hooks, what they recorded.
"""

import faulthandler
import json
import multiprocessing
import os
import sys
import tempfile
import threading
import warnings
import weakref
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.distributed._functional_collectives import allow_inflight_collective_as_graph_input_ctx
from torch.utils._python_dispatch import TorchDispatchMode

NATIVE = torch._C._distributed_c10d


def reduced(tensor=None):
    tensor = torch.ones(4) if tensor is None else tensor
    dist.all_reduce(tensor)
    return tensor


def error_of(call):
    try:
        call()
    except Exception as error:
        return [type(error).__name__, str(error).splitlines()[0]]
    return None


def plain():
    seen, floats, integers = [], torch.arange(4.0), torch.zeros(4, dtype=torch.int64)
    for is_async in (False, True):
        for function, *args in (
            (dist.all_reduce, floats),
            (dist.broadcast, integers, 0),
            (dist.reduce, floats, 0),
            (dist.all_gather_single, torch.zeros(4), floats),
            (dist.reduce_scatter_single, torch.zeros(4), floats),
            (dist.all_to_all_single, integers, torch.arange(4), [4], [4]),
        ):
            work = function(*args, async_op=is_async)
            seen.append([type(work).__name__, work and work.wait(), args[0].tolist()])
    return seen


def lists():
    tensor, other = torch.ones(4), torch.ones(2)
    dist.gather(tensor, [torch.ones(4)], 0)
    dist.scatter(tensor, [torch.ones(4)], 0)
    dist.all_reduce_coalesced([tensor, other])
    dist.barrier()
    dist.barrier(async_op=True).wait()
    return tensor.tolist()


def inference_mode():
    with torch.inference_mode():
        return reduced().tolist()


def inside_a_function_of_autograd():
    class Reduce(torch.autograd.Function):
        forward = backward = staticmethod(lambda context, tensor: reduced(tensor))

    weight = torch.ones(4, requires_grad=True)
    (Reduce.apply(weight * 2) * 3).sum().backward()
    return weight.grad.tolist()


def side_thread():
    thread = threading.Thread(target=reduced)
    thread.start()
    thread.join()


def refused_by_the_backend():
    return error_of(lambda: dist.all_gather_single(torch.zeros(3), torch.ones(4)))


def group_is_freed():
    group = dist.new_group([0])
    dist.all_reduce(torch.ones(4), group=group)
    backend, threads = weakref.ref(group._get_backend(torch.device("cpu"))), len(os.listdir("/proc/self/task"))
    dist.destroy_process_group(group)
    del group
    return [backend() is None, len(os.listdir("/proc/self/task")) < threads]


def refused_by_pybind():
    group, tensor = dist.group.WORLD, torch.ones(4)
    calls = (
        lambda: group.allreduce([None], NATIVE.AllreduceOptions()),
        lambda: group.allreduce([tensor], NATIVE.BroadcastOptions()),
        lambda: group.send([tensor], 0, 2**40),
        lambda: group.send([tensor], "0", 0),
        lambda: group.all_gather_single(None, tensor, NATIVE.AllgatherOptions()),
        lambda: group.all_to_all_single(tensor, tensor, [0.5], [], NATIVE.AllToAllOptions()),
    )
    return [error_of(call) for call in calls]


def other_signatures():
    group, tensor = dist.group.WORLD, torch.ones(4)
    group.allreduce(tensor).wait()
    group.allreduce([tensor], opts=NATIVE.AllreduceOptions()).wait()
    group.allreduce([tensor, torch.ones(4)], NATIVE.AllreduceOptions()).wait()
    return tensor.tolist()


def coalesced():
    with dist._coalescing_manager():
        return [reduced().tolist(), reduced().tolist()]


def needs_a_gradient():
    results = [reduced(torch.ones(4, requires_grad=True) * 2), torch.zeros(4)]
    dist.all_to_all_single(results[1], torch.ones(4, requires_grad=True))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        sum(results).sum().backward()
    return [[type(result.grad_fn).__name__ for result in results], len(caught)]


def lazy_view():
    output = torch.zeros(4)
    return [error_of(lambda: dist.all_gather_single(output, torch.ones(4)._neg_view())), output.tolist()]


def sparse():
    return reduced(torch.eye(2).to_sparse()).to_dense().tolist()


def dispatch_mode():
    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return function(*args, **kwargs or {})

    seen, tensor = [], torch.ones(4)
    with Listing():
        reduced(tensor)
    return seen


def fake_tensors():
    with FakeTensorMode():
        return list(reduced().shape)


def profiler():
    with torch.profiler.profile() as profile:
        reduced()
    return sorted(event.name for event in profile.events() if "c10d" in event.name)


def profiler_of_all_threads():
    config = torch.profiler._ExperimentalConfig(profile_all_threads=True)
    with torch.profiler.profile(experimental_config=config) as profile:
        side_thread()
    return sorted(event.name for event in profile.events() if "c10d" in event.name)


def profiler_unknown_to_python():
    torch.autograd._enable_profiler_legacy(torch.autograd.profiler_legacy.profile().config())
    reduced()
    return [
        event.name()
        for thread in torch.autograd._disable_profiler_legacy()
        for event in thread
        if "c10d" in event.name()
    ]


def execution_trace():
    with tempfile.NamedTemporaryFile("r", suffix=".json") as file:
        observer = torch.profiler.ExecutionTraceObserver().register_callback(file.name)
        observer.start()
        reduced()
        observer.unregister_callback()
        return "c10d::allreduce_" in Path(file.name).read_text()


def work_is_registered():
    with allow_inflight_collective_as_graph_input_ctx():
        dist.all_reduce(tensor := torch.ones(4), async_op=True)
        registered = NATIVE._get_work_registry_size()
        torch.ops._c10d_functional.wait_tensor(tensor)
    return registered


def kernel_of_another_library():
    def kernel(keys, *args):
        seen.append("called")
        return torch.ops.c10d.allreduce_.default.redispatch(keys & torch._C._after_autograd_keyset, *args)

    seen, library = [], torch.library.Library("c10d", "IMPL")
    library.impl("allreduce_", kernel, "AutogradCPU", with_keyset=True)
    reduced()
    return seen


def subclass():
    """C++ looks for an override under the new name and then the old, and must find only the job's."""
    allreduce = dist.ProcessGroup.allreduce

    class Group(dist.ProcessGroup):
        def alltoall_base(self, *args):
            seen.append("alltoall_base")
            return super().alltoall_base(*args)

        def allreduce(self, *args):
            seen.append("allreduce")
            return allreduce(self, *args)

    seen, group, tensor = [], Group(0, 1), torch.ones(4)
    backend = dist.group.WORLD._get_backend(torch.device("cpu"))
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
    group._set_group_name(dist.group.WORLD.group_name)
    group.alltoall_base(tensor, torch.ones(4), [], [], NATIVE.AllToAllOptions()).wait()
    group.allreduce([tensor], NATIVE.AllreduceOptions()).wait()
    return seen


def compiled():
    group, options = dist.group.WORLD, NATIVE.AllreduceOptions()
    method = group.allreduce

    def after_breaks(tensor):
        tensor = tensor + 1
        dist.all_reduce(tensor, async_op=True).wait()
        tensor = tensor * 2
        dist.broadcast(tensor, 0)
        return tensor - 1

    def by_the_group(tensor):
        group.allreduce([tensor + 1], options).wait()

    def by_a_bound_method(tensor):
        method([tensor + 1], options).wait()

    step = torch.compile(after_breaks, backend="aot_eager")
    seen = [step(torch.ones(4)).tolist() for _ in range(2)]
    for function in (by_the_group, by_a_bound_method):
        seen.append(error_of(partial(torch.compile(function, backend="aot_eager"), torch.ones(4))))
    counters = torch._dynamo.utils.counters
    return [seen, dict(counters["stats"]), counters["frames"]["total"]]


def observe(case):
    if os.environ.get("KERNELS_ONLY"):
        del dist.ProcessGroup.register_pre_hook
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    reduced()
    if "stallwatch.trainer_hooks.recording.recorder" not in sys.modules:
        return {"seen": globals()[case]()}
    from stallwatch import ring
    from stallwatch.trainer_hooks import guard
    from stallwatch.trainer_hooks.capture import dispatcher

    records, kernel_calls, unbox = [], [], dispatcher._unbox_group
    dispatcher._unbox_group = lambda boxed: kernel_calls.append(1) or unbox(boxed)
    writer = type(guard.state.ring)
    write = writer.write_operation

    def write_operation(self, kind, flags, packed):
        seq, size, channel, *ids = ring.OPERATION_FIELDS.unpack(packed)
        if kind != ring.Kind.STEP and "group" not in self.text_of(ids[0]):
            records.append([kind, flags, seq, size, channel, *map(self.text_of, ids)])
        return write(self, kind, flags, packed)

    writer.write_operation = write_operation
    seen = globals()[case]()
    guard.state.recorder.note_failure()
    calls = sum(record[0] == ring.Kind.ISSUE for record in records)
    return {"seen": seen, "records": records, "calls": calls, "kernel_calls": len(kernel_calls)}


def run(case):
    faulthandler.dump_traceback_later(120, exit=True)  # a case that hangs then says where
    Path(sys.argv[1], f"{case}.json").write_text(json.dumps(observe(case)))


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    for name in sys.argv[2:]:
        process = multiprocessing.get_context("fork").Process(target=run, args=(name,))
        process.start()
        process.join()

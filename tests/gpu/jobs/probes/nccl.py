"""Probes of NCCL with one rank."""

import torch
import torch.distributed as dist
from common import spin

from .tools import BUSY_SECONDS, seconds_of, warm_up


def _join():
    torch.cuda.set_device(0)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)


def collective_behind_a_kernel():
    _join()
    tensor = warm_up()
    dist.all_reduce(tensor, async_op=True).wait()
    dist.barrier()
    spin(BUSY_SECONDS)
    work = dist.all_reduce(tensor, async_op=True)
    found = {"wait_seconds": seconds_of(work.wait), "future": work.get_future().done(), "work": work.is_completed()}
    return found | {"barrier_seconds": seconds_of(dist.barrier), "work_at_last": work.is_completed()}


def delivered(values):
    """Return what each collective leaves in its output."""
    _join()
    calls = {
        "all_gather": dist.all_gather_into_tensor,
        "reduce_scatter": dist.reduce_scatter_tensor,
        "all_to_all": dist.all_to_all_single,
    }
    found = {}
    for name, call in calls.items():
        output = torch.zeros(len(values)).cuda()
        call(output, torch.tensor(values).cuda())
        found[name] = output.tolist()
    return found

"""The host's time for each collective, and the memory that outlives one. Compare with and without Stallwatch."""

import os
import time

import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
rank, size, world = dist.get_rank(), dist.get_world_size(), dist.group.WORLD
optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])


def exchange(tensor):
    sends = [dist.P2POp(dist.isend, tensor, (rank + 1) % size), dist.P2POp(dist.irecv, tensor, (rank - 1) % size)]
    for work in dist.batch_isend_irecv(sends):
        work.wait()


CALLS = {
    "all_reduce": dist.all_reduce,
    "all_reduce, async and wait": lambda tensor: dist.all_reduce(tensor, async_op=True).wait(),
    "all_reduce, by its future": lambda tensor: dist.all_reduce(tensor, async_op=True).get_future().wait(),
    "functional all_reduce": lambda tensor: functional.wait_tensor(functional.all_reduce(tensor, "sum", world)),
    "batch_isend_irecv": exchange,
}
for name, call in CALLS.items():
    small, seconds = torch.empty(8, device="cuda"), []
    for _ in range(100):
        began = time.thread_time()
        for _ in range(50):
            call(small)
        optimizer.step()
        torch.cuda.synchronize()
        seconds.append((time.thread_time() - began) / 50)
    before = torch.cuda.memory_allocated()
    call(torch.empty(2**30, dtype=torch.uint8, device="cuda"))
    left = torch.cuda.memory_allocated() - before
    torch.cuda.synchronize()
    time.sleep(0.6)  # until torch's watchdog has let go too
    later = torch.cuda.memory_allocated() - before
    if rank == 0:
        median = sorted(seconds)[50] * 1e6
        print(f"{name:28}{median:6.1f} µs; of 1024 MiB, {left >> 20} left, and {later >> 20} after a pause")
dist.destroy_process_group()

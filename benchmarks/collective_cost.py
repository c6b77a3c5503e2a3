"""Times all_reduce on the fake backend, first bare and then hooked, in one process. Prints microseconds as JSON."""

import json
import time

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from stallwatch.trainer_hooks import attach

CALLS = 2000
ROUNDS = 15


def cost(is_async: bool) -> float:
    """The best round, since noise only ever adds."""
    tensor, best = torch.ones(1024), float("inf")
    parameter = torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([parameter])
    for _ in range(ROUNDS):
        began = time.perf_counter()
        for _ in range(CALLS):
            if work := dist.all_reduce(tensor, async_op=is_async):
                work.wait()
        best = min(best, time.perf_counter() - began)
        optimizer.step()
    return best / CALLS * 1e6


if __name__ == "__main__":
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    bare = [cost(is_async) for is_async in (False, True)]
    attach()
    print(json.dumps({"bare": bare, "hooked": [cost(is_async) for is_async in (False, True)]}))

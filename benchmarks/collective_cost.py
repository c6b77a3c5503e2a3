"""Times all_reduce on the fake backend, bare and hooked. Prints microseconds as JSON.

The machine's speed drifts, so a forked, unhooked twin and this process take turns on one core.
With `--kernel` every call passes the dispatcher kernel, as calls from C++ do.
"""

import json
import multiprocessing
import os
import sys
import time
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from stallwatch.trainer_hooks import attach

CALLS = 300
ROUNDS = 200


def one_round() -> list[float]:
    """Synchronous, then asynchronous with a wait."""
    tensor, costs = torch.ones(1024), []
    for is_async in (False, True):
        began = time.perf_counter()
        for _ in range(CALLS):
            if work := dist.all_reduce(tensor, async_op=is_async):
                work.wait()
        costs.append((time.perf_counter() - began) / CALLS * 1e6)
    return costs


def twin(pipe: Connection) -> None:
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    while pipe.recv():
        pipe.send(one_round())


if __name__ == "__main__":
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("fork").Process(target=twin, args=(theirs,), daemon=True).start()
    attach()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    if "--kernel" in sys.argv and (direct := sys.modules.get("stallwatch.trainer_hooks.direct")):
        direct.uninstall()
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    bare, hooked = [], []
    for _ in range(ROUNDS):
        ours.send(True)
        bare.append(ours.recv())
        hooked.append(one_round())
        optimizer.step()
    ours.send(False)
    # The best round of each, since noise only ever adds.
    best = {
        name: [min(costs) for costs in zip(*rounds, strict=True)]
        for name, rounds in (("bare", bare), ("hooked", hooked))
    }
    print(json.dumps(best))

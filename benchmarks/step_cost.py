"""Prints the microseconds of `Checkpointer.step()` with nothing due, and of an empty call. Run it under the hooks."""

import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from stallwatch.trainer_hooks import Checkpointer

CALLS = 50_000


def best_of(call: Callable[[], None]) -> float:
    rounds = []
    for _ in range(9):
        began = time.perf_counter()
        for _ in range(CALLS):
            call()
        rounds.append((time.perf_counter() - began) / CALLS * 1e6)
    return min(rounds)


if __name__ == "__main__":
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    checkpoints = Checkpointer(sys.argv[1], model=torch.nn.Linear(4, 4), every=10**9)
    checkpoints.resume()
    print(best_of(checkpoints.step), best_of(lambda: None))

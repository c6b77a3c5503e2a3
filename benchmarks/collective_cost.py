"""Times collectives on the host, bare and watched, and prints microseconds as JSON. Usage: collective_cost.py BACKEND

The machine's speed drifts, so a bare job and a watched one, of two ranks each, take turns. The time is rank 0's CPU
time: that of its training thread, of autograd's thread and of the hooks' side thread. What the side thread uses
in a rank that makes no call is given apart, as a share of a core.

Start it with the hooks on PYTHONPATH and with STALLWATCH_DISABLE=1, since this Python need not have Stallwatch.
"""

import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # optimizers import it, and here it is imported once for all ranks
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional

CALLS = 50  # collectives in a step. With so few, the hooks time every step on the GPU, which costs most
STEPS = 20  # in a turn, which then spans several of the side thread's harvests
TURNS = 9
BUCKETS = 10

CASES = {
    "plain": "all_reduce",
    "asynchronous": "Asynchronous all_reduce and its wait",
    "ddp": "DDP, a tiny layer and its bucket",
    "functional": "Functional all_reduce and its wait",
    "batch": "batch_isend_irecv, a send or a receive",
}


def make_calls(device: str) -> dict[str, tuple[Callable[[], Any], int]]:
    """Return what each case calls, and how many collectives that makes."""
    tensor, received = torch.zeros(1024, device=device), torch.zeros(1024, device=device)
    layers = nn.Sequential(*(nn.Linear(16, 16, bias=False, device=device) for _ in range(BUCKETS)))
    model, batch = nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=2**-10), torch.zeros(16, device=device)
    world: Any = dist.group.WORLD
    reduce: Any = dist.all_reduce
    peer = 1 - dist.get_rank()

    def exchange() -> None:
        operations = [dist.P2POp(dist.isend, tensor, peer), dist.P2POp(dist.irecv, received, peer)]
        for work in dist.batch_isend_irecv(operations):
            work.wait()

    return {
        "plain": (lambda: reduce(tensor), 1),
        "asynchronous": (lambda: reduce(tensor, async_op=True).wait(), 1),
        "ddp": (lambda: model(batch).sum().backward(), BUCKETS),
        "functional": (lambda: functional.wait_tensor(functional.all_reduce(tensor, "sum", world)), 1),
        "batch": (exchange, 2),
    }


def other_threads_seconds() -> float:
    own = [thread.native_id for thread in threading.enumerate() if thread.name == "stallwatch"]
    tasks = Path("/proc/self/task").iterdir()
    autograd = [int(task.name) for task in tasks if (task / "comm").read_text().startswith("pt_autograd")]
    return sum(time.clock_gettime(~thread << 3 | 6) for thread in (*own, *autograd) if thread)  # its CPU clock


def share_at_rest() -> float:
    """Return the other threads' share of a core while the rank makes no call."""
    began, before = time.monotonic(), other_threads_seconds()
    time.sleep(0.9)  # after a second without progress, the side thread would also write all stacks
    return (other_threads_seconds() - before) / (time.monotonic() - began)


def take_turn(
    call: Callable[[], Any], collectives: int, end_step: Callable[[], Any], device: str, resting_share: float
) -> float:
    began, seconds = time.monotonic(), -other_threads_seconds()
    for _ in range(STEPS):
        seconds -= time.thread_time()
        for _ in range(CALLS // collectives):
            call()
        end_step()
        seconds += time.thread_time()
        if device == "cuda":
            torch.cuda.synchronize()
    time.sleep(0.08)  # for the last harvest
    seconds += other_threads_seconds() - resting_share * (time.monotonic() - began)
    return seconds / (STEPS * CALLS) * 1e6


def run_rank(rank: int, backend: str, store: str, is_watched: bool, pipe: Connection) -> None:
    device = "cuda" if backend == "nccl" else "cpu"
    if is_watched:
        del os.environ["STALLWATCH_DISABLE"]
        sys.modules["stallwatch.trainer_hooks"].attach()
    if device == "cuda":
        torch.cuda.set_device(rank)
    dist.init_process_group(backend, init_method=f"file://{store}", rank=rank, world_size=2)
    calls, optimizer = make_calls(device), torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    take_turn(*calls["plain"], optimizer.step, device, 0.0)
    pipe.send(resting_share := share_at_rest())
    while case := pipe.recv():
        pipe.send(take_turn(*calls[case], optimizer.step, device, resting_share))
    dist.destroy_process_group()


def measure(backend: str, folder: str) -> dict[str, Any]:
    jobs: dict[str, list[Connection]] = {"bare": [], "watched": []}
    ranks = []
    for name, pipes in jobs.items():
        for rank in range(2):
            ours, theirs = multiprocessing.Pipe()
            arguments = (rank, backend, f"{folder}/{name}", name == "watched", theirs)
            ranks.append(multiprocessing.get_context("fork").Process(target=run_rank, args=arguments, daemon=True))
            ranks[-1].start()
            theirs.close()
            pipes.append(ours)

    def turn(pipes: list[Connection], case: str | None) -> float:
        for pipe in pipes:
            pipe.send(case)
        answers: list[float] = [pipe.recv() for pipe in pipes] if case else [0.0]
        return answers[0]

    resting_shares = {name: [pipe.recv() for pipe in pipes] for name, pipes in jobs.items()}
    results = {}
    for case, title in CASES.items():
        turns = [[turn(pipes, case) for pipes in jobs.values()] for _ in range(1 + TURNS)][1:]  # the first warms up
        bare, watched = (statistics.median(column) for column in zip(*turns, strict=True))
        results[title] = {"bare": bare, "watched": watched, "ratio": statistics.median(b / a for a, b in turns)}
    for pipes in jobs.values():
        turn(pipes, None)
    for process in ranks:
        process.join()
    return {"cases": results, "resting_share": resting_shares["watched"][0]}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        print(json.dumps(measure(sys.argv[1], temporary)))

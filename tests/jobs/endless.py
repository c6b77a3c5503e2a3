"""Healthy work that goes on until it is told to end: one job, or one short job after another."""

import argparse
import hashlib
import itertools
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def train(steps, should_finish=lambda: False, pause=0.0):
    torch.manual_seed(dist.get_rank())
    weights = torch.zeros(64)
    for step in itertools.count(1):
        time.sleep(pause)
        shared = torch.cat([torch.randn(64) - weights, torch.tensor([float(step == steps or should_finish())])])
        dist.all_reduce(shared)
        weights += 0.01 * shared[:-1]
        if shared[-1]:
            return f"{step} {hashlib.sha256(repr(weights.tolist()).encode()).hexdigest()}"
    return None


def one_job(options):
    """Prints its number of steps and a digest of its weights."""
    dist.init_process_group("gloo")
    print(train(options.steps) if options.steps else train(None, (options.folder / "finish").exists, 0.1))
    dist.destroy_process_group()


def short_job(rank, store, fails):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    train(15, pause=0.05)
    if fails and rank:
        os.kill(os.getpid(), 9)
    dist.barrier()
    dist.destroy_process_group()


def many_jobs(options):
    """One in 25 has a rank killed."""
    for number in itertools.count(1):
        os.environ["STALLWATCH_JOB"], store = f"short-{number}", options.folder / f"store-{number}"
        try:
            mp.start_processes(short_job, (store, number % 25 == 0), 2, start_method="fork")
        except (mp.ProcessExitedException, mp.ProcessRaisedException):
            assert number % 25 == 0
        store.unlink(missing_ok=True)
        print(number, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("scenario")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int)
    options = parser.parse_args()
    globals()[options.scenario](options)

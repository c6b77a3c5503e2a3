"""An ordinary DDP job that knows nothing of Stallwatch, with one fault to choose. Usage: train.py FAULT FOLDER"""

import ctypes
import os
import signal
import sys
import threading
import time

import torch
import torch._dynamo  # optimizers import it; once before the fork is quicker than once per rank
import torch.distributed as dist
from torch import nn
from torch.multiprocessing.spawn import ProcessExitedException, ProcessRaisedException, start_processes
from torch.utils.data import DataLoader, Dataset

RANKS = 4
STEPS = 160
FAULT_STEP = 40
BATCH = 16
GPU_SECONDS = 0.04  # a pause stands in for the time that a GPU would take


class Sums(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    """Is the sum of 32 numbers positive?"""

    def __init__(self, rank: int, fault: str) -> None:
        self.inputs = torch.randn(STEPS * BATCH, 32, generator=torch.Generator().manual_seed(rank))
        self.fault = fault if rank == 1 else ""

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        if self.fault == "loader" and index == FAULT_STEP * BATCH:
            time.sleep(3600)
        if self.fault == "slow-loader" and index >= FAULT_STEP * BATCH:
            time.sleep(0.001)
        return self.inputs[index], (self.inputs[index].sum() > 0).long()


def inject(fault: str, rank: int) -> None:
    match fault, rank:
        case "stopped", 2:
            os.kill(os.getpid(), signal.SIGSTOP)
        case "lock", 3:
            lock = threading.Lock()
            lock.acquire()
            lock.acquire()
        case "gil", 2:
            ctypes.PyDLL(None).sleep(3600)
        case "mismatch", 1:
            dist.barrier()
        case "deadlock", _:
            dist.send(torch.ones(8), (rank + 1) % RANKS)
            dist.recv(torch.ones(8), (rank - 1) % RANKS)
        case "exception", 3:
            raise ValueError("a label is out of range")
        case "killed", 1:
            os.kill(os.getpid(), signal.SIGKILL)


def train(rank: int, fault: str, folder: str) -> None:
    dist.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=rank, world_size=RANKS)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 2)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step, (inputs, labels) in enumerate(DataLoader(Sums(rank, fault), batch_size=BATCH)):
        if step == FAULT_STEP:
            inject(fault, rank)
        is_slow = {"straggler": rank == 2 and step >= FAULT_STEP, "imbalance": rank == step % RANKS}.get(fault)
        time.sleep(GPU_SECONDS * (1.5 if is_slow else 1))
        loss = nn.functional.cross_entropy(model(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0 and (step + 1) % 40 == 0:
            print(f"step {step + 1:3}  loss {loss.item():.3f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    try:
        start_processes(train, args=tuple(sys.argv[1:]), nprocs=RANKS, start_method="fork")
    except (ProcessRaisedException, ProcessExitedException):
        sys.exit("the job failed")
    except KeyboardInterrupt:
        sys.exit(130)

"""Prints, as JSON, the median seconds of a collective on the host and of a DDP step."""

import json
import statistics
import time

import torch
import torch.distributed as dist
from common import join, spin
from torch import nn

CALLS = 100  # few enough never to fill the queue


def host_seconds(call):
    """Return the host's time for one call, without the wait for the GPU."""
    batches = []
    for _ in range(50):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(CALLS):
            call()
        batches.append((time.perf_counter() - began) / CALLS)
        counter.step()
    return statistics.median(batches)


def step_seconds():
    """Return the time of a step that is bound by the GPU, whose loss is read as a job that logs it would."""
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(8))).cuda())
    optimizer, steps = torch.optim.SGD(model.parameters(), lr=0.01), []
    for _ in range(50):
        began = time.perf_counter()
        spin(0.05)
        loss = model(torch.randn(64, 1024, device="cuda")).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        steps.append(time.perf_counter() - began)
    return statistics.median(steps[15:])  # DDP times itself in its first ten steps


join("nccl")
tensor = torch.ones(1024, device="cuda")
counter = torch.optim.SGD([torch.zeros(1, requires_grad=True)])  # makes each batch of calls a step
seconds = {
    "DDP step": step_seconds(),
    "all_reduce": host_seconds(lambda: dist.all_reduce(tensor)),
    "asynchronous all_reduce": host_seconds(lambda: dist.all_reduce(tensor, async_op=True).wait()),
}
print(json.dumps(seconds))
dist.destroy_process_group()

"""A small training job, with a fault on request. Rank 0 prints the bits of every step's loss, as JSON."""

import argparse
import json
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from common import join, spin
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

WIDTH, BATCH = 256, 32
SLOWER = 3
STUCK_SECONDS = 120  # longer than any test waits, and short enough to free the GPU if the job is left behind


def loss_of(model):
    return model(torch.randn(BATCH, WIDTH, device="cuda")).square().mean()


def eager(model):
    """Return a function that fills the gradients and returns the loss."""

    def backward():
        model.zero_grad()
        loss = loss_of(model)
        loss.backward()
        return loss

    return backward


def ddp(model):
    return eager(nn.parallel.DistributedDataParallel(model))


def compiled(model):
    return eager(torch.compile(nn.parallel.DistributedDataParallel(model)))


def fsdp2(model):
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cuda", (dist.get_world_size(),))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return eager(model)


def graph(model):
    """Forward, backward and the reduction of the gradients are one CUDA graph."""

    def backward():
        loss = eager(model)()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad, dist.ReduceOp.AVG)
        return loss.detach()

    side, whole = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            backward()
    with torch.cuda.graph(whole, stream=side):
        loss = backward()

    def replay():
        whole.replay()
        return loss

    return replay


def inject(fault, seconds):
    if fault == "slow":
        spin(seconds * (SLOWER - 1))
    elif fault == "stuck":
        time.sleep(STUCK_SECONDS)  # at: stuck
    elif fault == "endless_kernel":
        spin(STUCK_SECONDS)
    elif fault == "assert":
        torch.zeros(1, device="cuda")[torch.tensor([9], device="cuda")].item()


def mark_fault():
    Path("fault.draft").write_text(repr(time.monotonic()))
    Path("fault.draft").replace("fault")


def train(options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH)).cuda()
    torch.manual_seed(1 + dist.get_rank())  # each rank has its own data, so that a lost reduction changes the losses
    backward = KINDS[options.kind](model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    total, losses = torch.ones(8, device="cuda"), []
    is_culprit = options.fault and dist.get_rank() == dist.get_world_size() - 1
    for step in range(options.steps):
        if is_culprit and step == options.fault_step:
            mark_fault()
        if is_culprit and step >= options.fault_step:
            inject(options.fault, options.seconds)
        spin(options.seconds)
        losses.append(backward().detach().clone())
        optimizer.step()
        dist.all_reduce(total, dist.ReduceOp.MAX)
    return [loss.item().hex() for loss in losses]


KINDS = {kind.__name__: kind for kind in (ddp, fsdp2, compiled, graph)}
parser = argparse.ArgumentParser()
parser.add_argument("kind", choices=KINDS)
parser.add_argument("backend", choices=["nccl", "gloo"])
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--seconds", type=float, default=0.025, help="of GPU time in each step")
parser.add_argument("--fault", choices=["slow", "stuck", "endless_kernel", "assert"], help="of the last rank")
parser.add_argument("--fault-step", type=int, default=30)
options = parser.parse_args()

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # cuBLAS repeats its results only with a fixed workspace
join(options.backend)
losses = train(options)
if dist.get_rank() == 0:
    print(json.dumps(losses))
dist.destroy_process_group()

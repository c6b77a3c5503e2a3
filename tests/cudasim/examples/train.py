"""NCCL jobs with a fault on request. Run under `simulate torchrun`; see --help."""

import argparse
import os
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

WIDTH, LAYERS, BATCH = 2048, 6, 8192  # 0.12 s a step, at the stand-in's 10 TFLOPS
LINEAR = []


def layers(count=LAYERS):
    LINEAR.extend(nn.Linear(WIDTH, WIDTH, device="cuda") for _ in range(count))
    return nn.Sequential(*LINEAR)


def batch():
    return torch.randn(BATCH, WIDTH, device="cuda")


def trainer(model):
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        loss = model(batch()).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def ddp():
    return trainer(nn.parallel.DistributedDataParallel(layers()))


def fsdp2():
    from torch.distributed.fsdp import fully_shard

    model = layers()
    for module in (*model, model):
        fully_shard(module)
    return trainer(model)


def tp():
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    model = layers(2 * LAYERS)
    plan = {str(i): RowwiseParallel() if i % 2 else ColwiseParallel() for i in range(len(model))}
    return trainer(parallelize_module(model, init_device_mesh("cuda", (dist.get_world_size(),)), plan))


def pipeline():
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    rank, size, model, parts = dist.get_rank(), dist.get_world_size(), layers(), 8
    shape = torch.empty(BATCH // parts, WIDTH, device="cuda", requires_grad=True)
    given = shape.detach() if rank == 0 else shape
    stage = PipelineStage(model, rank, size, shape.device, input_args=given, output_args=shape)
    stage._warmup_backward_result = lambda **_: torch.tensor(1)  # the stages' vote for fixed shapes needs a real kernel
    schedule = Schedule1F1B(stage, parts, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        schedule.step(*([batch()] if rank == 0 else []), target=batch() if rank == size - 1 else None)
        optimizer.step()
        optimizer.zero_grad()
        return model[0].bias[0]

    return step


def sendrecv():
    """A pipeline by hand, with blocking sends and receives."""
    rank, size, model = dist.get_rank(), dist.get_world_size(), layers(2)
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        given, gradient = batch(), batch()
        if rank > 0:
            dist.recv(given, rank - 1)
        result = model(given.requires_grad_())
        if rank < size - 1:
            dist.send(result.detach(), rank + 1)
            dist.recv(gradient, rank + 1)
        result.backward(gradient)
        if rank > 0:
            dist.send(given.grad, rank - 1)
        optimizer.step()
        optimizer.zero_grad()
        return result[0, 0]

    return step


def ring():
    rank, size, train = dist.get_rank(), dist.get_world_size(), trainer(layers())

    def step():
        exchange = [
            dist.P2POp(dist.isend, batch(), (rank + 1) % size),
            dist.P2POp(dist.irecv, batch(), (rank - 1) % size),
        ]
        for work in dist.batch_isend_irecv(exchange):
            work.wait()
        return train()

    return step


def graph():
    """The whole step is one CUDA graph, with its all_reduce."""
    model, given, whole = layers(3 * LAYERS).requires_grad_(False), batch(), torch.cuda.CUDAGraph()
    dist.all_reduce(model(given))
    with torch.cuda.graph(whole):
        dist.all_reduce(result := model(given))
    return lambda: whole.replay() or result[0, 0]


def inject(fault, delay):
    print(f"fault {fault!r} on rank {dist.get_rank()}", flush=True)
    if fault == "stuck":
        time.sleep(3600)
    elif fault == "stuck in backward":  # at the second layer, by when DDP has sent its first buckets
        LINEAR[1].register_full_backward_pre_hook(lambda *_: time.sleep(3600))
    else:
        line = f"{torch.cuda.current_device()} {fault}\n"
        threading.Timer(delay, Path(os.environ["CUDASIM_FAULTS"]).write_text, [line]).start()


JOBS = {job.__name__: job for job in (ddp, fsdp2, tp, pipeline, sendrecv, ring, graph)}
parser = argparse.ArgumentParser()
parser.add_argument("job", choices=JOBS)
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--sync", action="store_true", help="read the loss in each step, so the host cannot run ahead")
parser.add_argument("--fault", help="'stuck' or 'stuck in backward', in Python; or a GPU's, such as 'slow 1.3'")
parser.add_argument("--rank", type=int, default=2, help="that has the fault")
parser.add_argument("--at", type=int, default=80, help="the host's step at which it begins")
parser.add_argument("--delay", type=float, default=0, help="seconds more; with --sync this picks the place in the step")
parser.add_argument("--timeout", type=float, default=600, help="seconds, after which torch's watchdog ends a wait")
parser.add_argument("--eager", action="store_true", help="give init_process_group the device")
args = parser.parse_args()

gpu = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(gpu)
dist.init_process_group("nccl", device_id=gpu if args.eager else None, timeout=timedelta(seconds=args.timeout))
step = JOBS[args.job]()
for number in range(args.steps):
    if number == 5:
        torch.cuda.synchronize()
        began = time.monotonic()
    if args.fault and (number, dist.get_rank()) == (args.at, args.rank):
        inject(args.fault, args.delay)
    loss = step()
    if args.sync:
        loss.item()
queued, held = time.monotonic(), torch.cuda.memory_allocated()
torch.cuda.synchronize()
ended = time.monotonic()
contexts = [i for i in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(i)]
print(
    f"rank {dist.get_rank()}: {(ended - began) / (args.steps - 5) * 1000:.2f} ms a step, "
    f"host {ended - queued:.2f} s ahead,"
    f" {held} bytes held, {torch.cuda.max_memory_allocated()} at most, {torch.cuda.memory_reserved()} reserved,"
    f" contexts on {contexts}\n",
    end="",
)
dist.destroy_process_group()

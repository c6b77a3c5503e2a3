"""One small model under each way of training in parallel. `--fault` is none, hang or slow.

Each rank leaves its losses, and what Dynamo compiled, in `result-RANK.json`.
"""

import json
import time
from pathlib import Path

import torch
import torch.distributed as dist
from rig import FOREVER, main
from torch import nn
from torch.distributed.device_mesh import init_device_mesh


def build(me):
    me.join()
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16))
    torch.manual_seed(1 + me.rank)
    return layers


def train(me, parameters, forward_and_backward, wrap_step=lambda step: step):
    optimizer = torch.optim.SGD(parameters, lr=0.05, momentum=0.9)
    step_optimizer, losses = wrap_step(optimizer.step), []
    for step in range(me.steps):
        if me.options.fault == "hang" and me.at_fault(step):
            time.sleep(FOREVER)  # at: hang
        if me.options.fault == "slow":
            me.compute(2 if me.is_faulty(step) else 1)
        optimizer.zero_grad()
        losses.append(float(forward_and_backward(torch.randn(8, 16))).hex())
        step_optimizer()
    counters = torch._dynamo.utils.counters
    result = {"losses": losses, "graphs": dict(counters["stats"]), "frames": counters["frames"]["total"]}
    Path(me.options.folder, f"result-{me.rank}.json").write_text(json.dumps(result))


def descend(model):
    def forward_and_backward(batch):
        loss = model(batch).square().mean()
        loss.backward()
        return loss.detach()

    return forward_and_backward


def ddp(me):
    layers = nn.parallel.DistributedDataParallel(build(me), bucket_cap_mb=0.001)
    train(me, layers.parameters(), descend(layers))


def fsdp2(me):
    from torch.distributed.fsdp import fully_shard

    layers = build(me)
    mesh = init_device_mesh("cpu", (me.world,))
    for module in (layers[0], layers[2], layers):
        fully_shard(module, mesh=mesh)
    train(me, layers.parameters(), descend(layers))


def tensor_parallel(me):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    layers = build(me)
    parallelize_module(layers, init_device_mesh("cpu", (me.world,)), {"0": ColwiseParallel(), "2": RowwiseParallel()})
    train(me, layers.parameters(), descend(layers))


def pipeline(me):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    layers = build(me)
    stage = PipelineStage(layers, me.rank, me.world, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, n_microbatches=4, loss_fn=nn.functional.mse_loss)

    def forward_and_backward(batch):
        losses = []
        if me.rank == me.world - 1:
            schedule.step(target=batch, losses=losses)
        else:
            schedule.step(*([batch] if me.rank == 0 else []))
        return sum(loss.item() for loss in losses)

    train(me, layers.parameters(), forward_and_backward)


def compiled(me):
    """Compiled DDP, a collective inside a graph, one after a graph break, and a compiled optimizer step."""
    from torch.distributed._functional_collectives import all_reduce

    layers = nn.parallel.DistributedDataParallel(build(me))
    inner = descend(torch.compile(layers, backend="aot_eager"))

    @torch.compile(backend="aot_eager", fullgraph=True)
    def total(loss):
        return all_reduce(loss + 1, "sum", dist.group.WORLD) - 1

    @torch.compile(backend="aot_eager")
    def after_a_break(loss):
        loss = loss * 2
        dist.all_reduce(loss, async_op=True).wait()
        return loss / 2

    def compile_step(step):
        return torch.compile(step, backend="aot_eager")

    train(me, layers.parameters(), lambda batch: after_a_break(total(inner(batch))), compile_step)


def every_operation(me):
    me.join()
    one, whole = torch.ones(4), torch.ones(4 * me.world)
    each = [torch.ones(4) for _ in range(me.world)]
    dist.all_reduce(one)
    dist.broadcast(one, 0)
    dist.reduce(one, 0)
    dist.all_gather(each, one)
    dist.all_gather_into_tensor(whole, one)
    dist.reduce_scatter_tensor(one, whole)
    dist.all_to_all_single(whole, whole.clone())
    dist.gather(one, each if me.rank == 0 else None, 0)
    dist.scatter(one, each if me.rank == 0 else None, 0)
    dist.all_reduce(torch.eye(3).to_sparse())
    dist.barrier()
    dist.monitored_barrier()
    following, preceding = (me.rank + 1) % me.world, (me.rank - 1) % me.world
    batch = [dist.P2POp(dist.isend, one, following), dist.P2POp(dist.irecv, each[0], preceding)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    sending = dist.isend(one, following)
    dist.recv(each[0])
    sending.wait()


if __name__ == "__main__":
    main(globals())

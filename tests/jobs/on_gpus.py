"""NCCL jobs for the tests marked `gpu`. Usage, under torchrun: on_gpus.py ddp|fsdp2|graph none|slow|hang STEPS"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

KIND, FAULT, STEPS = sys.argv[1], sys.argv[2], int(sys.argv[3])
CYCLES = 50_000_000  # some tens of milliseconds of GPU time

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
is_culprit = dist.get_rank() == dist.get_world_size() - 1
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256)).cuda()
if KIND == "fsdp2":
    from torch.distributed.fsdp import fully_shard

    for module in (model[0], model[2], model):
        fully_shard(module)
else:
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
total, graph = torch.ones(8, device="cuda"), None
for step in range(STEPS):
    if FAULT == "raise" and step == 30:
        torch.zeros(1, device="cuda")[torch.tensor([9], device="cuda")].item()  # a device-side assert
    factor = {"slow": 2, "hang": 100_000}.get(FAULT, 1) if is_culprit and step >= 30 else 1
    torch.cuda._sleep(CYCLES * factor)
    loss = model(torch.randn(32, 256, device="cuda")).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    dist.all_reduce(total, dist.ReduceOp.MAX)
    if KIND == "graph" and step == 10:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            dist.all_reduce(total, dist.ReduceOp.MAX)
    if graph:
        graph.replay()
if dist.get_rank() == 0:
    print(loss.item().hex())
del graph
dist.destroy_process_group()

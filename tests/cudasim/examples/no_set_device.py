"""DDP that names its device on every tensor and never calls `torch.cuda.set_device`.

Usage: no_set_device.py STEPS [FAULT]
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

gpu = int(os.environ["LOCAL_RANK"])
dist.init_process_group("nccl", device_id=gpu)
model = nn.Sequential(*(nn.Linear(2048, 2048, device=gpu) for _ in range(6)))
model = nn.parallel.DistributedDataParallel(model, device_ids=[gpu])
optimizer = torch.optim.SGD(model.parameters())
for step in range(int(sys.argv[1])):
    if sys.argv[2:] and (step, gpu) == (80, 2):
        print(f"fault {sys.argv[2]!r} on rank 2", flush=True)
        Path(os.environ["CUDASIM_FAULTS"]).write_text(f"{gpu} {sys.argv[2]}\n")
    model(torch.randn(8192, 2048, device=gpu)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
contexts = [i for i in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(i)]
print(f"rank {dist.get_rank()}: contexts on {contexts}\n", end="")
dist.destroy_process_group()

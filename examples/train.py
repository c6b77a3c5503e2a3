"""A plain DDP script to try Stallwatch on. It runs on CPUs.

    stallwatch run -- torchrun --nproc-per-node 4 examples/train.py

While it trains, stop one rank with `kill -STOP PID`, or end it with `kill -KILL PID`.
"""

import os
import sys
import time

import torch
import torch.distributed as dist

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 2000
dist.init_process_group("gloo")
print(f"rank {dist.get_rank()} has pid {os.getpid()}\n", end="", flush=True)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(32, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(steps):
    inputs = torch.randn(64, 32)
    time.sleep(0.05)  # stands in for a GPU's work
    loss = torch.nn.functional.mse_loss(model(inputs), inputs.sum(dim=1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if dist.get_rank() == 0 and step % 100 == 0:
        print(f"step {step}: loss {loss.item():.4f}", flush=True)
dist.destroy_process_group()

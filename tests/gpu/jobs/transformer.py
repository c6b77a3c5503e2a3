"""Trains a transformer with real kernels, and prints the cost of a step as JSON. Usage: transformer.py WIDTH

At a width of 2,048 it has 604 million parameters, and the GPU sets the pace. At 256 the host does.
"""

import json
import statistics
import sys
import time

import torch
import torch.distributed as dist
from common import join
from torch import nn

WIDTH, LAYERS, BATCH, TOKENS = int(sys.argv[1]), 12, 8, 1024
STEPS, WARM_UP_STEPS = 60, 15  # DDP times itself in its first ten steps

join("nccl")
with torch.device("cuda"):
    layers = (nn.TransformerEncoderLayer(WIDTH, WIDTH // 128, 4 * WIDTH, 0.0, batch_first=True) for _ in range(LAYERS))
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer, steps = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True), []
for _ in range(STEPS):
    began, batch = time.perf_counter(), torch.randn(BATCH, TOKENS, WIDTH, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        loss = nn.functional.mse_loss(model(batch), batch)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    loss.item()
    steps.append(time.perf_counter() - began)
print(json.dumps({"seconds": statistics.median(steps[WARM_UP_STEPS:]), "bytes": torch.cuda.max_memory_allocated()}))
dist.destroy_process_group()

"""What the jobs share: joining the group, and kernels of a known length."""

import os

import torch
import torch.distributed as dist

CYCLES_PER_SECOND = 2e9  # an H100 runs at up to 1.98 GHz


def join(backend):
    """Join the ranks of launch.py. NCCL ranks take the GPU that it gives them, and gloo ranks share the first."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) if backend == "nccl" else 0)
    dist.init_process_group(backend, init_method=f"file://{os.environ['STORE_FILE']}", rank=rank, world_size=size)


def spin(seconds):
    """Queue a kernel that runs for about this long."""
    torch.cuda._sleep(int(seconds * CYCLES_PER_SECOND))

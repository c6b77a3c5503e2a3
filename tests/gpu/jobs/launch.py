"""Starts a job's ranks, and ends them all when one fails. Usage: launch.py RANKS SCRIPT [ARGUMENT...]

Unlike torchrun it does not import torch, which takes seconds, and listens on no port, so it needs no network namespace.

With fewer GPUs than ranks, as TEST_GPU_COUNT says, all ranks share the first. NCCL refuses two ranks of one host on one
GPU, so each rank then claims a host of its own, and NCCL connects them through sockets.
"""

import os
import resource
import subprocess
import sys

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a rank that aborts would dump gigabytes
count, command = int(sys.argv[1]), [sys.executable, *sys.argv[2:]]
shared = os.environ | {"WORLD_SIZE": str(count), "STORE_FILE": os.path.abspath(f"store-{os.getpid()}")}


def environment_of(rank):
    if count > int(os.environ.get("TEST_GPU_COUNT", count)):
        return shared | {"RANK": str(rank), "LOCAL_RANK": "0", "NCCL_HOSTID": f"host-{rank}"}
    return shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}


ranks = [subprocess.Popen(command, env=environment_of(rank)) for rank in range(count)]
running = {rank.pid: rank for rank in ranks}
while running:
    pid, status = os.wait()
    del running[pid]
    if status:
        for rank in running.values():
            rank.kill()
        sys.exit(1)

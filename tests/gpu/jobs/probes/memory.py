"""Probes of the calls on memory that wait for the GPU."""

import torch
from common import spin

from .tools import BUSY_SECONDS, seconds_of, warm_up


def behind_a_kernel(call):
    """Return the host's seconds in the call, while a long kernel runs."""
    tensor = warm_up()
    pageable, pinned = torch.zeros(8), torch.zeros(8).pin_memory()
    torch.empty(1 << 26, device="cuda")  # leaves the allocator a block to free
    calls = {
        "copy to pageable memory": lambda: pageable.copy_(tensor, non_blocking=True),
        "copy to pinned memory": lambda: pinned.copy_(tensor, non_blocking=True),
        "copy from pageable memory": lambda: tensor.copy_(pageable, non_blocking=True),
        "cudaFree": torch.cuda.empty_cache,
    }
    if call != "cudaFree":
        calls[call]()
    torch.cuda.synchronize()
    spin(BUSY_SECONDS)
    return seconds_of(calls[call])

"""Asks torch whether NCCL has reported an error. Its watchdog knows at once, and ends the process minutes later."""

import contextlib

import torch
import torch.distributed as dist

from .groups import title_of
from .ring_writer import RingWriter

_EVERY_SECONDS = 0.5


class CommErrors:
    def __init__(self) -> None:
        self._checked_at = float("-inf")
        self._is_found = False

    def check(self, ring: RingWriter, now: float) -> None:
        """Note the first group whose own communicator has failed. A time-out, or word from a peer, is no such error."""
        if self._is_found or now - self._checked_at < _EVERY_SECONDS:
            return
        self._checked_at = now
        for process_group in list(dist.distributed_c10d._world.pg_map):
            with contextlib.suppress(AttributeError, RuntimeError):  # another backend, or a torch before 2.7
                if process_group._get_backend(torch.device("cuda")).get_error().name == "COMM_ERROR":
                    ring.note(comm_error=title_of(process_group.group_name, process_group.group_desc)[:100])
                    self._is_found = True
                    return

"""Jobs that die."""

import ctypes
import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from rig import main, train_on_rows


def exception(me):
    for step in me.training():
        if me.at_fault(step):
            raise ValueError("bad label <b>\x1b[31m")  # at: exception


def exception_with_cleanup(me):
    try:
        exception(me)
    finally:
        dist.destroy_process_group()


def exception_on_all(me):
    for step in me.reductions():
        if me.at_fault(step, everyone=True):
            raise KeyError("lr")


def own_connection_error(me):
    for step in me.reductions():
        if me.at_fault(step):
            raise ConnectionResetError("Connection reset by peer")


def _signalled(me, number):
    for step in me.reductions():
        if me.at_fault(step):
            os.kill(os.getpid(), number)


def killed(me):
    _signalled(me, signal.SIGKILL)


def attaches_itself_and_is_killed(me):
    from stallwatch.trainer_hooks import attach

    attach()
    killed(me)


def terminated(me):
    _signalled(me, signal.SIGTERM)


def segfault(me):
    for step in me.reductions():
        if me.at_fault(step):
            ctypes.string_at(0)


def exit_status(me):
    for step in me.reductions():
        if me.at_fault(step):
            sys.exit(3)


def allocation_fails(me):
    for step in me.reductions():
        if me.at_fault(step):
            torch.empty(1 << 50)  # at: allocation_fails


def memory_grows(me):
    """Run it in a cgroup with a memory limit."""
    for step in me.reductions():
        if me.at_fault(step):
            me.kept = [torch.ones(1 << 24) for _ in range(64)]


def loader_worker_killed(me):
    train_on_rows(me, lambda index: me.at_fault(index) and os.kill(os.getpid(), signal.SIGKILL), workers=1)


def fails_before_joining(me):
    if me.is_culprit:
        time.sleep(me.seconds)
        raise ImportError("no module named 'flash_attn'")
    me.join()


if __name__ == "__main__":
    main(globals())

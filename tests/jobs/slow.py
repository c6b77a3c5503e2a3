"""Jobs that run, more slowly than they should."""

import gc
import time

import torch
import torch.distributed as dist
from rig import STEP_SECONDS, main, train_on_rows


def straggler(me):
    me.model()
    for step in range(me.steps):
        me.train_step(factor=1 + me.options.slower * me.is_faulty(step))
        if me.is_culprit and step - me.fault_step + 1 in (20, 100):
            me.mark(f"after-{step - me.fault_step + 1}-steps")


def straggler_without_a_model(me):
    for step in me.reductions():
        if me.is_faulty(step):
            time.sleep(STEP_SECONDS * me.options.slower)  # at: straggler_without_a_model


def slow_loader(me):
    train_on_rows(me, lambda index: me.is_faulty(index) and time.sleep(STEP_SECONDS * me.options.slower))


def slow_loader_workers(me):
    """Three workers deliver three batches at once, so only every third step waits."""
    train_on_rows(me, lambda index: me.is_faulty(index) and time.sleep(STEP_SECONDS * 10), workers=3)


def _garbage():
    gc.freeze()  # so that a collection takes as long as this graph needs, whatever torch has loaded
    return [[index] for index in range(600_000)]


def collects_garbage(me):
    me.model()
    me.kept = _garbage()
    for step in range(me.steps):
        if me.is_faulty(step):
            gc.collect()
        me.train_step()


def collects_garbage_in_turn(me):
    me.model()
    me.kept = _garbage()
    for step in range(me.steps):
        if step % me.world == me.rank:
            gc.collect()
        me.train_step()


def slow_storage(me):
    def on_row(index):
        if me.is_faulty(index, everyone=True):
            time.sleep(me.dice.uniform(0.02, 0.08))

    train_on_rows(me, on_row)


def all_compute_slowly(me):
    me.model()
    for step in range(me.steps):
        me.train_step(factor=2.2 if me.is_faulty(step, everyone=True) else 1)


def large_reductions(me):
    """Healthy by itself. A test slows the link when the fault is marked."""
    me.join()
    for step in range(me.steps):
        me.at_fault(step)
        me.compute()
        dist.all_reduce(torch.ones(250_000))


if __name__ == "__main__":
    main(globals())

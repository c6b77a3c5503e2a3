"""Jobs that hang. A comment `# at: NAME` marks the line that a verdict must give."""

import ctypes
import datetime
import multiprocessing
import os
import signal
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from rig import FOREVER, main, train_on_rows
from torch import nn


def block():
    lock = threading.Lock()
    lock.acquire()
    lock.acquire()  # at: block


def stopped(me):
    for step in me.training():
        if me.at_fault(step):
            os.kill(os.getpid(), signal.SIGSTOP)  # at: stopped


def frozen(me):
    for step in me.reductions():
        if me.at_fault(step):
            Path(os.environ["FREEZER"], "cgroup.procs").write_text(str(os.getpid()))


def stopped_inside_a_collective(me):
    for step in me.reductions():
        if me.at_fault(step):
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGSTOP)).start()
        elif step == me.fault_step:
            time.sleep(0.6)


def loader(me, workers=0):
    def on_row(index):
        if me.at_fault(index):
            time.sleep(FOREVER)  # at: loader

    train_on_rows(me, on_row, workers)


def loader_worker(me):
    loader(me, workers=1)


def stopped_loader_worker(me):
    train_on_rows(me, lambda index: me.at_fault(index) and os.kill(os.getpid(), signal.SIGSTOP), workers=1)


def lock(me):
    for step in me.training():
        if me.at_fault(step):
            block()


def lock_with_buffers(me):
    """The peers wait in DDP's broadcast of buffers, which no Python call shows."""
    for step in me.training(nn.BatchNorm1d(32)):
        if me.at_fault(step):
            block()


def lock_in_backward(me):
    layer = nn.Identity()
    for step in me.training(layer):
        if me.at_fault(step):
            layer.register_full_backward_hook(lambda *_: block())


def gil(me):
    for step in me.reductions():
        if me.at_fault(step):
            ctypes.PyDLL(None).sleep(FOREVER)  # at: gil


def gil_in_a_lock(me):
    """Unlike `sleep`, this call goes on waiting after a signal."""
    libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    for step in me.reductions():
        if me.at_fault(step):
            libc.pthread_mutex_lock(mutex)  # at: gil_in_a_lock


def spin(me):
    """Burns a core with the GIL free, as a wait for a hung GPU does."""
    libc, spinlock = ctypes.CDLL(None), ctypes.c_int()
    libc.pthread_spin_init(ctypes.byref(spinlock), 0)
    libc.pthread_spin_lock(ctypes.byref(spinlock))
    for step in me.reductions():
        if me.at_fault(step):
            libc.pthread_spin_lock(ctypes.byref(spinlock))  # at: spin


def early_receive(me):
    for step in me.reductions():
        if me.at_fault(step):
            me.posted = dist.irecv(torch.ones(1), (me.rank + 1) % me.world)
            block()


def peers_wait_on_a_future(me):
    me.join()
    for step in range(me.steps):
        if me.at_fault(step):
            block()
        dist.all_reduce(torch.ones(4), async_op=True).get_future().wait()


def left_early(me):
    for step in me.training():
        if me.at_fault(step):
            return


def ran_out_of_data(me):
    for step in me.training():
        if me.at_fault(step):
            break
    dist.barrier()  # at: ran_out_of_data


def skipped_a_step(me):
    me.model()
    for step in range(me.steps):
        if not me.at_fault(step):
            me.train_step()


def other_collective(me):
    for step in me.reductions():
        if me.at_fault(step):
            dist.broadcast(torch.ones(256), (me.rank + 1) % me.world)  # at: other_collective


def other_size(me):
    for step in me.reductions():
        dist.all_reduce(torch.ones(2048 if me.at_fault(step) else 1024))  # at: other_size


def two_threads(me):
    def save():
        time.sleep(0.6 if me.is_culprit else 0)
        dist.all_gather([torch.ones(4) for _ in range(me.world)], torch.ones(4))

    for step in me.reductions():
        if me.at_fault(step, everyone=True):
            threading.Thread(target=save, daemon=True).start()
            time.sleep(0.3)
            dist.barrier()


def sends_in_a_ring(me):
    for step in me.reductions():
        if me.at_fault(step, everyone=True):
            dist.send(torch.ones(4), (me.rank + 1) % me.world)  # at: sends_in_a_ring
            dist.recv(torch.ones(4), (me.rank - 1) % me.world)


def groups_in_opposite_order(me):
    """Ranks 0 and 1 deadlock, and any others wait behind them."""
    me.join()
    pairs = [dist.new_group([0, 1]), dist.new_group([0, 1])]
    for step in me.reductions():
        for group in pairs[:: -1 if me.at_fault(step) else 1] if me.rank < 2 else ():
            dist.all_reduce(torch.ones(4), group=group)


def through_other_groups(me):
    """The culprit is at one end of a chain of pairs."""
    me.join()
    order = [me.options.culprit, *(rank for rank in range(me.world) if rank != me.options.culprit)]
    pairs = [(pair, dist.new_group(pair)) for pair in (order[at : at + 2] for at in range(me.world - 1))]
    for step in range(me.steps):
        if me.at_fault(step):
            block()
        for pair, group in pairs:
            if me.rank in pair:
                dist.all_reduce(torch.ones(4), group=group)


def two_culprits(me):
    for step in me.reductions():
        if me.at_fault(step):
            os.kill(os.getpid(), signal.SIGSTOP)
        elif step == me.fault_step and me.rank == (me.options.culprit + 2) % me.world:
            block()


def never_arrives(me):
    if me.at_fault(me.fault_step):
        time.sleep(FOREVER)
    me.join(timeout=me.seconds)


def all_stop_outside_collectives(me):
    def on_row(index):
        if me.at_fault(index, everyone=True):
            block()

    train_on_rows(me, on_row)


def peers_time_out(me):
    """The culprit comes back after its peers have given up."""
    me.join()
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=1.5))
    for step in me.reductions():
        if me.at_fault(step):
            time.sleep(1.8)


def killed_while_sockets_stay_open(me):
    """As with NCCL, the peers do not notice. Needs a launcher that does not end them."""
    for step in me.reductions():
        if me.at_fault(step):
            if os.fork() == 0:
                time.sleep(FOREVER)
            os.kill(os.getpid(), signal.SIGKILL)


def overruns_its_phase(me):
    from stallwatch.trainer_hooks import phase

    for step in me.reductions():
        if me.at_fault(step):
            with phase("evaluation", timeout_seconds=3):
                block()


def recovers(me):
    for step in me.reductions():
        if me.at_fault(step):
            time.sleep(me.seconds)


def waits_for_an_idle_child(me):
    for step in me.reductions():
        if me.at_fault(step):
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(FOREVER,))
            child.start()
            child.join()  # at: waits_for_an_idle_child


def names_itself(me):
    me.join()
    os.environ.update(
        STALLWATCH_JOB="pretrain", STALLWATCH_NODE=f"node-{me.rank}", STALLWATCH_GPU_UUID=f"GPU-{me.rank}"
    )
    stopped(me)


def attaches_itself(me):
    """After the rendezvous, which is the harder case."""
    from stallwatch.trainer_hooks import attach

    me.join()
    attach()
    lock(me)


def one_rank_per_node(me):
    """Each rank has a ring folder of its own. The culprit hangs when the test says so."""
    from stallwatch.trainer_hooks import attach

    os.environ["STALLWATCH_RING_DIR"] += f"/{me.rank}"
    attach()
    for _ in me.reductions():
        if me.is_culprit and os.path.exists(f"{me.options.folder}/hang-now"):
            block()


if __name__ == "__main__":
    main(globals())

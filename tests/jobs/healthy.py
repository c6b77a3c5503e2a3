"""Healthy jobs that look like faults."""

import io
import os
import pickle
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from rig import main
from torch import nn
from torch.distributed.device_mesh import init_device_mesh


def _for(seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        yield


def steady(me):
    for _ in me.training():
        pass


def computes_on_the_cpu(me):
    """No pause stands in for a GPU, so the ranks compete for the cores."""
    me.model(nn.Linear(32, 512), nn.Linear(512, 512), nn.Linear(512, 32))
    for _ in range(me.steps):
        me.train_step(torch.randn(512, 16), factor=0)


def reduces_along_a_mesh(me):
    me.join()
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=tuple(os.environ["MESH"].split(",")))
    for _ in me.reductions():
        for name in ("tp", "dp"):
            dist.all_reduce(torch.ones(8), group=mesh.get_group(name))


def many_collectives(me):
    me.join()
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    for step in range(me.steps):
        me.compute(2)
        for _ in range(me.options.collectives):
            dist.broadcast(torch.ones(16), 0)
        optimizer.step()
        if me.is_culprit:
            me.mark("steps", step)
        me.at_fault(step)


def evaluates_alone(me):
    for step in me.training():
        if me.at_fault(step):
            with torch.no_grad():
                for _ in _for(me.seconds):
                    me.ddp.module(torch.randn(256, 16)).square().mean().item()


def evaluates_alone_often(me):
    for step in me.training():
        if me.is_culprit and step % 10 == 9:
            time.sleep(0.3)


def saves_alone_to_slow_storage(me):
    """Its stack never changes. Only the bytes that it writes show that it works."""

    class SlowFile(io.FileIO):
        def write(self, data):
            time.sleep(0.2)
            return super().write(data)

    for step in me.training():
        if me.at_fault(step):
            with SlowFile(Path(me.options.folder, "checkpoint"), "w") as file:
                file.writelines([bytes(65536)] * int(me.seconds * 5))


def waits_for_a_busy_child(me):
    program = f"import time\nend = time.monotonic() + {me.seconds}\nwhile time.monotonic() < end: pass"
    for step in me.training():
        if me.at_fault(step):
            subprocess.run([sys.executable, "-c", program], check=True)


def compiles(me):
    def slow_backend(graph, inputs):
        time.sleep(me.seconds)
        return graph.forward

    for step in me.training():
        if me.at_fault(step):
            torch.compile(lambda x: x.sin() + 1, backend=slow_backend)(torch.ones(4))


def tokenises_at_start(me):
    me.join()
    dist.barrier()
    if me.is_culprit:
        time.sleep(me.seconds)
    dist.barrier()
    for _ in me.training():
        pass


def declares_a_phase(me):
    from stallwatch.trainer_hooks import phase

    for step in me.training():
        if me.at_fault(step):
            with phase("evaluation", timeout_seconds=600):
                time.sleep(me.seconds)


def accumulates_gradients(me):
    """Once, it goes for a long time with no collective."""
    for step in me.training():
        with me.ddp.no_sync():
            for _ in _for(me.seconds if step == me.fault_step else 0.03):
                me.compute(0.2)
                me.ddp(torch.randn(8, 16)).sum().backward()


def heavy_last_stage(me):
    """Pipelines of two stages. With four ranks there are two replicas."""
    me.join()
    stage, partner = me.rank % 2, me.rank ^ 1
    replicas = [dist.new_group(list(range(first, me.world, 2))) for first in (0, 1)][stage]
    for _ in range(me.steps):
        for _ in range(2):
            if stage == 0:
                me.compute(0.2)
                dist.send(torch.ones(64), partner)
            else:
                dist.recv(torch.ones(64), partner)
                me.compute(0.5)
        (dist.recv if stage == 0 else dist.send)(torch.ones(64), partner)
        dist.all_reduce(torch.ones(64), group=replicas)


def uneven_sequence_lengths(me):
    me.model()
    for _ in range(me.steps):
        length = me.dice.randint(4, 32)
        me.train_step(torch.randn(length, 16), factor=(length / 20) ** 2)


def busy_expert(me):
    me.join()
    tokens = [300 if rank == me.options.culprit else 100 for rank in range(me.world)]
    for _ in range(me.steps):
        received = torch.empty(tokens[me.rank] * me.world)
        dist.all_to_all_single(received, torch.ones(sum(tokens)), [tokens[me.rank]] * me.world, tokens)
        me.compute(tokens[me.rank] / 200)


def slightly_slower_card(me):
    me.model()
    for _ in range(me.steps):
        me.train_step(factor=1.05 if me.is_culprit else 1)


def saves_in_the_background(me):
    def save():
        state = {index: [float(index)] * 8 for index in range(20000)}
        for _ in _for(me.seconds):
            pickle.dumps(state)

    for step in me.training():
        if me.at_fault(step):
            threading.Thread(target=save).start()


def batch_size_ramps_up(me):
    me.model()
    for step in range(me.steps):
        scale = 1 if step < me.steps // 3 else 2
        me.train_step(torch.randn(8 * scale, 16), factor=scale)


def long_steps(me):
    me.model()
    for _ in range(4):
        time.sleep(me.seconds / 2)
        me.train_step()


def joins_early(me):
    """DDP's Join, for two epochs in which the culprit has less data."""
    me.model()
    for _ in range(2):
        with me.ddp.join():
            for _ in range(me.steps // 4 if me.is_culprit else me.steps // 2):
                me.train_step()


def one_rank_finishes_last(me):
    steady(me)
    dist.destroy_process_group()
    if me.is_culprit:
        time.sleep(me.seconds)


def listens_on_a_side_thread(me):
    """A receive that waits all along, on a thread of its own."""
    me.model()
    control = dist.new_group()
    listener = threading.Thread(target=dist.recv, args=(torch.ones(1), 0, control))
    if me.rank:
        listener.start()
    for _ in range(me.steps):
        me.train_step()
    for rank in range(1, me.world) if me.rank == 0 else ():
        dist.send(torch.ones(1), rank, control)
    if me.rank:
        listener.join()


if __name__ == "__main__":
    main(globals())

"""A rank fails while the GPUs of the others are blocked, and their hosts run ahead. Prints what resumes, as JSON.

Usage: rescued.py nccl|kernel RANKS kill|raise|stop|ecc. With `kernel`, gloo ranks share one GPU, and a long kernel
blocks the stream in place of a collective. The optimizer only copies, so its values are right on the stand-in too.
"""

import json
import multiprocessing
import os
import signal
import sys
import time

import torch
import torch.distributed as dist

from stallwatch.trainer_hooks import Checkpointer

BLOCKER, RANKS, FAULT = sys.argv[1], int(sys.argv[2]), sys.argv[3]
CULPRIT, FAULT_STEP, STEPS_AHEAD = RANKS - 1, 40, 5
LONG_KERNEL_CYCLES = 40 * 10**9


class Counts(torch.optim.Optimizer):
    """After step N, the parameters, their state and its counter all are N."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.0})
        self.table = torch.arange(1000.0).repeat_interleave(64).view(-1, 64).cuda()

    @torch.no_grad()
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            if not state:
                state.update(step=torch.tensor(0.0), moment=torch.empty_like(parameter))
            state["step"] += 1
            for tensor in (parameter, state["moment"]):
                tensor.view(-1).copy_(self.table[int(state["step"]), : tensor.numel()])


class Own:
    """A rank's own state, on the host and on the GPU."""

    def __init__(self):
        self.on_host, self.on_gpu = 0, torch.zeros(1).cuda()

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def train(rank, attempt):
    is_shared = BLOCKER == "kernel" or torch.cuda.device_count() < RANKS
    if is_shared:
        os.environ["NCCL_HOSTID"] = f"host-{rank}"  # as in launch.py
    torch.cuda.set_device(0 if is_shared else rank)
    backend = "nccl" if BLOCKER == "nccl" else "gloo"
    dist.init_process_group(backend, f"file://{os.getcwd()}/store-{attempt}", rank=rank, world_size=RANKS)
    model, own = torch.nn.Linear(8, 8).cuda(), Own()
    optimizer, gradient = Counts(model.parameters()), torch.zeros(8).to("cuda" if backend == "nccl" else "cpu")
    checkpoints = Checkpointer("ckpt", model=model, optimizer=optimizer, own=own)
    if attempt:
        first, state = checkpoints.resume(), optimizer.state[model.weight]
        tensors = (model.weight, model.bias, state["moment"], state["step"])
        values = sorted({value for tensor in tensors for value in tensor.flatten().tolist()})
        found = {"first": first, "values": values, "own": [own.on_host, own.on_gpu.item(), own.on_gpu.device.type]}
        print(json.dumps(found | {"rank": rank}) + "\n", end="", flush=True)
        dist.barrier()
        dist.destroy_process_group()
        return
    for step in range(checkpoints.resume(), FAULT_STEP + STEPS_AHEAD):
        if step == FAULT_STEP and rank == CULPRIT:
            fail()
        torch.cuda._sleep(LONG_KERNEL_CYCLES if (step, BLOCKER) == (FAULT_STEP, "kernel") else 10**7)
        if BLOCKER == "nccl" or step < FAULT_STEP:
            dist.all_reduce(gradient)
        optimizer.step()
        own.on_host = 100 * rank + step + 1
        own.on_gpu.copy_(optimizer.table[own.on_host, :1])
        checkpoints.step()
    torch.cuda.synchronize()
    time.sleep(3600)


def fail():
    torch.cuda.synchronize()
    time.sleep(0.5)
    if FAULT == "ecc":
        with open(os.environ["CUDASIM_FAULTS"], "w") as faults:
            print(CULPRIT, "ecc", file=faults)
        while True:
            torch.cuda._sleep(10**7)
            torch.cuda.synchronize()
    if FAULT == "raise":
        raise ValueError("a bad batch")
    os.kill(os.getpid(), signal.SIGKILL if FAULT == "kill" else signal.SIGSTOP)


def launch(attempt):
    """Like torchrun, send SIGTERM to all ranks when one has ended. A hang is ended once it has been rescued."""
    ranks = [multiprocessing.get_context("fork").Process(target=train, args=(rank, attempt)) for rank in range(RANKS)]
    for process in ranks:
        process.start()
    while not attempt and all(process.is_alive() for process in ranks) and not os.path.exists("end"):
        time.sleep(0.1)
    for process in ranks if not attempt else ():
        process.terminate()
        if process.is_alive():
            os.kill(process.pid, signal.SIGCONT)
    for process in ranks:
        process.join()


if __name__ == "__main__":
    import torch._dynamo  # optimizers import it

    launch(0)
    if FAULT == "ecc":
        os.truncate(os.environ["CUDASIM_FAULTS"], 0)
    launch(1)

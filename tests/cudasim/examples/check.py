"""Checks the stand-in itself, without Stallwatch. Run under `simulate torchrun`, on two ranks or more."""

import os
import tempfile
import threading
import time

import torch
import torch.distributed as dist

faults = os.environ["CUDASIM_FAULTS"] = tempfile.mktemp()  # each rank has its own here
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl", device_id=rank)


def on_gpu(*values):
    return torch.tensor(values).cuda()  # by a copy: a kernel such as that of `ones` would compute nothing


def spin(seconds):
    torch.cuda._sleep(int(seconds * 2e9))


def event():
    return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))


def fault(text):
    with open(faults, "w") as file:
        file.write(text and f"{rank} {text}")
    time.sleep(0.1)


def refusal(action):
    try:
        action()
    except RuntimeError as error:
        return str(error)
    return ""


# Data arrives
everyone = list(range(size))
dist.all_reduce(total := on_gpu(rank))
dist.broadcast(told := on_gpu(rank), 1)
dist.all_gather_into_tensor(gathered := on_gpu(*[0] * size), on_gpu(rank))
dist.reduce_scatter_tensor(share := on_gpu(0), on_gpu(*everyone))
dist.all_to_all_single(dealt := on_gpu(*[0] * size), on_gpu(*[rank] * size))
dist.all_reduce(half := on_gpu(rank), group=[dist.new_group(everyone[i::2]) for i in (0, 1)][rank % 2])
ring = [
    dist.P2POp(dist.isend, on_gpu(rank), (rank + 1) % size),
    dist.P2POp(dist.irecv, got := on_gpu(0), (rank - 1) % size),
]
dist.batch_isend_irecv(ring)[0].wait()
assert (total.item(), told.item(), share.item(), got.item()) == (sum(everyone), 1, rank * size, (rank - 1) % size)
assert (gathered.tolist(), dealt.tolist(), half.item()) == (everyone, everyone, sum(everyone[rank % 2 :: 2]))

# The host runs ahead, a future completes at once, and a collective ends when its last member has come
dist.barrier()
first = event()
spin(1.0 if rank == 0 else 0)
work = dist.all_reduce(total, async_op=True)
work.wait()
last = event()
assert work.get_future().done() and not work.is_completed() and not last.query()
last.synchronize()
assert 800 < first.elapsed_time(last) < 1200

# The queue is finite
began = time.monotonic()
spin(0.5)
for _ in range(1100):
    spin(0)
assert time.monotonic() - began > 0.4

# A query from another thread breaks a capture
with torch.cuda.stream(torch.cuda.Stream()):
    (graph := torch.cuda.CUDAGraph()).capture_begin()
    (thread := threading.Thread(target=refusal, args=[last.query])).start()
    thread.join()
    assert "previous error during capture" in refusal(graph.capture_end)
dist.destroy_process_group()

# Faults
fault("slow 2")
first, _, last = event(), spin(0.1), event()
last.synchronize()
assert 170 < first.elapsed_time(last) < 260
fault("freeze")
last = event()
time.sleep(0.2)
assert not last.query()
fault("")
assert last.query()
fault("ecc")
fault("")
assert "ECC" in refusal(torch.cuda.synchronize)
os.remove(faults)
print(f"rank {rank} ok", flush=True)
os._exit(0)  # torch cannot tidy up after a sticky error

"""Scripts as the guides of Accelerate, DeepSpeed and Ray Train write them. They know nothing of Stallwatch.

Usage: launchers.py accelerate|deepspeed|ray FOLDER [--zero STAGE] [--address RAY_HEAD] [--story STORY]
The job is healthy until FOLDER/slow exists. Then the last rank reads slowly. Once FOLDER/hang exists, rank 0 hangs.
"""

import argparse
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

ACCUMULATION = 2


class Rows(torch.utils.data.Dataset):
    def __init__(self, folder):
        self.folder = folder

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        if dist.get_rank() == dist.get_world_size() - 1 and (self.folder / "slow").exists():
            time.sleep(0.04)  # at: slow
        return torch.randn(8)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1))

    def forward(self, x):
        time.sleep(0.02)
        return self.layers(x).square().mean()


def log(folder, batches):
    if dist.get_rank() == 0 and batches % ACCUMULATION == 0:
        if (folder / "hang").exists():
            time.sleep(3600)  # at: hang
        with (folder / "steps-0").open("a") as steps:
            print(batches // ACCUMULATION, file=steps)


def with_accelerate(options):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=ACCUMULATION)
    model = Model()
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.AdamW(model.parameters()), torch.utils.data.DataLoader(Rows(options.folder))
    )
    for batches, batch in enumerate(loader, 1):
        with accelerator.accumulate(model):
            accelerator.backward(model(batch))
            optimizer.step()
            optimizer.zero_grad()
        log(options.folder, batches)


def with_deepspeed(options):
    import deepspeed

    deepspeed.init_distributed("gloo")
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": ACCUMULATION,
        "optimizer": {"type": "AdamW", "params": {"torch_adam": True}},
        "zero_optimization": {"stage": options.zero, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000},
    }
    model = Model()
    groups = [{"params": list(layer.parameters())} for layer in model.layers]  # ZeRO steps the optimizer for each
    engine, *_ = deepspeed.initialize(model=model, model_parameters=groups, config=config)
    for batches, batch in enumerate(torch.utils.data.DataLoader(Rows(options.folder)), 1):
        engine.backward(engine(batch))
        engine.step()
        log(options.folder, batches)


def with_ray(options):
    import ray
    import ray.train.collective
    import ray.train.torch

    driver = os.getpid()

    def train():
        is_odd_one = dist.get_rank() == 1
        if options.story == "stuck_at_start" and is_odd_one:
            time.sleep(3600)  # at: stuck_at_start
        model = ray.train.torch.prepare_model(Model())
        optimizer = torch.optim.AdamW(model.parameters())
        loader = ray.train.torch.prepare_data_loader(torch.utils.data.DataLoader(Rows(options.folder)))
        for batches, batch in enumerate(loader, 1):
            loss = model(batch)
            loss.backward()
            if batches % ACCUMULATION == 0:
                optimizer.step()
                optimizer.zero_grad()
            log(options.folder, batches)
            if batches % 50 == 0:
                ray.train.report({"loss": loss.item()})
            if batches == 40 and options.story == "cancelled" and is_odd_one:
                os.kill(driver, signal.SIGINT)
            if batches == 60 and options.story not in (None, "cancelled"):
                break
        assert ray.train.collective.broadcast_from_rank_zero(dist.get_rank()) == 0
        ray.train.collective.barrier()
        if options.story == "crash" and is_odd_one:
            raise OSError("shard 7 is corrupt")  # at: crash
        if options.story == "stuck_in_save" and is_odd_one:
            time.sleep(3600)  # at: stuck_in_save
        ray.train.report({"loss": loss.item()})

    if options.address:
        ray.init(options.address)
    else:
        ray.init("local", num_cpus=3, include_dashboard=False, object_store_memory=100 << 20)
    ray.train.torch.TorchTrainer(
        train,
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(name="tiny-model", storage_path=str(options.folder / "results")),
    ).fit()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("framework")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--zero", type=int, default=0)
    parser.add_argument("--address")
    parser.add_argument("--story", help="for Ray: a short job, and what befalls its rank 1")
    parser.add_argument("--local_rank", help="DeepSpeed's launcher passes it")
    options = parser.parse_args()
    globals()[f"with_{options.framework}"](options)

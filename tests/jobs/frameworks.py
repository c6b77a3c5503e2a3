"""Scripts as the frameworks' own guides write them.

Usage: frameworks.py spawn|trainer|lightning none|hang|crash|slow|evict
"""

import atexit
import gc
import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

FRAMEWORK, FAULT = sys.argv[1:3]
IS_RESUMED = os.path.exists("resume")
STEPS = 5000 if FAULT in ("slow", "evict") else 40


class Rows(torch.utils.data.Dataset):
    fetched = 0

    def __len__(self):
        return 2 * STEPS

    def __getitem__(self, index):
        self.fetched += 1
        if dist.get_rank() == 1 and self.fetched > 20:
            if FAULT == "hang":
                time.sleep(3600)  # at: hang
            if FAULT == "crash":
                raise OSError("shard 7 is corrupt")  # at: crash
            if FAULT == "slow":
                time.sleep(0.04)
        return {"x": torch.randn(8)}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 1)

    def forward(self, x):
        time.sleep(0.03)
        return {"loss": self.layer(x).square().mean()}


def note(step):
    """Returns whether to stop."""
    if dist.get_rank() == 0:
        with open("steps-0", "a") as log:
            print(step - 1, file=log)
    return IS_RESUMED


def break_first_save():
    save = torch.save

    def full_disk(*args, **kwargs):
        torch.save = save
        raise OSError(28, "No space left on device")

    if not IS_RESUMED and os.environ.get("LOCAL_RANK", "0") == "0":
        torch.save = full_disk


def worker(rank):
    os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="12355")
    dist.init_process_group("gloo", rank=rank, world_size=2)
    model = nn.parallel.DistributedDataParallel(Model())
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in torch.utils.data.DataLoader(Rows(), sampler=torch.utils.data.DistributedSampler(Rows())):
        optimizer.zero_grad()
        model(**batch)["loss"].backward()
        optimizer.step()
    dist.destroy_process_group()


def spawn():
    torch.multiprocessing.spawn(worker, nprocs=2)


def trainer():
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        "out", per_device_train_batch_size=1, num_train_epochs=1, use_cpu=True, ddp_backend="gloo", report_to=[]
    )
    if FAULT != "evict":
        Trainer(Model(), arguments, train_dataset=Rows()).train()
        return
    from transformers import TrainerCallback

    from stallwatch.trainer_hooks.huggingface import StallwatchCallback

    class Notes(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_training_stop = note(state.global_step)

    class LateTrainer(Trainer):
        def _save_checkpoint(self, *args):
            time.sleep(dist.get_rank())  # so rank 1 writes its files after rank 0 has failed
            super()._save_checkpoint(*args)

    break_first_save()
    fitter = LateTrainer(Model(), arguments, train_dataset=Rows(), callbacks=[Notes(), StallwatchCallback()])
    fitter.train(resume_from_checkpoint=IS_RESUMED)


def lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    callbacks = []
    if FAULT == "evict":
        from stallwatch.trainer_hooks.lightning import StallwatchCallback

        class Notes(lightning.Callback):
            def on_train_batch_end(self, trainer, *_):
                trainer.should_stop = note(trainer.global_step)

        break_first_save()
        callbacks = [Notes(), StallwatchCallback(), lightning.pytorch.callbacks.ModelCheckpoint("out", save_last=True)]
    fitter = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, callbacks=callbacks)
    fitter.fit(Module(), torch.utils.data.DataLoader(Rows()), ckpt_path="last" if IS_RESUMED else None)


if __name__ == "__main__":
    atexit.register(gc.freeze)  # saves a second of collecting torch at exit
    globals()[FRAMEWORK]()

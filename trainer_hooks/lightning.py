"""`Trainer(callbacks=[StallwatchCallback()])`"""

import importlib.util
import os
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from . import attach, record
from .checkpoints.requests import Requests
from .checkpoints.tensors import divergence_check

# Lightning has two names, and each refuses the other's callbacks.
_HAS_OLD_NAME = "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules
if TYPE_CHECKING or (importlib.util.find_spec("lightning") and not _HAS_OLD_NAME):
    from lightning.pytorch import Callback
else:
    from pytorch_lightning import Callback

_FILE_NAME = "last-stallwatch.ckpt"  # `ckpt_path="last"` takes the newest file whose name begins so


class StallwatchCallback(Callback):
    """Lets Stallwatch ask for one of Lightning's own checkpoints. Resume it with `ckpt_path="last"`."""

    def __init__(self) -> None:
        attach()
        self._requests: Requests | None = None
        self._step = 0

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._requests = Requests(lambda: _save(trainer), divergence_check(pl_module))
        self._requests.start_at(trainer.global_step)
        self._step = trainer.global_step

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        record(loss=outputs.get("loss") if isinstance(outputs, Mapping) else outputs)
        if self._requests and trainer.global_step != self._step:  # else gradients are still accumulating
            self._step = trainer.global_step
            self._requests.step()

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        if self._requests and not self._requests.is_saving:
            self._requests.progress.has_checkpoint(self._requests.done)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._requests = None  # a spawned rank sends its callbacks back by pickle


def _save(trainer: Any) -> None:
    directory = getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir
    try:
        trainer.save_checkpoint(os.path.join(directory, _FILE_NAME))
    except Exception:
        trainer.strategy.barrier()  # it ends in one, where the ranks that did not fail are waiting
        raise

"""Writes a rescued state as a checkpoint of Hugging Face's Trainer.

The Trainer's own code for that uses collectives, reads the live state, and writes only on rank 0.
"""

import copy
import dataclasses
import functools
import importlib
import os
import threading
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from ..checkpoints import folder
from ..checkpoints.contents import CheckpointContents
from ..checkpoints.writing import WriteGroup
from ..recording.frames import thread_stacks
from . import NoRescue
from .plain_state import PlainState, RecordedValue, flush_tree
from .target import RescuedState

STATE_FILE = "trainer_state.json"


def checkpoint_path(output_dir: Path | str, step: int) -> Path:
    """Return the folder in which the Trainer keeps the checkpoint of a step."""
    return Path(output_dir, f"checkpoint-{step}")


class TrainerTarget:
    """The RescueTarget of a Trainer."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._training_thread = trainer, threading.get_ident()
        self.directory = Path(trainer.args.output_dir).absolute()

    @functools.cached_property
    def contents(self) -> CheckpointContents:
        trainer = self._trainer
        if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
            raise NoRescue("with FSDP or DeepSpeed, only the Trainer's own collectives can write its checkpoint")
        if trainer.args.save_on_each_node:
            raise NoRescue("with `save_on_each_node`, its ranks share no directory")
        objects = {
            "model": self._model,
            "optimizer": getattr(trainer.optimizer, "optimizer", trainer.optimizer),  # Accelerate wraps it
            "scheduler": trainer.lr_scheduler,
            "scaler": trainer.accelerator.scaler,
            "progress": RecordedValue(self._progress),
        }
        return CheckpointContents({name: item for name, item in objects.items() if item is not None})

    @property
    def _model(self) -> Any:
        return getattr(self._trainer.model, "_orig_mod", self._trainer.model)

    def is_writing(self) -> bool:
        stack = thread_stacks(self._training_thread.__eq__).get(self._training_thread, [])
        is_in_collective = any(file.endswith("distributed_c10d.py") for file, _, _ in stack)
        return any(name == "_save_checkpoint" for _, _, name in stack) and not is_in_collective

    def has_checkpoint(self, step: int) -> bool:
        names = (STATE_FILE, *(f"rng_state_{rank}.pth" for rank in range(self._trainer.args.world_size)))
        return all((checkpoint_path(self.directory, step) / name).exists() for name in names)

    def write(self, state: RescuedState, group: WriteGroup, draft: Path) -> None:
        plain = PlainState.of(state, self.contents)
        objects = plain.ranks[0].own["objects"]
        draft.mkdir()
        self._write_model(plain.model, draft)
        torch.save(plain.optimizers["optimizer"], draft / "optimizer.pt")
        torch.save(self._trainer.args, draft / "training_args.bin")
        for name in {"scheduler", "scaler"} & objects.keys():
            torch.save(objects[name], draft / f"{name}.pt")
        for rank in plain.ranks:
            torch.save(_random_state(rank.own["random"]), draft / f"rng_state_{rank.rank}.pth")
        progress = copy.copy(self._trainer.state)
        log = [entry for entry in list(progress.log_history) if entry.get("step", 0) <= state.copy.step]
        vars(progress).update(objects["progress"], log_history=log)
        progress.save_to_json(str(draft / STATE_FILE))
        flush_tree(draft)
        target = checkpoint_path(self.directory, state.copy.step)
        if target.exists():  # a save of the Trainer's that the fault cut short
            target.rename(target.with_name(f".{target.name}.replaced-{os.urandom(4).hex()}"))
        draft.rename(target)
        folder.flush(self.directory)

    def _progress(self) -> dict[str, Any]:
        """Return the Trainer's state. Its log only grows, so that is cut to length in a rescue."""
        trainer, by_class = self._trainer, defaultdict(list)
        for callback in (*trainer.callback_handler.callbacks, trainer.control):
            if type(callback).__name__ in trainer.state.stateful_callbacks and hasattr(callback, "from_state"):
                by_class[type(callback).__name__].append(callback.state())
        fields = {field.name: getattr(trainer.state, field.name) for field in dataclasses.fields(trainer.state)}
        callbacks = {name: states if len(states) > 1 else states[0] for name, states in by_class.items()}
        return fields | {"log_history": [], "stateful_callbacks": callbacks}

    def _write_model(self, weights: dict[str, Any], draft: Path) -> None:
        if hasattr(self._model, "save_pretrained") and hasattr(self._model, "config"):
            self._model.save_pretrained(draft, state_dict=weights)
        if not any(draft.glob("*.safetensors")):  # a plain module, or one that writes only on rank 0
            dense = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in weights.items()}
            save_file = importlib.import_module("safetensors.torch").save_file
            save_file(dense, draft / "model.safetensors", metadata={"format": "pt"})
            if hasattr(config := getattr(self._model, "config", None), "to_json_file"):
                config.to_json_file(draft / "config.json")  # type: ignore[union-attr]
        if processor := getattr(self._trainer, "processing_class", None):
            processor.save_pretrained(draft)


def _random_state(recorded: dict[str, Any]) -> dict[str, Any]:
    state = {"python": recorded["python"], "numpy": recorded["numpy"], "cpu": recorded["torch"]}
    if "cuda" in recorded:  # the Trainer sets the generator of every GPU, and the rank uses one
        state["cuda"] = [recorded["cuda"]] * torch.cuda.device_count()
    return state

"""`Trainer(..., callbacks=[StallwatchCallback()])`"""

import inspect
import shutil
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback

from . import attach, record
from .checkpoints.progress import say
from .checkpoints.requests import Requests
from .checkpoints.tensors import divergence_check


class StallwatchCallback(TrainerCallback):
    """Lets Stallwatch ask for one of the Trainer's own checkpoints. Resume it with `resume_from_checkpoint`."""

    def __init__(self) -> None:
        attach()
        self._requests: Requests | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer = _calling_trainer()
        if trainer is None or args.save_only_model:
            say("warning: this Trainer cannot save all that it needs to resume, so it gets no checkpoint requests")
            return
        self._requests = Requests(lambda: _save(trainer), divergence_check(trainer.model))
        self._requests.start_at(state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._requests:
            self._requests.step()

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._requests:
            self._requests.progress.has_checkpoint(state.global_step)

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        record(loss=(kwargs.get("logs") or {}).get("loss"))


def _calling_trainer() -> Any:
    """A callback is not given its Trainer, and `control.should_save` would let a full disk end the job."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), Trainer):
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None


def _save(trainer: Any) -> None:
    path = Path(trainer.args.output_dir, f"checkpoint-{trainer.state.global_step}")
    was_there = path.exists()
    try:
        trainer._save_checkpoint(trainer.model_wrapped, None)
    except Exception:
        if not was_there:
            shutil.rmtree(path, ignore_errors=True)  # the Trainer would take half a checkpoint for its newest
        raise
    trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)

"""The callback for Hugging Face's Trainer: `Trainer(..., callbacks=[StallwatchCallback()])`."""

import contextlib
import inspect
import os
import secrets
import shutil
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback

from . import attach, record
from .checkpoints.progress import say
from .checkpoints.requests import CheckpointRequests
from .checkpoints.tensors import divergence_check
from .rescue.trainer_target import STATE_FILE, TrainerTarget, checkpoint_path


class StallwatchCallback(TrainerCallback):
    """Attaches the hooks, records the loss, and lets Stallwatch ask the Trainer for a checkpoint.

    Pass one to the Trainer on every rank. On a request, all ranks save `output_dir/checkpoint-N` at the same step with
    the Trainer's own code. Resume with `train(resume_from_checkpoint=True)`. They do the same at SIGTERM. Under DDP,
    when a rank hangs or dies, another writes such a checkpoint of the last finished step.

    If a save fails, or a parameter is not finite, training continues and the failure pages. After a save for an
    eviction, `train()` raises SystemExit with status 75. With `save_only_model` the callback warns and takes no
    requests, because such a checkpoint cannot be resumed.
    """

    def __init__(self) -> None:
        attach()
        self._requests: CheckpointRequests | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer = _calling_trainer()
        if trainer is None or args.save_only_model:
            say("warning: this Trainer cannot save all that it needs to resume, so it gets no checkpoint requests")
            return
        self._requests = CheckpointRequests(
            lambda: _save(trainer),
            divergence_check(trainer.model),
            TrainerTarget(trainer),
            clean_up=lambda: _remove_partial(trainer),
        )
        self._requests.start_at(state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._requests:
            self._requests.step()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._requests:
            self._requests.unplanned.close()

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._requests:
            self._requests.progress.has_checkpoint(state.global_step)

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        record(loss=(kwargs.get("logs") or {}).get("loss"))


def _calling_trainer() -> Any:
    """Return the Trainer that is calling the callback, found on the stack, or None.

    A callback is not given its Trainer. It could set `control.should_save` instead, but then a full disk would end the
    job.
    """
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), Trainer):
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None


def _current_checkpoint(trainer: Any) -> Path:
    return checkpoint_path(trainer.args.output_dir, trainer.state.global_step)


def _save(trainer: Any) -> None:
    try:
        trainer._save_checkpoint(trainer.model_wrapped, None)
    except Exception:
        if not trainer.args.should_save:  # the Trainer resumes without this file, but not with a part of it
            with contextlib.suppress(OSError):
                (_current_checkpoint(trainer) / f"rng_state_{trainer.args.process_index}.pth").unlink()
        raise
    trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)


def _remove_partial(trainer: Any) -> None:
    """Remove what a failed save has left, or the Trainer would try to resume from it.

    The main rank writes the Trainer's state last, and then deletes older checkpoints, so one with that file must stay.
    A late rank makes the folder again for its random state, after the main rank has removed it.
    """
    path = _current_checkpoint(trainer)
    with contextlib.suppress(OSError):
        names = os.listdir(path)
        is_only_random_state = all(name.startswith("rng_state") for name in names)
        if is_only_random_state or (trainer.args.should_save and STATE_FILE not in names):
            # Renamed first, so that a rank which is still writing cannot keep the folder from going.
            shutil.rmtree(path.rename(path.with_name(f"partial-{secrets.token_hex(4)}")), ignore_errors=True)

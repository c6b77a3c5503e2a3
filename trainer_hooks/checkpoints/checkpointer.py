"""`Checkpointer`"""

import os
import threading
import time
from pathlib import Path
from typing import Any

from .. import phase
from . import folder
from .ballot import Abandoned, describe
from .contents import Contents
from .progress import say
from .requests import Requests
from .team import Team
from .writing import Write


class Checkpointer:
    """Saves a job every `every` steps and whenever Stallwatch asks, and resumes it.

    Make one on every rank, after the process group, with a `directory` that all ranks share. Each further keyword is an
    object with `state_dict` and `load_state_dict`, or a `torch.Generator`. The newest `keep` checkpoints stay. With
    `stage_dir`, a rank writes to that local folder first. It needs no Stallwatch service.

    Raises TypeError or ValueError for a bad argument, and OSError if `directory` cannot be made.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        every: int | None = None,
        keep: int = 3,
        stage_dir: str | os.PathLike[str] | None = None,
        **objects: Any,
    ) -> None:
        for name, value in (("every", 1 if every is None else every), ("keep", keep)):
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"Checkpointer: {name} must be a positive whole number, not {value!r}")
        if "://" in os.fspath(directory):
            raise ValueError(f"Checkpointer: {directory} is a URL; give a directory that is mounted on every node")
        self._contents = Contents({name: item for name, item in objects.items() if item is not None})
        self._directory = Path(directory).absolute()
        self._directory.mkdir(parents=True, exist_ok=True)
        self._stage_dir = Path(stage_dir).absolute() if stage_dir else None
        self._every, self._keep = every, keep
        self._requests = Requests(self._save_now)
        self._team: Team | None = None
        self._writing: threading.Thread | None = None
        self._problem: str | None = None
        self._saved_step: int | None = None
        self._spared: set[int] | None = None  # checkpoints that pruning must not touch

    def resume(self) -> int:
        """Loads the newest checkpoint that is whole, and returns the number of steps done; 0 if there is none.

        Call it on every rank. Raises ValueError if the checkpoint does not fit the objects, and RuntimeError if the
        directory cannot be read or a newer Stallwatch wrote it.
        """
        self._wait_for_writing()
        team, self._spared = self._joined(), set()
        with phase("loading a checkpoint"):
            try:
                with team.task():
                    manifest = self._newest_whole(team, self._spared)
            except Abandoned as error:
                raise RuntimeError(f"cannot resume from {self._directory}: {error}") from None
            if manifest:
                path = folder.path_of(self._directory, manifest.step)
                self._contents.restore(path, manifest, team.world.rank, team.world.size)
        self._requests.start_at(manifest.step if manifest else 0)
        return self._requests.done

    def step(self) -> None:
        """Call it on every rank as the last thing in each step, after the scheduler's step too.

        A save that fails is a warning, never an exception. After a save for an eviction it exits with status 75.
        """
        requests = self._requests
        requests.step()
        if self._every and requests.done % self._every == 0 and requests.done != self._saved_step:
            with phase("a checkpoint"):
                self._start_writing(tells_failure=True)

    def _save_now(self) -> None:
        self._start_writing(tells_failure=False)
        self._wait_for_writing()
        if self._problem:
            raise Abandoned(self._problem)

    def _joined(self) -> Team:
        self._team = self._team or Team()
        return self._team

    def _newest_whole(self, team: Team, damaged: set[int]) -> folder.Manifest | None:
        world = team.world
        for step in team.share(None, lambda _: folder.steps_in(self._directory)):
            path, manifest = folder.path_of(self._directory, step), None
            try:
                manifest = folder.read_manifest(self._directory, step)
                damage = folder.damage_in(path, dict(sorted(manifest.files.items())[world.rank :: world.size]))
            except folder.Damaged as error:
                damage = str(error)
            if not (damage := team.share(damage, lambda all_of_it: next(filter(None, all_of_it), None))):
                return manifest
            damaged.add(step)
            if world.rank == 0:
                say(f"warning: passing over the damaged checkpoint {path}: {damage}")
        if damaged and world.rank == 0:
            say(f"warning: no checkpoint in {self._directory} is whole, so training starts from step 0")
        return None

    def _start_writing(self, tells_failure: bool) -> None:
        self._wait_for_writing()
        team, step, began_at = self._joined(), self._requests.done, time.monotonic()
        if self._spared is None:
            self._spared = set(folder.steps_in(self._directory))
            if self._spared and team.world.rank == 0:
                say(
                    f"warning: resume() was not called, and a later one may take an old checkpoint in {self._directory}"
                )
        self._saved_step = step
        try:
            write: Write | Exception = Write(self._contents.snapshot(team.world.rank), team.world.rank == 0)
        except Exception as error:
            write = error
        # Not a daemon, so that the last save of a job is finished before the process exits.
        arguments = (team, write, step, began_at, tells_failure)
        self._writing = threading.Thread(target=self._write, args=arguments, name="stallwatch-save", daemon=False)
        self._writing.start()

    def _write(self, team: Team, write: Write | Exception, step: int, began_at: float, tells_failure: bool) -> None:
        progress, is_first_rank = self._requests.progress, team.world.rank == 0
        try:
            with team.task():
                if isinstance(write, Exception):
                    raise write
                write.run(team, self._directory, self._stage_dir, step)
        except Exception as error:
            self._problem = describe(error)
            if tells_failure:
                progress.failed(step, self._problem, is_first_rank)
            return
        self._problem = None
        progress.saved(step, began_at)
        self._spared = (self._spared or set()) - {step}
        if is_first_rank:
            try:
                folder.prune(self._directory, step, self._keep, self._spared)
            except OSError as error:
                say(f"warning: old checkpoints in {self._directory} cannot be removed: {error}")

    def _wait_for_writing(self) -> None:
        if self._writing:
            self._writing.join()

"""Writes one snapshot in the format of torch.distributed.checkpoint.

These are the steps of `dcp.save`, with the team in place of its collectives, and checks before the result counts.
"""

import shutil
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp

from . import folder
from .ballot import Abandoned
from .contents import Snapshot
from .team import Team


class Write:
    def __init__(self, snapshot: Snapshot, is_first_rank: bool) -> None:
        """Call it on the training thread: planning asks the device mesh, which needs its process groups."""
        self._snapshot: Snapshot | None = snapshot
        # DDP's buffers are those of rank 0.
        self._planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)
        self._planner.set_up_planner(state_dict=snapshot.state, is_coordinator=is_first_rank)
        self._plan = self._planner.create_local_plan()
        self._metadata: Any = None

    def run(self, team: Team, directory: Path, stage_dir: Path | None, step: int) -> None:
        """Call it inside a task of the team."""
        world, draft = team.world, folder.draft_of(directory, step, team.name)
        stage = stage_dir / f"stallwatch-{team.name}-{world.rank}" if stage_dir else None
        try:
            if world.rank == 0:
                folder.remove_drafts(directory, but=draft)
            results = self._write(team, stage or draft)
            files = {name: folder.sum_of((stage or draft) / name) for name in _files_of(results)}
            if stage:
                draft.mkdir(parents=True, exist_ok=True)
                for name, expected in files.items():
                    folder.move(stage / name, draft / name, expected)
            team.share((results, files), lambda parts: self._finish(draft, step, parts))
        except BaseException:
            shutil.rmtree(draft, ignore_errors=True)  # the disk may be full of it
            raise
        finally:
            if stage:
                shutil.rmtree(stage, ignore_errors=True)

    def _write(self, team: Team, path: Path) -> list[Any]:
        assert self._snapshot
        if name := self._snapshot.non_finite():
            raise Abandoned(f"{name} has non-finite values on rank {team.world.rank}")
        writer = _writer(path)
        writer.set_up_storage_writer(team.world.rank == 0)

        def plan_all(plans: list[Any]) -> list[Any]:
            plans, self._metadata = self._planner.create_global_plan(plans)
            return list(writer.prepare_global_plan(plans))

        plan = team.consult(writer.prepare_local_plan(self._plan), plan_all)
        results: list[Any] = writer.write_data(self._planner.finish_plan(plan), self._planner).wait()
        self._snapshot, self._planner.state_dict = None, {}  # the copy to shared storage may take long
        return results

    def _finish(self, draft: Path, step: int, parts: list[tuple[list[Any], folder.Sums]]) -> None:
        writer = _writer(draft)
        writer.set_up_storage_writer(True)
        writer.finish(self._metadata, [results for results, _ in parts])
        files = {name: total for _, sums in parts for name, total in sums.items()}
        files[".metadata"] = folder.sum_of(draft / ".metadata")
        folder.publish(draft, folder.Manifest(step, len(parts), files))


def _writer(path: Path) -> dcp.FileSystemWriter:
    # Copying ahead would make a CUDA context on GPU 0 from this thread.
    return dcp.FileSystemWriter(path, per_thread_copy_ahead=0)


def _files_of(results: list[Any]) -> set[str]:
    return {result.storage_data.relative_path for result in results}

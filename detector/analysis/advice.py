"""The next steps for each cause. Commands contain only numbers, so no text from a job can reach a shell."""

import signal
from typing import Final

from stallwatch.protocol.batch import ExitInfo

from ..state.rank_view import RankView

_BY_CAUSE: Final = {
    "data_loader": "Check the dataset and its storage{at}. To see a worker's problem in the rank, set num_workers=0.",
    "gc": "Collect garbage at the same step on all ranks: call gc.disable(), then gc.collect() every N steps.",
    "user_code": "Look at what the rank does{at}.",
    "gil_held": "Find the native call{at} that does not return.",
    "exception": "Fix the exception{at}. Any connection errors of other ranks follow from it.",
    "ecc": "This is a hardware fault, and only the job has reported it. "
    "If `nvidia-smi -q -d ECC` on the node confirms it, evict the node and reset the GPU.",
    "out_of_memory": "Use a smaller batch or fewer data loader workers, or request more memory.",
    "process_died": "Find out what ended it: read the rank's log, the scheduler's log, and `dmesg -T` on its node.",
    "exited_early": "Give every rank the same number of steps: shard the data evenly and agree on skipped batches.",
    "never_started": "Read the launcher's log for the missing ranks, and check WORLD_SIZE against the tasks started.",
    "collective_mismatch": "Make every rank issue the same collectives in the same order. "
    "Look for rank-dependent branches, skipped batches and uneven data.",
    "deadlock": "Break the cycle: use groups in the same order on all ranks, and pair sends with batch_isend_irecv.",
    "pipeline_stage": "Move layers from the heaviest stage to the others.",
    "uneven_work": "Balance the work between ranks, for example by packing or sorting sequences by length.",
    "shared_memory": "Give /dev/shm more room: --shm-size or --ipc=host in Docker, or a memory emptyDir on Kubernetes.",
    "storage": "Check the file system that the job uses{at}, and its mount on that node.",
    "open_files": "Raise the limit with `ulimit -n`, or use fewer data loader workers. Look for files that stay open.",
    "gpu_hang": "Read `dmesg -T` on the node. If this GPU hangs in other jobs too, take the node out of service.",
    "network_error": "Check the ports and cables at both ends, and whether the peer's process had already died.",
    "non_finite": "Go back to a checkpoint from before the first NaN. "
    "If it recurs, lower the learning rate or check the data.",
    "replica_divergence": "Go back to a checkpoint from before the replicas differed, and test their GPUs.",
    "time_limit": "Start it again from its last checkpoint, or ask for more time.",
    "preempted": "Start it again from its last checkpoint, unless the scheduler does that.",
    "cancelled": "If that was not intended, find out who sent the signal. Start it again from its last checkpoint.",
    "node_failure": "Start the job again without that node. `sinfo -R`, or the node's events, show why it went down.",
}
_BY_SIGNAL: Final[dict[int, str]] = {
    signal.SIGKILL: "The kernel's OOM killer is the usual sender, when the host runs out of memory. Check `dmesg -T`.",
    signal.SIGSEGV: "Native code crashed with a segmentation fault. Run with PYTHONFAULTHANDLER=1 to see where.",
    signal.SIGBUS: "Shared memory that has run out is the usual cause of a bus error. Check `df -h /dev/shm`.",
    signal.SIGABRT: "NCCL's watchdog aborts a rank after a time-out, and so does an error in native code. "
    "The reason is earlier in the log: give `stallwatch analyze` the whole log, from every node.",
}
_NO_ERROR_SHOWN = "Its error is not in these files. Give `stallwatch analyze` the whole log, from every node."


def for_logged_exit(ending: ExitInfo) -> str:
    """Return what to do about an exit of which a log shows only the signal or status, or "" for the usual advice."""
    return _NO_ERROR_SHOWN if ending.exit_code else _BY_SIGNAL.get(ending.signal or 0, "")


def next_steps(cause: str, view: RankView | None = None, location: str | None = None, instead: str = "") -> list[str]:
    """Return what to do about `cause` at `location`, with a command for the rank `view` if its process is alive.

    `instead` replaces the general advice for the cause.
    """
    step = instead or _BY_CAUSE.get(cause, "").format(at=f" at {location}" if location else "")
    steps = [step] if step else []
    if view and view.fixed.pid and view.gone_at is None and view.has_process:
        command = "kill -CONT" if cause == "process_stopped" else "py-spy dump --native --pid"
        if not view.ending or cause == "exception":
            steps.append(f"On {view.node}, run: {command} {view.fixed.pid}")
    return steps

"""The user's job: a tree of processes."""

import contextlib
import ctypes
import os
import signal
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import psutil

from stallwatch.errors import StallwatchError

_PR_SET_CHILD_SUBREAPER = 36
_GRACE_SECONDS = 4.0
_KILL_ROUNDS = 5


class Job:
    """The user's command and all its descendants. `sidecar_pids` returns our other children, which are left out."""

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        signal_mask: Iterable[int],
        sidecar_pids: Callable[[], Collection[int | None]],
    ) -> None:
        """Start the command with our terminal, process group and open files, as a shell would.

        Raises StallwatchError, with status 126 or 127, if it cannot be started.
        """
        self.exit_status: int | None = None
        self._sidecar_pids = sidecar_pids
        self._spared: list[psutil.Process] = []
        # torchrun gives each rank its own session, so an orphaned rank can be found only if it becomes our child.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        try:
            self.pid = os.posix_spawnp(
                command[0],
                list(command),
                environment,
                setsigmask=signal_mask,
                setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
            )
        except (FileNotFoundError, ValueError):
            raise StallwatchError(f"{command[0]}: command not found", 127) from None
        except OSError as error:
            hint = f"; did you mean `python {command[0]}`?" if command[0].endswith(".py") else ""
            raise StallwatchError(f"{command[0]}: cannot be run: {error.strerror}{hint}", 126) from None

    def note_exit(self, exit_code: int) -> None:
        self.exit_status = 128 - exit_code if exit_code < 0 else exit_code  # a signal, as shells report it

    def send(self, number: int) -> None:
        """Send a signal to the command alone, if it is still running."""
        if self.exit_status is None:
            os.kill(self.pid, number)

    def processes(self) -> list[psutil.Process]:
        """Return the job's living processes, parents first, without the spared ones and their descendants."""
        # One scan for the whole tree. Between two, a launcher could exit and its ranks become our children unseen.
        found = psutil.Process().children(recursive=True)
        sidecars = [process for process in found if process.pid in self._sidecar_pids()]
        left_out = {process for root in (*sidecars, *self._spared) for process in _with_descendants(root)}
        return [process for process in found if process not in left_out and _is_alive(process)]

    def spare(self, roots: Iterable[psutil.Process]) -> None:
        """Leave these processes and their descendants alone: never signal them or wait for them."""
        self._spared += roots

    def signal_all(self, *numbers: int) -> None:
        for process in self.processes():
            for number in numbers:
                with contextlib.suppress(psutil.Error):
                    process.send_signal(number)

    def wait_until_gone(self, seconds: float, among: Collection[int] | None = None) -> bool:
        """Wait for the job's processes to end, or only for the pids in `among`. Return whether they did."""
        deadline = time.monotonic() + seconds
        while any(among is None or process.pid in among for process in self.processes()):
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.05)
        return True

    def end(self) -> list[int]:
        """End all processes with SIGTERM, and then SIGKILL. Return the pids that survive even that."""
        self.signal_all(signal.SIGTERM, signal.SIGCONT)  # a stopped process would not see SIGTERM
        self.wait_until_gone(_GRACE_SECONDS)
        for _ in range(_KILL_ROUNDS):  # a launcher may be starting new ranks
            if not self.processes():
                return []
            self.signal_all(signal.SIGKILL)
            self.wait_until_gone(1.0)
        return [process.pid for process in self.processes()]


def _with_descendants(root: psutil.Process) -> list[psutil.Process]:
    try:
        return [root, *root.children(recursive=True)]
    except psutil.Error:
        return []


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.Error:
        return False

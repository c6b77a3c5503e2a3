"""A command that another starts for itself, such as the exporter and the detector of one `run`."""

import contextlib
import os
import signal
import socket
import sys

import psutil

from stallwatch.sockets import url_of
from stallwatch.supervision import RUN_VARIABLE, Supervisor

# Not `-m`, which would let files in the job's folder shadow modules.
_PROGRAM = "import sys; sys.path[:] = filter(None, sys.path); from stallwatch.cli import main; main()"
OWN_PROGRAM = (sys.executable, "-c", _PROGRAM)
_LISTENER_DESCRIPTOR = 3
_MAX_RESTARTS = 5
_REFUSED_TO_START = 2  # it has said why, and would do the same again


class Helper:
    """Has a session of its own, so that Ctrl-C reaches the job first. It exits when its input is closed."""

    def __init__(self, command: str, run_id: str, listener: socket.socket, variables: dict[str, str]) -> None:
        self.command = command
        self.url = url_of(listener)
        self.pid: int | None = None
        self._listener = listener
        self._variables = {**variables, RUN_VARIABLE: Supervisor(run_id, _LISTENER_DESCRIPTOR).encode()}
        self._input, self._keep_alive = os.pipe()
        self._restarts = 0

    def start(self) -> None:
        self.pid = os.posix_spawn(
            sys.executable,
            [*OWN_PROGRAM, self.command],
            os.environ | self._variables,
            file_actions=[
                (os.POSIX_SPAWN_DUP2, self._input, 0),
                (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
                (os.POSIX_SPAWN_DUP2, self._listener.fileno(), _LISTENER_DESCRIPTOR),
            ],
            setsid=True,
            setsigmask=(),
        )

    def restart(self, exit_code: int) -> bool:
        """Call it when the process has died. Returns whether it runs again."""
        self.pid = None
        self._restarts += 1
        if exit_code == _REFUSED_TO_START or self._restarts > _MAX_RESTARTS:
            self._listener.close()  # callers now fail at once, and do not queue up
            return False
        self.start()
        return True

    def stop(self, patience_seconds: float) -> None:
        os.close(self._keep_alive)
        if self.pid is not None:
            process = psutil.Process(self.pid)
            try:
                process.wait(patience_seconds)
            except psutil.TimeoutExpired:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self.pid, signal.SIGKILL)
                process.wait()
            self.pid = None
        os.close(self._input)
        self._listener.close()

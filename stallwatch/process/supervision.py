"""The environment variables that a command passes to its child processes, and those that it hides from them."""

import os
import select
import socket
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass

RUN_VARIABLE = "STALLWATCH_SUPERVISOR"
VIEWER_VARIABLE = "STALLWATCH_VIEWER"  # the token with which a dashboard reads from the reader that it has started
UNROUTED_VARIABLE = "STALLWATCH_UNROUTED"  # makes the demo's detector notify nobody, whatever the settings say
RUN_TLS_VARIABLE = "STALLWATCH_RUN_TLS"  # the key and certificate of a detector that serves a `run` on several nodes
OPENS_VARIABLE = "STALLWATCH_EXPLORER_OPENS"  # the demo's explorer opens a browser on this incident
STAND_IN_VARIABLE = "STALLWATCH_STAND_IN_GPUS"  # private: the demo's simulated GPU readings
_SECRET_VARIABLES = (
    "STALLWATCH_WEBHOOK",
    "STALLWATCH_ROUTES",
    "STALLWATCH_TOKEN",
    "STALLWATCH_DATABASE",
    "STALLWATCH_BUS",
)


@dataclass(frozen=True)
class Supervisor:
    """A child process's link to the command that started it."""

    run_id: str
    listener_descriptor: int  # the parent keeps the socket, so a restarted child has the same address

    def encode(self) -> str:
        return f"{self.run_id}:{self.listener_descriptor}"

    @classmethod
    def of_this_process(cls) -> "Supervisor | None":
        """Return the link to this process's parent, or None if a person or a service manager started it."""
        run_id, _, descriptor = os.environ.get(RUN_VARIABLE, "").partition(":")
        return cls(run_id, int(descriptor)) if run_id else None

    def listener(self) -> socket.socket:
        return socket.socket(fileno=self.listener_descriptor)

    def is_gone(self) -> bool:
        return bool(select.select([0], [], [], 0)[0])  # `run` never writes, so readable means closed

    def when_gone(self, action: Callable[[], None]) -> None:
        """Call `action` on a thread once the parent closes this process's standard input, or is killed."""

        def watch() -> None:
            while os.read(0, 1):
                pass
            action()

        threading.Thread(target=watch, name="supervisor", daemon=True).start()


def without_secrets(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the environment without Stallwatch's secrets.

    Jobs log their environment, and a token or a route's URL would let any reader of the log act or page.
    """
    return {name: value for name, value in environment.items() if not name.upper().startswith(_SECRET_VARIABLES)}

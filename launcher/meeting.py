"""The file in the shared state directory through which tasks find the detector that the first has started."""

import contextlib
import os
import socket
import time
from pathlib import Path

import msgspec
import psutil

from stallwatch.sockets import is_loopback

_MAX_ADDRESSES = 4
_LITTER_SECONDS = 30 * 86400.0


class Address(msgspec.Struct, frozen=True):
    url: str  # several with commas, if the node has several networks
    token: str


class Meeting:
    def __init__(self, state_dir: Path, run_id: str) -> None:
        self.path = state_dir / "runs" / f"{run_id}.json"

    def publish(self, address: Address) -> None:
        """Raises OSError."""
        self.path.parent.mkdir(mode=0o700, exist_ok=True)
        for other in self.path.parent.iterdir():  # of tasks that were killed
            with contextlib.suppress(OSError):
                if time.time() - other.stat().st_mtime > _LITTER_SECONDS:
                    other.unlink()
        draft = self.path.with_suffix(f".{os.getpid()}")
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(msgspec.json.encode(address))
        draft.replace(self.path)

    def find(self) -> Address | None:
        with contextlib.suppress(OSError, msgspec.MsgspecError, UnicodeError):
            for folder in (self.path.parent.parent, self.path.parent):
                os.listdir(folder)  # else NFS remembers for a minute that the name was missing
            if self.path.stat().st_uid == os.getuid():
                return msgspec.json.decode(self.path.read_bytes(), type=Address)
        return None

    def withdraw(self) -> None:
        with contextlib.suppress(OSError):
            self.path.unlink()


def urls_for_other_nodes(port: int) -> str:
    """The likeliest first: the address that faces `srun`, and then that of this node's name."""
    hosts = []
    with contextlib.suppress(OSError, KeyError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((os.environ["SLURM_LAUNCH_NODE_IPADDR"], 9))  # it only picks a route, and sends nothing
        hosts.append(probe.getsockname()[0])
    own = [item.address for items in psutil.net_if_addrs().values() for item in items if item.family == socket.AF_INET]
    outer = [host for host in own if not is_loopback(host)]
    if len(outer) > 1:
        with contextlib.suppress(OSError):
            hosts.append(socket.gethostbyname(socket.gethostname()))
    chosen = list(dict.fromkeys(host for host in (*hosts, *outer) if host in outer))[:_MAX_ADDRESSES]
    return ",".join(f"http://{host}:{port}" for host in chosen or ["127.0.0.1"])

"""A NATS server and detectors as processes on loopback."""

import asyncio
import contextlib
import re
import secrets
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from stallwatch.config.settings import Settings

from .harness import STALLWATCH, clean_environment


class Server(NamedTuple):
    process: psutil.Process
    port: int

    def cpu_seconds(self) -> float:
        return float(sum(self.process.cpu_times()[:4]))

    def peak_bytes(self) -> int:
        return 1024 * int(Path(f"/proc/{self.process.pid}/status").read_text().partition("VmHWM:")[2].split()[0])


class Site(NamedTuple):
    settings: Settings  # of a client, with the bus and the detectors' own token
    nats: Server
    detectors: list[Server]  # the leader first


@contextlib.contextmanager
def site(detectors: int, database: str | None) -> Iterator[Site]:
    """At default settings. Without a `database`, the detectors share a state directory."""
    if (program := shutil.which("nats-server") or shutil.which("/usr/sbin/nats-server")) is None:
        raise SystemExit("this benchmark needs nats-server")
    token, partition = secrets.token_hex(32), f"benchmark-{secrets.token_hex(4)}" if database else "default"
    own = {"STALLWATCH_TOKEN": token, "STALLWATCH_DATABASE": database or "", "STALLWATCH_PARTITION": partition}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:

        def start(command: list[str], pattern: str) -> Server:
            log = stack.enter_context(tempfile.NamedTemporaryFile("w", dir=folder))
            process = subprocess.Popen(command, cwd=folder, env=clean_environment() | own, stdout=log, stderr=log)
            stack.callback(process.wait)
            stack.callback(process.kill)
            while not (found := re.search(pattern, said := Path(log.name).read_text())):
                if process.poll() is not None:
                    raise RuntimeError(f"{command[0]} did not start: {said}")
                time.sleep(0.05)
            return Server(psutil.Process(process.pid), int(found[1]))

        nats = start([program, "-a", "127.0.0.1", "-p", "-1", "-js", "-sd", folder], r"connections on \S+:(\d+)")
        bus = f"nats://127.0.0.1:{nats.port}"
        command = [*STALLWATCH, "detector", "--listen", "127.0.0.1:0", "--state-dir", folder, "--bus", bus]
        started = [start(command, r"detector at \S+:(\d+),") for _ in range(detectors)]
        yield Site(Settings.model_validate({"bus": bus, "token": token, "partition": partition}), nats, started)


class CpuMeter:
    """The cores that servers have used between calls of `lap`."""

    def __init__(self, servers: list[Server]) -> None:
        self._servers = servers
        self._last = self._totals()

    def lap(self) -> list[float]:
        before, self._last = self._last, self._totals()
        seconds, *used = (after - earlier for after, earlier in zip(self._last, before, strict=True))
        return [value / seconds for value in used]

    def _totals(self) -> list[float]:
        return [time.monotonic(), *(server.cpu_seconds() for server in self._servers)]


async def sleep_until(moment: float) -> None:
    await asyncio.sleep(moment - time.monotonic())

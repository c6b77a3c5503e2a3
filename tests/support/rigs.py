"""Starts Stallwatch's commands and the scenario jobs, as a user would."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from stallwatch.config.settings import Settings
from stallwatch.process import local_tokens

ROOT = Path(__file__).parents[2]
JOBS = ROOT / "tests" / "jobs"
STALLWATCH = str(Path(sys.executable).with_name("stallwatch"))
# Set this to try another torch. That Python needs no Stallwatch.
JOB_PYTHON = os.environ.get("TEST_JOB_PYTHON", sys.executable)
TORCHRUN = [JOB_PYTHON, "-m", "torch.distributed.run"]

# The default limits are measured by benchmarks.live. Healthy jobs must pass these shorter ones too.
SHORT_LIMITS = {"STALLWATCH_THRESHOLDS__STALL_SECONDS": "3", "STALLWATCH_THRESHOLDS__QUIET_SECONDS": "5"}

SLOWNESS_KINDS = ("straggler", "imbalance", "slowdown")

# Options of httpx for plain HTTP. Without `verify`, each request first loads every public certificate, for 30 ms.
PLAIN_HTTP = {"trust_env": False, "verify": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}


def unavailable(reason):
    """In CI everything is installed, so there a skip would hide a gap."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def corpus(path):
    """Public captures, which are not part of the project."""
    found = Path(os.environ.get("STALLWATCH_CORPUS") or ROOT.parent / "shared" / "corpus") / path
    return found if found.exists() else pytest.skip(f"set STALLWATCH_CORPUS to the folder that holds {path}")


def need(program):
    path = shutil.which(program, path=os.environ["PATH"] + ":/usr/sbin:/sbin")
    return path or unavailable(f"{program} is not installed")


def unshare(*options):
    command = [need("unshare"), *options, *([] if os.geteuid() == 0 else ["--map-root-user"])]
    if subprocess.run([*command, "true"], capture_output=True).returncode:
        unavailable("namespaces cannot be made here")
    return command


def private_network():
    """A prefix for commands whose servers, like torchrun's store, listen on every interface."""
    ip = need("ip")
    # glibc finds no address, not even 127.0.0.1, unless there is a second one.
    return [
        *unshare("--net"),
        "sh",
        "-c",
        f'{ip} link set lo up && {ip} addr add 127.0.0.2/8 dev lo && exec "$@"',
        "sh",
    ]


@contextlib.contextmanager
def child_cgroup(controller, first_version, second_version):
    """A child of this process's own cgroup, with the files for whichever version has the controller."""
    entries = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    root = Path("/sys/fs/cgroup")
    if controller in entries:
        parent, files = Path(f"{root}/{controller}{entries[controller]}"), first_version
    else:
        unified = root / "unified" if (root / "unified").is_dir() else root
        parent, files = Path(f"{unified}{entries.get('', '/missing')}"), second_version
    group = parent / f"stallwatch-test-{os.getpid()}"
    try:
        group.mkdir()
        for name, value in files.items():
            (group / name).write_text(str(value))
    except OSError as error:
        with contextlib.suppress(OSError):
            group.rmdir()
        unavailable(f"no cgroup can be made here: {error}")
    yield group
    wait_for(lambda: not (group / "cgroup.procs").read_text(), "the cgroup to empty")
    group.rmdir()


def wait_for(condition, what, seconds=90):
    """Return the first true result. A costly condition is polled less often, which leaves the CPU to the product."""
    deadline = time.monotonic() + seconds
    while True:
        began = time.monotonic()
        if result := condition():
            return result
        now = time.monotonic()
        assert now < deadline, f"gave up waiting for {what() if callable(what) else what}"
        time.sleep(min(max(0.05, 5 * (now - began)), 0.3))


def free_port():
    """For a server that cannot be given port 0, or must come back on the same port."""
    with socket.create_server(("127.0.0.1", 0)) as trial:
        return trial.getsockname()[1]


def line_of(script, marker):
    lines = (JOBS / script).read_text().splitlines()
    (number,) = [number for number, line in enumerate(lines, 1) if line.endswith(f"# at: {marker}")]
    return f"{script}:{number}"


def served(detector, route="incidents"):
    answer = httpx.get(f"{detector.url}/api/v1/{route}", headers=detector.headers, timeout=30, **PLAIN_HTTP).json()
    return answer.get(route, answer)


def blamed(incident):
    return [culprit["rank"] for culprit in incident["culprits"]]


def gist(incident):
    return incident["kind"], incident["cause"], incident["severity"], blamed(incident)


def alarms(incidents):
    return [incident["summary"] for incident in incidents if incident["severity"] != "info"]


def without_load_notes(incidents):
    """Leave out the notes about slowness or a slow start, which are true whenever other tests take the cores."""

    def is_about_load(item):
        # A late rank has first not started and is then starting up. The note keeps whichever was seen last.
        is_late = item["cause"] == "never_started" or " is still starting up" in item["headline"]
        return item["kind"] in SLOWNESS_KINDS or (is_late and item["status"] == "resolved")

    return [item for item in incidents if item["severity"] != "info" or not is_about_load(item)]


def samples(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def owners_headers(url):
    """The token of a detector that this test has started with none, as the owner's commands find it."""
    token = local_tokens.find(Settings(), httpx.URL(url).host, httpx.URL(url).port)
    return {"Authorization": f"Bearer {token}"} if token else {}


def scraped(url, name, **labels):
    found = samples(httpx.get(url, headers=owners_headers(url), **PLAIN_HTTP).raise_for_status().text)
    return [sample.value for sample in found if sample.name == name and labels.items() <= sample.labels.items()]


class Process:
    def __init__(self, command, folder, name, environment, **options):
        self.paths = [folder / f"{name}.{stream}" for stream in ("out", "err")]
        with self.paths[0].open("w") as out, self.paths[1].open("w") as err:
            options = {"stdin": subprocess.DEVNULL, "cwd": folder, "start_new_session": True} | options
            self.popen = subprocess.Popen(list(map(str, command)), stdout=out, stderr=err, env=environment, **options)
        self.pid = self.popen.pid

    @property
    def out(self):
        return self.paths[0].read_text()

    @property
    def err(self):
        return self.paths[1].read_text()

    def wait(self, seconds=150):
        wait_for(lambda: self.popen.poll() is not None, lambda: f"the exit. So far:\n{self.err[-3000:]}", seconds)
        return self.popen.returncode

    def find(self, pattern):
        return wait_for(lambda: re.search(pattern, self.err), lambda: f"{pattern!r} in:\n{self.err}")[1]

    def descendants(self):
        return psutil.Process(self.pid).children(recursive=True) if self.popen.poll() is None else []

    def helper(self, command):
        def look():
            for child in self.descendants():
                with contextlib.suppress(psutil.Error):
                    if child.cmdline()[-1:] == [command] and "stallwatch.cli" in child.cmdline()[-2]:
                        return child
            return None

        return wait_for(look, f"the {command}")

    def kill(self):
        for process in self.descendants():
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal.SIGKILL)
        self.popen.kill()
        self.popen.wait()


class Run(Process):
    report: Path

    def incidents(self):
        if not self.report.exists():
            return []
        document = json.loads(self.report.read_text())
        assert document["version"] == 1
        return document["incidents"]

    def incident(self, **fields):
        """Waits for one with these values."""

        def look():
            return next((item for item in self.incidents() if fields.items() <= item.items()), None)

        return wait_for(look, lambda: f"{fields} in {self.incidents()}\n{self.err[-3000:]}")

    def only_incident(self):
        # The report follows the audit log and the webhooks by a moment.
        wait_for(lambda: self.incidents() or self.popen.poll() is not None, lambda: f"one in:\n{self.err[-3000:]}")
        incidents = without_load_notes(self.incidents()) or self.incidents()
        assert len(incidents) == 1, f"{[item['summary'] for item in incidents]}\n{self.err[-3000:]}"
        return incidents[0]


class Bench:
    """One test's folder and processes."""

    def __init__(self, folder):
        self.folder = folder
        self.rings = folder / "rings"
        self.state = folder / "state"
        self.rings.mkdir()
        (folder / "kmsg").touch()  # the machine's own kernel log is not this test's
        self.processes = []
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("STALLWATCH_", "SLURM", "NCCL_", "PYTHONDONTWRITE"))
        }
        self.environment = inherited | {
            "STALLWATCH_RING_DIR": str(self.rings),
            "XDG_STATE_HOME": str(folder / "home"),
            "STALLWATCH_KMSG": str(folder / "kmsg"),
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
        }

    def start(self, *command, env=None, kind=Process, **options):
        name = f"process-{len(self.processes)}"
        self.processes.append(kind(command, self.folder, name, self.environment | (env or {}), **options))
        return self.processes[-1]

    def stallwatch(self, *arguments, **options):
        process = self.start(STALLWATCH, *arguments, **options)
        process.wait()
        return process

    def run(self, *command, flags=(), prefix=(), env=SHORT_LIMITS, **options):
        report = self.folder / f"report-{len(self.processes)}.json"
        store = () if "--detector" in flags else ("--state-dir", self.state)
        arguments = ["run", *store, "--report", report, *flags, "--", *command]
        run = self.start(*prefix, STALLWATCH, *arguments, env=env, kind=Run, **options)
        run.report = report
        return run

    def job(self, script, scenario, launcher=(JOB_PYTHON,), **settings):
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
        return [*launcher, JOBS / script, scenario, self.folder, *flags]

    def detector(self, listen="127.0.0.1:0", prefix=(), env=SHORT_LIMITS, flags=()):
        arguments = ["detector", "--listen", listen, "--state-dir", self.state, *flags]
        process = self.start(*prefix, STALLWATCH, *arguments, env=env)
        process.url = process.find(r"detector at (http\S+),")
        given = (self.environment | (env or {})).get("STALLWATCH_TOKEN")
        process.token = given or (self.state / "operator.token").read_text().strip()
        process.headers = {"Authorization": f"Bearer {process.token}"}
        return process

    def exporter(self, *flags, prefix=(), env=None):
        process = self.start(*prefix, STALLWATCH, "exporter", "--listen", "127.0.0.1:0", *flags, env=env)
        process.url = process.find(r"at (http\S+/metrics)")
        return process

    def wait_for_mark(self, name="fault"):
        wait_for((self.folder / name).exists, f"the mark {name!r}")
        return float((self.folder / name).read_text())

    def close(self):
        for process in self.processes:
            process.kill()

"""How exact the account of a run is on real jobs, what it costs, and how fast 20,000 runs are listed."""

import argparse
import contextlib
import gc
import io
import json
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any
from unittest import mock

import msgspec
from msgspec.structs import replace

from stallwatch.config.settings import Settings
from stallwatch.detector.cli.runs import runs as runs_command
from stallwatch.detector.pipeline import Pipeline
from stallwatch.detector.runs.accountant import SavedRun
from stallwatch.detector.runs.state import MAX_NODES, RunState
from stallwatch.detector.store import Database
from stallwatch.detector.store.runs import RunStore
from stallwatch.protocol.batch import Batch
from stallwatch.protocol.runs import PARTS, RunSetup
from tests.support.browser import Tab, chromium
from tests.support.databases import put
from tests.support.losses import RETRY, truth_in
from tests.support.simulated_run import SimulatedRun

from .harness import JOBS, STALLWATCH, Figure, clean_environment, publish
from .scale_job import GPUS, Job, Node

_STORED = 20_000
_NODES = 2000
_LARGE_JOB = 16384
_ROUND_SECONDS = 39  # in which a job of that size is searched for slowness three times
_FED_SECONDS = 4 * _ROUND_SECONDS
_ADDED = (
    "runs.accountant.RunAccountant.update",
    "state.progress.JobProgress.update",
    "analysis.analyzer.find_input_bound",
    "analysis.analyzer.find_memory_growth",
)
_RESTART = ("--steps=120", "--fault-step=78")
# The scenario of tests/jobs/losses.py with its flags, the parts that it knows, and those that its incident must cost.
_SCENARIOS: dict[str, tuple[Sequence[str], Sequence[str], Sequence[str]]] = {
    "a job with every loss": (
        ("everything", "--steps=125", "--slower=1"),
        ("compute", "loader", "straggler", "checkpoint", "evaluation"),
        ("straggler",),
    ),
    "safetensors on rank 0": (("saves", "--steps=55", "--fault=safetensors"), ("checkpoint",), ()),
    "torch.distributed.checkpoint": (("saves", "--steps=55", "--fault=dcp"), ("checkpoint",), ()),
    "Checkpointer": (("saves", "--steps=55", "--fault=Checkpointer"), ("checkpoint",), ()),
    "a hang that ends by itself": (("recovers", "--steps=60", "--fault-step=30", "--seconds=12"), ("hang",), ("hang",)),
    "a hang and its restart": (("restarts", *_RESTART, "--fault=stop"), ("outage", "redone"), ("outage", "redone")),
    "a crash and its restart": (("restarts", *_RESTART, "--fault=kill"), ("outage", "redone"), ("outage", "redone")),
}
_LISTS = (
    "", "?page=200", "?sort=cost", "?sort=oldest", "?search=node-1999", "?job=name-7", "runs",
    "runs?sort=lost&page=200", "lost-time", "nodes", "nodes?search=node-7",
)  # fmt: skip


def accuracy(repeats: int) -> Iterator[Figure]:
    errors: defaultdict[str, list[float]] = defaultdict(list)
    for title, (arguments, parts, charged) in _SCENARIOS.items():
        for _ in range(repeats):
            run, truth, wall_seconds = _accounted(arguments)
            seconds = run["seconds"] | {"outage": run["seconds"]["hang"] + run["seconds"]["restart"]}
            pairs = {f"{title}: {part}": (seconds[part], truth[part]) for part in (*parts, "startup")}
            pairs["All parts together, against the command's wall time"] = (sum(run["seconds"].values()), wall_seconds)
            if charged:
                cost = sum(loss["gpu_seconds"] for loss in run["losses"]) / run["ranks"]
                pairs[f"{title}: its incident's cost"] = (cost, sum(truth[part] for part in charged))
            for name, (measured, true) in pairs.items():
                errors["Start-up, in all jobs" if name.endswith("startup") else name].append(
                    100 * abs(measured / true - 1)
                )
    for name, values in errors.items():
        yield Figure(name.replace("outage", "hang and restart"), "% off", values, 10)


def _accounted(arguments: Sequence[str]) -> tuple[dict[str, Any], dict[str, float], float]:
    """Return a job's run, its own measurements, and the time from the command's start until its last rank ended."""
    with tempfile.TemporaryDirectory() as folder:
        job = [sys.executable, str(JOBS / "losses.py"), arguments[0], folder, *arguments[1:]]
        flags, prefix = ["--state-dir", folder, "--on-hang", "restart"], RETRY if "--fault=kill" in arguments else []
        environment, began = clean_environment() | {"STALLWATCH_RESCUE": "0"}, time.monotonic()
        subprocess.run(
            [*STALLWATCH, "run", *flags, "--", *prefix, *job], env=environment, capture_output=True, check=True
        )
        listed = subprocess.run([*STALLWATCH, "runs", "--json", *flags[:2]], capture_output=True, check=True)
        (run,), truth = json.loads(listed.stdout)["runs"], truth_in(Path(folder))
        truth["startup"] = float(Path(folder, "training").read_text()) - began
        return run, truth, float(Path(folder, "trained").read_text()) - began


def stored_size() -> Iterator[Figure]:
    """A year on 131,072 ranks, with random node names, 5,000 incidents and step times of every length."""
    dice, state = random.Random(0), _example()[1]
    loss = next(iter(state.losses.values()))
    names = [f"gke-pool-{dice.getrandbits(32):08x}-{dice.getrandbits(16):04x}" for _ in range(16384)]
    state.setup = RunSetup(sorted(names)[:MAX_NODES], len(names), "NVIDIA H100 80GB HBM3", "2.13.0+cu128")
    for number in range(5000):
        state.book({part: 1000 * dice.random() for part in PARTS}, 131072, 100, 100.0)
        state.count_step_times([dice.lognormvariate(0, 3) for _ in range(8)], 100)
        state.set_loss(replace(loss, incident=f"{number:08x}", nodes=[dice.choice(names)], gpu_seconds=dice.random()))
    size = len(state.packed()) + len(msgspec.json.encode(state.summary()))
    yield Figure("Stored for a run of a year, 131,072 ranks and 5,000 incidents", "kB", [size / 1000], 100)


def _example() -> tuple[SimulatedRun, RunState]:
    job = SimulatedRun(gpu_model="H100")
    job.train(300)
    job.train(1, hang=20)
    job.train(300)
    job.end()
    state = RunState.unpacked(next(iter(job.saved.values())).state)
    assert state
    return job, state


def _fill(folder: Path) -> None:
    """Store simulated runs over 80 days, each with one incident."""
    (job, state), now, database = _example(), datetime.now(timezone.utc), Database(folder)
    (hang,), loss = job.pipeline.incidents(), next(iter(state.losses.values()))
    saved: dict[str, SavedRun | None] = {}
    incidents = []
    for number in range(_STORED):
        at, node, name = now - timedelta(days=80 * (1 - number / _STORED)), f"node-{number % _NODES}", f"{number:08x}"
        state.id, state.job, state.name, state.started_at = f"{number:012x}", str(number), f"name-{number % 500}", at
        state.losses = {name: replace(loss, incident=name, nodes=[node])}
        saved[state.id] = SavedRun(state.summary(), state.packed(), False)
        culprits = [replace(hang.culprits[0], node=node, gpu_uuid=f"GPU-{number % (8 * _NODES):08x}-0000")]
        own = {"job": state.job, "name": state.name, "opened_at": at, "resolved_at": at + timedelta(minutes=1)}
        incidents.append(replace(hang, id=name, culprits=culprits, cause=("ecc", "user_code")[number % 2], **own))
    put(database, *incidents)
    with database.writing() as connection:
        RunStore(database).write(connection, saved)


def list_times(repeats: int) -> Iterator[Figure]:
    def timed(work: Callable[[], object]) -> list[float]:
        times = []
        for _ in range(repeats):
            began = time.monotonic()
            with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO())):
                work()
            times.append(time.monotonic() - began)
        return times

    with tempfile.TemporaryDirectory() as folder:
        _fill(path := Path(folder))
        yield Figure("runs", "s", timed(lambda: runs_command(state_dir=path)), 1, True)
        yield Figure("runs --since 7d", "s", timed(lambda: runs_command(since="7d", state_dir=path)), 1, True)
        yield Figure(
            "runs --json, with all of them", "s", timed(lambda: runs_command(json=True, state_dir=path)), 1, True
        )
        yield Figure("runs JOB", "s", timed(lambda: runs_command("name-7", state_dir=path)), 1, True)
        command = [*STALLWATCH, "explorer", "--state-dir", folder, "--listen", "127.0.0.1:0"]
        with subprocess.Popen(command, env=clean_environment(), stderr=subprocess.PIPE, text=True) as explorer:
            try:
                assert explorer.stderr
                url = next(found[0] for line in explorer.stderr if (found := re.search(r"http://\S+", line)))
                yield from _page_times(url, repeats)
            finally:
                explorer.terminate()


def _page_times(url: str, repeats: int) -> Iterator[Figure]:
    """From a click on a link until the list is drawn, in a browser that has the explorer open."""
    with chromium(shutil.which("chromium")) as browser:
        tab = Tab(browser).open(url)
        for page in _LISTS:
            times = []
            for _ in range(repeats):
                tab.page.evaluate("stallwatchGo('./jobs')")
                tab.shows("Live jobs")
                tab.page.wait_for_function("!document.querySelector('.sw-table')")
                tab.settle()
                began = time.monotonic()
                tab.page.evaluate("address => stallwatchGo(address)", f"./{page}")
                tab.page.wait_for_function("document.querySelector('.sw-table')")
                times.append(time.monotonic() - began)
            yield Figure(f"The explorer's /{page}", "s", times, 1, True)


def detector_cost() -> Iterator[Figure]:
    """Two pipelines get the same simulated batches in turn, one of them without all that runs need.

    The detector's HTTP server is in neither, so its real share is smaller.
    """
    job, decode = Job(_LARGE_JOB), msgspec.msgpack.Decoder(Batch).decode
    nodes = [Node(job, number) for number in range(_LARGE_JOB // GPUS)]
    pipelines, seconds, ratios = [Pipeline(Settings()), Pipeline(Settings())], [0.0, 0.0], []
    gc.disable()  # its passes would fall on either pipeline by chance
    for now in range(1, _FED_SECONDS + 1):
        batches = [node.batch(now, is_compact=True) for node in nodes[now % 3 :: 3]]
        bare = [replace(item, ranks=[replace(report, progress=None) for report in item.ranks]) for item in batches]
        for index in (0, 1) if now % 2 else (1, 0):
            bodies = list(map(msgspec.msgpack.encode, bare if index else batches))
            with contextlib.ExitStack() as stack:
                for target in _ADDED if index else ():
                    stack.enter_context(mock.patch(f"stallwatch.detector.{target}", lambda *_: None))
                began = time.process_time()
                for body in bodies:
                    pipelines[index].ingest(decode(body), 0.0, now)
                pipelines[index].tick(now)
                seconds[index] += time.process_time() - began
        if now % _ROUND_SECONDS == 0:
            ratios.append(100 * (seconds[0] / seconds[1] - 1))
            seconds = [0.0, 0.0]
    gc.enable()
    (state,) = pipelines[0].accountant.running().values()
    assert not pipelines[0].errors and state.steps > _FED_SECONDS * 0.8
    yield Figure(f"Added to the detector's CPU at {_LARGE_JOB:,} simulated ranks", "%", ratios[1:], 5, True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="?", choices=("accuracy", "store", "detector"), help="default: all")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()

    def figures() -> Iterator[Figure]:
        if options.what in (None, "accuracy"):
            yield from accuracy(options.runs)
        if options.what in (None, "store"):
            yield from stored_size()
            yield from list_times(options.runs)
        if options.what in (None, "detector"):
            yield from detector_cost()

    publish(figures(), options.json)


if __name__ == "__main__":
    main()

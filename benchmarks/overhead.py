"""What being watched costs: per collective, per step, and at the job's start."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .harness import JOBS, STALLWATCH, Figure, clean_environment, publish
from .stand_in import CUDA_PYTHON, ROOT, SIMULATE, stand_in_job, stand_in_torch


def collective_costs(python: list[str], backend: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as rings:
        command = [*python, str(Path(__file__).with_name("collective_cost.py")), backend]
        hooks = {"PYTHONPATH": str(ROOT / "trainer_hooks" / "boot"), "STALLWATCH_DISABLE": "1"}
        output = subprocess.check_output(command, env=clean_environment() | hooks | {"STALLWATCH_RING_DIR": rings})
        notes = [ring.read_bytes() for ring in Path(rings).iterdir()]
        if len(notes) != 2 or any(b'"blind"' in text for text in notes):
            raise RuntimeError("the hooks did not watch exactly the two ranks of one job")
    costs: dict[str, Any] = json.loads(output)
    return costs


def per_collective(runs: int, on_stand_in: bool) -> Iterator[Figure]:
    where = f"stand-in, torch {stand_in_torch()}" if on_stand_in else "gloo"
    python, backend = ([SIMULATE, CUDA_PYTHON], "nccl") if on_stand_in else ([sys.executable], "gloo")
    measured = [collective_costs(python, backend) for _ in range(runs)]
    results = [costs["cases"] for costs in measured]
    for case in results[0]:
        yield Figure(f"{case} ({where})", "µs", [result[case]["bare"] for result in results], None)
        ratios = [result[case]["ratio"] for result in results]
        yield Figure("  watched over bare", "times", ratios, 2 if on_stand_in else None, judged_by_median=True)
    shares = [100 * costs["resting_share"] for costs in measured]
    yield Figure(f"The side thread of a rank at rest ({where})", "% of a core", shares, None)


def step_milliseconds(arguments: list[str], is_watched: bool) -> float:
    with tempfile.TemporaryDirectory() as folder:
        wrapper = [*STALLWATCH, "run", "--state-dir", folder, "--"] if is_watched else []
        command = [*wrapper, *stand_in_job(2, "train.py", *arguments, "--steps=105")]
        output = subprocess.run(command, env=clean_environment(), check=True, capture_output=True, text=True).stdout
    return float(re.findall(r"rank 0: ([0-9.]+) ms a step", output)[0])


def per_step(runs: int) -> Iterator[Figure]:
    """With `--sync` the host cannot run ahead, so its time before a step's first kernels counts."""
    for arguments in (["ddp"], ["ddp", "--sync"], ["fsdp2"], ["fsdp2", "--sync"]):
        pairs = [(step_milliseconds(arguments, False), step_milliseconds(arguments, True)) for _ in range(runs)]
        yield Figure(f"Step of train.py {' '.join(arguments)} (stand-in)", "ms", [bare for bare, _ in pairs], None)
        ratios = [watched / bare for bare, watched in pairs]
        yield Figure("  watched over bare", "times", ratios, 1.01, judged_by_median=True)


def seconds_to_first_step(is_watched: bool) -> float:
    with tempfile.TemporaryDirectory() as folder:
        job = [sys.executable, str(JOBS / "slow.py"), "straggler", folder, "--ranks=4", "--steps=2", "--fault-step=1"]
        wrapper = [*STALLWATCH, "run", "--state-dir", folder, "--"] if is_watched else []
        began = time.monotonic()
        subprocess.run([*wrapper, *job], env=clean_environment(), check=True, capture_output=True)
        return float(Path(folder, "fault").read_text()) - began


def start(runs: int) -> Iterator[Figure]:
    seconds_to_first_step(is_watched=True)  # fills the caches
    pairs = [(seconds_to_first_step(False), seconds_to_first_step(True)) for _ in range(runs)]
    yield Figure("Bare start of 4 ranks, to the end of the first step", "s", [bare for bare, _ in pairs], None)
    yield Figure("  added by `stallwatch run`", "s", [both - bare for bare, both in pairs], 2, judged_by_median=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", choices=["gloo", "stand-in", "step", "start"], action="append")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    parts = {
        "gloo": per_collective(options.runs, on_stand_in=False),
        "stand-in": per_collective(options.runs, on_stand_in=True),
        "step": per_step(options.runs),
        "start": start(options.runs),
    }
    publish((figure for name in options.only or parts for figure in parts[name]), options.json)


if __name__ == "__main__":
    main()

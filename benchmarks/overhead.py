"""What being watched costs: per collective, and at the job's start."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from .harness import JOBS, STALLWATCH, Figure, clean_environment, publish


def collective_costs(*flags: str) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as rings:
        command = [sys.executable, str(Path(__file__).with_name("collective_cost.py")), *flags]
        output = subprocess.check_output(command, env=clean_environment() | {"STALLWATCH_RING_DIR": rings})
        if not any(Path(rings).iterdir()):
            raise RuntimeError("the hooks did not attach")
    costs: dict[str, list[float]] = json.loads(output)
    return costs | {"added": [hooked - bare for hooked, bare in zip(costs["hooked"], costs["bare"], strict=True)]}


def per_collective(runs: int) -> Iterator[Figure]:
    usual = [collective_costs() for _ in range(runs)]
    by_kernel = [collective_costs("--kernel") for _ in range(runs)]
    for index, name in enumerate(("all_reduce", "all_reduce(async_op=True) with its wait")):
        yield Figure(f"Bare {name}", "µs", [costs["bare"][index] for costs in usual], None)
        yield Figure(
            "  added by the hooks", "µs", [costs["added"][index] for costs in usual], 12, judged_by_median=True
        )
        yield Figure("  added if it passes the kernel", "µs", [costs["added"][index] for costs in by_kernel], None)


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
    parser.add_argument("--only", choices=["collective", "start"], action="append")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    parts = {
        "collective": per_collective(options.runs),
        "start": start(options.runs),
    }
    publish((figure for name in options.only or parts for figure in parts[name]), options.json)


if __name__ == "__main__":
    main()

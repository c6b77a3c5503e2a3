"""Runs the GPU tests and writes their report. Other arguments go to pytest."""

import argparse
import os
import sys
import time
from pathlib import Path

import pytest

from tests.gpu.machine import machine
from tests.gpu.report import Report

# No test starts after eight minutes, and none takes more than 100 s, so a run ends within ten.
_RUN_SECONDS = 480
_TEST_SECONDS = 100
_FOLDER = Path(__file__).parent


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.gpu", description=__doc__, allow_abbrev=False)
    parser.add_argument("--report", type=Path, default=Path("build/gpu-report.md"))
    options, for_pytest = parser.parse_known_args()
    began = time.monotonic()
    report = Report(options.report, machine(), began)
    # A borrowed machine has plugins of its own, which take time to load and may change the run.
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    limits = [f"--timeout={_TEST_SECONDS}", f"--session-timeout={_RUN_SECONDS - (time.monotonic() - began):.0f}"]
    flags = ["-p", "pytest_timeout", "-v", "-rN", "--tb=short", *limits]
    status = pytest.main([str(_FOLDER), *flags, *for_pytest], plugins=[report])
    print(f"\n{options.report.read_text(encoding='utf-8')}\nThis report is in {options.report.absolute()}")
    return int(status) or int(report.problem is not None)


sys.exit(main())

"""Unmodified scripts that use `mp.spawn`, Hugging Face's Trainer and Lightning."""

import importlib.util

import pytest

from tests.rigs import JOB_PYTHON, JOBS, TORCHRUN, alarms, gist, line_of, private_network, unavailable

NEEDS = {"spawn": "torch", "trainer": "transformers", "lightning": "lightning"}


@pytest.fixture(params=NEEDS)
def start(request, bench):
    if importlib.util.find_spec(NEEDS[request.param]) is None:
        unavailable(f"{NEEDS[request.param]} is not installed")
    launcher = [*TORCHRUN, "--nproc-per-node=2"] if request.param == "trainer" else [JOB_PYTHON]
    command = [*launcher, JOBS / "frameworks.py", request.param]
    return lambda fault: bench.run(*command, fault, flags=("--on-hang", "stop"), prefix=private_network())


def test_healthy(start):
    run = start("none")
    assert run.wait() == 0, run.err
    assert "watching 2 ranks" in run.err
    assert alarms(run.incidents()) == []


@pytest.mark.parametrize(
    ("fault", "cause", "severity"), [("hang", "data_loader", "page"), ("crash", "exception", None)]
)
def test_fault_in_the_dataset(start, fault, cause, severity):
    run = start(fault)
    assert run.wait() != 0
    (incident,) = [item for item in run.incidents() if item["severity"] != "info"]
    assert gist(incident) == (fault, cause, severity or "ticket", [1])
    assert incident["culprits"][0]["location"] == line_of("frameworks.py", fault)


def test_slow_loader(start):
    assert gist(start("slow").incident(severity="ticket")) == ("straggler", "data_loader", "ticket", [1])

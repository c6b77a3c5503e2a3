"""Scripts that use `mp.spawn`, Hugging Face's Trainer and Lightning."""

import importlib.util

import pytest

from tests.support.rigs import JOB_PYTHON, JOBS, TORCHRUN, alarms, gist, line_of, private_network, unavailable
from tests.support.saving_job import SavingJob, logged

NEEDS = {"spawn": "torch", "trainer": "transformers", "lightning": "lightning"}


@pytest.fixture(params=NEEDS)
def start(request, bench):
    if importlib.util.find_spec(NEEDS[request.param]) is None:
        unavailable(f"{NEEDS[request.param]} is not installed")
    launcher = [*TORCHRUN, "--nproc-per-node=2"] if request.param == "trainer" else [JOB_PYTHON]
    command = [*launcher, JOBS / "frameworks.py", request.param]
    return lambda fault, *flags: bench.run(
        *command, fault, flags=("--on-hang", "stop", *flags), prefix=private_network()
    )


@pytest.mark.thorough
def test_healthy(start):
    run = start("none")
    assert run.wait() == 0, run.err
    assert "watching 2 ranks" in run.err
    assert alarms(run.incidents()) == []


@pytest.mark.parametrize(
    ("fault", "cause", "severity"), [("hang", "data_loader", "page"), ("crash", "exception", None)]
)
@pytest.mark.thorough
def test_fault_in_the_dataset(start, fault, cause, severity):
    run = start(fault)
    assert run.wait() != 0
    (incident,) = [item for item in run.incidents() if item["severity"] != "info"]
    assert gist(incident) == (fault, cause, severity or "ticket", [1])
    assert incident["culprits"][0]["location"] == line_of("frameworks.py", fault)


@pytest.mark.thorough
def test_slow_loader(start):
    assert gist(start("slow").incident(severity="ticket")) == ("straggler", "data_loader", "ticket", [1])


@pytest.mark.parametrize("start", ["trainer", "lightning"], indirect=True)
@pytest.mark.thorough(but=("lightning",))
@pytest.mark.guard
def test_callback_survives_a_failed_save_and_then_saves_for_an_eviction(start, bench):
    bench.environment["STALLWATCH_NODE"] = "node-0"
    run, job = start("evict", "--mode", "approve"), SavingJob(bench.folder)
    job.go_on(10, lambda: run.err)
    assert bench.stallwatch("evict", "node-0", "--state-dir", bench.state).wait() == 0
    failure = logged(bench, "The save failed: rank 0: [Errno 28]", lambda: run.err)
    job.go_on(10, lambda: run.err)
    assert list(bench.folder.glob("out/*-*")) == [], "a restart would resume from the partial checkpoint"
    assert bench.stallwatch("approve", failure.incident, "--state-dir", bench.state).wait() == 0
    assert run.wait() == 75, run.err
    done = len(job.steps())
    (bench.folder / "resume").touch()
    resumed = start("evict")
    assert resumed.wait() == 0, resumed.err
    assert job.steps() == list(range(done + 1))

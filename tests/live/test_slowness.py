"""Real gloo jobs that are slower than they should be. Each runs until its verdict is there."""

import pytest

from tests.support.rigs import alarms, blamed, line_of, wait_for

ENDLESS = 5000


def verdict(bench, script, scenario, expected, **settings):
    run = bench.run(*bench.job(script, scenario, steps=ENDLESS, **settings))
    incident = run.incident(**dict(zip(("kind", "cause", "severity"), expected, strict=True)))
    assert incident["action"] == "none", "timing alone recommends nothing"
    assert alarms(run.incidents()) == alarms([next(i for i in run.incidents() if i["id"] == incident["id"])])
    return run, incident


@pytest.mark.parametrize(
    ("scenario", "ranks", "culprit", "slower", "cause"),
    [
        ("straggler", 4, 2, 0.3, "unknown"),
        ("straggler", 2, 0, 0.3, "unknown"),
        pytest.param("straggler", 3, 1, 0.1, "unknown", marks=pytest.mark.alone),
        ("slow_loader", 3, 2, 0.5, "data_loader"),
        ("slow_loader_workers", 2, 1, 0, "data_loader"),
        ("collects_garbage", 3, 0, 0, "gc"),
    ],
)
@pytest.mark.thorough(but=("straggler-4", "straggler-3", "slow_loader-", "collects"))
def test_straggler_is_named_with_its_cause(bench, scenario, ranks, culprit, slower, cause):
    expected = ("straggler", cause, "ticket")
    _, incident = verdict(bench, "slow.py", scenario, expected, ranks=ranks, culprit=culprit, slower=slower)
    assert blamed(incident) == [culprit]
    assert any(line.startswith("Its extra time per step: loader") for line in incident["evidence"])


@pytest.mark.alone
@pytest.mark.thorough
def test_straggler_in_a_loop_with_no_model_gets_its_line_and_its_slowdown(bench):
    expected = ("straggler", "user_code", "ticket")
    run, incident = verdict(bench, "slow.py", "straggler_without_a_model", expected, slower=0.5, fault_step=0)
    assert blamed(incident) == [1]
    where = line_of("slow.py", "straggler_without_a_model")
    wait_for(lambda: run.only_incident()["culprits"][0]["location"] == where, run.incidents)
    assert incident["slowdown"] == pytest.approx(1.47, abs=0.1)


@pytest.mark.parametrize(
    ("script", "scenario", "ranks", "cause"),
    [
        ("healthy.py", "heavy_last_stage", 4, "pipeline_stage"),
        ("healthy.py", "heavy_last_stage", 2, "pipeline_stage"),
        ("healthy.py", "uneven_sequence_lengths", 3, "uneven_work"),
        ("healthy.py", "busy_expert", 3, "uneven_work"),
        ("slow.py", "collects_garbage_in_turn", 3, "gc"),
    ],
)
@pytest.mark.thorough(but=("healthy.py-heavy_last_stage-4",))
def test_imbalance_is_an_info_that_blames_nobody(bench, script, scenario, ranks, cause):
    _, incident = verdict(bench, script, scenario, ("imbalance", cause, "info"), ranks=ranks)
    assert incident["culprits"] == []


@pytest.mark.parametrize(("scenario", "cause"), [("slow_storage", "data_loader"), ("all_compute_slowly", "unknown")])
@pytest.mark.thorough(but=("slow_storage",))
@pytest.mark.alone
def test_slowdown_of_every_rank_blames_nobody(bench, scenario, cause):
    run, incident = verdict(bench, "slow.py", scenario, ("slowdown", cause, "ticket"), fault_step=30)
    assert incident["culprits"] == []
    # The first estimate can include steps from before the fault.
    wait_for(lambda: run.incident(id=incident["id"])["slowdown"] > 1.5, run.incidents)

"""Sticky errors of a GPU."""

import pytest

from tests.cuda.rig import CASES, NCCL2, check_names, only_alarm, train
from tests.support.call_cases import ATTACHED

pytestmark = pytest.mark.cuda

EXPECTED = {"ecc": ("ecc", "node", "uncorrectable ECC error"), "illegal": ("exception", "job", "illegal memory access")}


def check_crash(run, fault, rank):
    cause, owner, message = EXPECTED[fault]
    assert run.wait() != 0, "the job gets the error too"
    incident = only_alarm(run, "ticket")
    assert [incident[name] for name in ("kind", "cause", "owner", "action")] == ["crash", cause, owner, "none"]
    assert message in incident["evidence"][0]
    assert not any("hooks" in spot for spot in incident["blind_spots"])
    check_names(incident, rank)


@pytest.mark.parametrize("first", ["training", "watchdog", "hooks"])
@pytest.mark.parametrize("fault", EXPECTED)
def test_error_is_named_whoever_meets_it_first(gpus, fault, first):
    # On busy cores a rank can take so long to exit that, at the default limit, its peer's wait is a hang.
    limits = {"STALLWATCH_THRESHOLDS__STUCK_SECONDS": "20"}
    check_crash(gpus.watched(CASES, "sticky_error", f"{fault} {first}", ranks=2, limits=limits), fault, 1)


@pytest.mark.alone
@pytest.mark.parametrize(("job", "env"), [("ddp", {}), ("graph", NCCL2)], ids=["ddp", "nccl2"])
def test_ecc_error_in_training_is_a_crash_of_that_gpu(gpus, job, env):
    check_crash(gpus.watched(*train(job, "ecc", 0, sync=True), "--at=12", ranks=2, env=env), "ecc", 0)


def test_watchdog_can_end_a_rank_whose_gil_is_held_for_good(gpus):
    without_dumps = {"TORCH_FR_BUFFER_SIZE": "0", "TORCH_NCCL_DUMP_ON_TIMEOUT": "0"}  # they need the GIL themselves
    process = gpus.plain(CASES, "timeout_with_the_gil_held", ranks=2, env=ATTACHED | without_dumps)
    assert process.wait() != 0
    assert "terminate called after throwing" in process.err

"""Checkpoints of GPU tensors."""

import pytest

from tests.gpu.machine import JOBS, python
from tests.gpu.rig import HOOKED, check_resumed_after_rescue, needs_hardware, rank_count, result_of

pytestmark = pytest.mark.gpu


def outcome(bench, scenario):
    return result_of(bench.start(*python(), JOBS / "checkpoints.py", scenario, env=HOOKED))


def test_saved_weights_come_back_on_the_gpu(bench):
    result = outcome(bench, "restored")
    assert result["before"] != result["saved"]
    assert result["found"] == {"step": 1, "device": "cuda", "weights": result["saved"]}


def test_resumed_job_has_the_weights_and_random_numbers_of_an_unbroken_one(bench):
    needs_hardware("computed values")
    result = outcome(bench, "resumed")
    assert result["resumed"] == {"first_step": 3, "weights": result["unbroken"]["weights"]}


@pytest.mark.parametrize("blocker", ["kernel", "nccl"])
def test_rescue_copies_past_a_blocked_stream_while_the_host_runs_ahead(bench, blocker):
    ranks = rank_count("gloo" if blocker == "kernel" else "nccl")
    process = bench.start(*python(), JOBS / "rescued.py", blocker, ranks, "kill", env=HOOKED)
    check_resumed_after_rescue(process, ranks)

"""The CUDA path on real GPUs with NCCL: `make test-gpu`. docs/limits.md says where these have run."""

import pytest

from tests.rigs import JOBS, ROOT, TORCHRUN, alarms, blamed, samples

pytestmark = pytest.mark.gpu


def job(kind, fault, steps, least_gpus=1):
    import torch

    if torch.cuda.device_count() < least_gpus:
        pytest.skip(f"needs {least_gpus} CUDA GPU(s)")
    ranks = f"--nproc-per-node={min(torch.cuda.device_count(), 4)}"
    return [*TORCHRUN, "--standalone", ranks, JOBS / "on_gpus.py", kind, fault, steps]


@pytest.mark.parametrize("kind", ["ddp", "fsdp2", "graph"])
def test_loss_is_identical_and_steps_are_timed_on_the_device(bench, kind):
    plain = bench.start(*job(kind, "none", 40))
    assert plain.wait() == 0, plain.err
    hooked = bench.start(*job(kind, "none", 40), env={"PYTHONPATH": str(ROOT / "trainer_hooks/boot")})
    assert (hooked.wait(), hooked.out) == (0, plain.out), hooked.err
    assert "stallwatch: warning" not in hooked.err
    found = [s for s in samples(bench.stallwatch("exporter", "--once").out) if s.labels.get("rank") == "0"]
    assert [s for s in found if s.name.endswith("duration_seconds_count") and s.labels["op"] == "all_reduce"]
    (compute,) = [sample.value for sample in found if sample.labels.get("part") == "compute"]
    assert compute > 0.01, "the host needs far less than this to queue a step"


def test_healthy_job_raises_nothing(bench):
    run = bench.run(*job("ddp", "none", 300), env={})
    assert (run.wait(), alarms(run.incidents())) == (0, [])


@pytest.mark.parametrize(("kind", "fault"), [("ddp", "slow"), ("fsdp2", "slow"), ("ddp", "hang")])
def test_slow_or_hung_gpu_is_named_with_its_uuid(bench, kind, fault):
    command = job(kind, fault, 100_000, least_gpus=2)
    incident = bench.run(*command, env={}).incident(severity="ticket" if fault == "slow" else "page")
    assert blamed(incident) == [int(command[len(TORCHRUN) + 1].partition("=")[2]) - 1]
    assert incident["culprits"][0]["gpu_uuid"].startswith("GPU-")

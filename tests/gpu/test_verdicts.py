"""Verdicts of `stallwatch run` on CUDA jobs."""

import time

import pytest

from tests.gpu.machine import JOBS, machine
from tests.gpu.rig import needs_hardware, rank_count, shares_a_gpu, training
from tests.support.rigs import SHORT_LIMITS, alarms, blamed, line_of, wait_for

pytestmark = pytest.mark.gpu

STALL_SECONDS, QUIET_SECONDS = 3, 8
LIMITS = {
    "STALLWATCH_THRESHOLDS__STALL_SECONDS": str(STALL_SECONDS),
    "STALLWATCH_THRESHOLDS__QUIET_SECONDS": str(QUIET_SECONDS),
}
# A stall counts from the last progress, which comes a little before the fault.
EARLY_SECONDS = 1
# Short, so that a wrong verdict leaves time for the other tests.
PATIENCE_SECONDS = 30
# Ranks that share a GPU get it in turns of a few milliseconds. A step must be so long that their order is lost in it.
SHARED_STEP = "--seconds=0.1"


def last_rank(backend):
    """Return the rank that has the fault, and its GPU's UUID."""
    rank = rank_count(backend) - 1
    return rank, machine().gpus[0 if shares_a_gpu(backend) else rank]["uuid"]


def start_faulty(bench, command):
    """Return the run, and the time at which its fault began."""
    run = bench.run(*command, env=LIMITS)
    wait_for(lambda: (bench.folder / "fault").exists() or run.popen.poll() is not None, "the fault")
    assert (bench.folder / "fault").exists(), run.err[-3000:]
    return run, bench.wait_for_mark()


def verdict(run, rank, **fields):
    """Wait for an incident with these values that blames this rank alone."""

    def look():
        return next((i for i in run.incidents() if fields.items() <= i.items() and blamed(i) == [rank]), None)

    def wanted():
        return f"{fields} of rank {rank} in {[(i['severity'], i['summary']) for i in run.incidents()]}"

    return wait_for(look, wanted, PATIENCE_SECONDS)


def test_healthy_nccl_job_with_short_steps_raises_nothing(bench):
    ranks = 1 if shares_a_gpu("nccl") else None  # in steps this short, the turns on a shared GPU would make a straggler
    run = bench.run(*training("ddp", "nccl", "--steps=300", ranks=ranks), env=SHORT_LIMITS)
    assert (run.wait(), alarms(run.incidents())) == (0, []), run.err[-3000:]


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_healthy_ranks_raise_nothing(bench, backend):
    run = bench.run(*training("ddp", backend, "--steps=50", SHARED_STEP), env=SHORT_LIMITS)
    assert (run.wait(), alarms(run.incidents())) == (0, []), run.err[-3000:]


@pytest.mark.parametrize(("kind", "backend"), [("ddp", "gloo"), ("ddp", "nccl"), ("fsdp2", "nccl")])
def test_rank_with_slow_kernels_is_a_straggler(bench, figure, kind, backend):
    rank, uuid = last_rank(backend)
    # Three times as long. That stands out whether the kernels of a shared GPU add up or overlap.
    run, began = start_faulty(bench, training(kind, backend, "--fault=slow", "--steps=1000", SHARED_STEP))
    incident = verdict(run, rank, kind="straggler", severity="ticket")
    figure(f"Slow rank named, {kind} on {backend}", f"after {time.monotonic() - began:.1f} s")
    assert (incident["culprits"][0]["gpu_uuid"], len(alarms(run.incidents()))) == (uuid, 1)


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
@pytest.mark.parametrize("fault", ["stuck", "endless_kernel"])
def test_stuck_rank_is_named_and_later_pages(bench, figure, fault, backend):
    rank, uuid = last_rank(backend)
    run, began = start_faulty(bench, training("ddp", backend, f"--fault={fault}", "--steps=1000"))
    verdict(run, rank, kind="hang", severity="info")
    named = time.monotonic() - began
    figure(f"Rank named, {fault} on {backend}", f"after {named:.1f} s, with a limit of {STALL_SECONDS} s")
    (culprit,) = verdict(run, rank, kind="hang", severity="page")["culprits"]
    paged = time.monotonic() - began
    figure(f"Page, {fault} on {backend}", f"after {paged:.1f} s, with a limit of {QUIET_SECONDS} s")
    assert named > STALL_SECONDS - EARLY_SECONDS and paged > QUIET_SECONDS - EARLY_SECONDS
    assert (culprit["gpu_uuid"], len(alarms(run.incidents()))) == (uuid, 1)
    if fault == "stuck":
        assert culprit["location"] == line_of(JOBS / "train.py", "stuck").rpartition("/")[2]


def test_device_side_assert_is_the_jobs_fault_and_names_its_gpu(bench, figure):
    needs_hardware("device-side asserts")
    # With several GPUs, CUDA then numbers this one otherwise than NVML does.
    uuid = machine().gpus[-1]["uuid"]
    command = training("ddp", "nccl", "--fault=assert", ranks=1)
    run = bench.run(*command, env={"CUDA_VISIBLE_DEVICES": uuid, "STALLWATCH_KMSG": "/dev/kmsg"})
    assert run.wait() != 0
    assert "device-side assert" in run.err, "the hooks hid the error from the job"
    incident = run.only_incident()
    figure("Verdict on a device-side assert", incident["summary"])
    assert (incident["kind"], incident["cause"], incident["action"]) == ("crash", "exception", "none")
    assert (incident["culprits"][0]["gpu_uuid"], bool(incident["culprits"][0]["pci_bus_id"])) == (uuid, True)

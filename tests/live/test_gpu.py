"""The CUDA path and NVML on real GPUs: `make test-gpu`. docs/limits.md says where these have run."""

import json
import shutil
import subprocess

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


def smi(*fields):
    """By UUID, what nvidia-smi says; None where it has no number."""
    if shutil.which("nvidia-smi") is None:
        pytest.skip("needs an NVIDIA driver")
    query = [f"--query-gpu={','.join(('uuid', *fields))}", "--format=csv,noheader,nounits"]
    rows = (line.split(", ") for line in subprocess.check_output(["nvidia-smi", *query], text=True).splitlines())
    return {uuid: [float(text) if text[:1].isdigit() else None for text in rest] for uuid, *rest in rows}


@pytest.mark.parametrize(
    ("field", "metric", "unit", "tolerance"),
    [
        ("temperature.gpu", "temperature_celsius", 1, 8),
        ("clocks.max.sm", "sm_max_clock_hertz", 1e6, 0),
        ("enforced.power.limit", "power_limit_watts", 1, 0.01),
        ("memory.total", "memory_total_bytes", 2**20, 1),
        ("pcie.link.width.max", "pcie_link_max_width", 1, 0),
        ("ecc.errors.uncorrected.aggregate.total", "ecc_lifetime_errors_total", 1, 0),
    ],
)
def test_exporter_agrees_with_nvidia_smi(bench, field, metric, unit, tolerance):
    expected = {uuid: value for uuid, (value,) in smi(field).items() if value is not None}
    found = [s for s in samples(bench.stallwatch("exporter", "--once").out) if s.name == f"stallwatch_gpu_{metric}"]
    ours = {s.labels["gpu_uuid"]: s.value / unit for s in found if s.labels.get("type") != "corrected"}
    assert ours == pytest.approx(expected, abs=tolerance)


def test_doctor_finds_every_gpu_answering_and_no_fault(bench):
    gpus = smi()
    doctor = bench.stallwatch("doctor", "--json", "--kmsg", "/dev/kmsg")
    checks = json.loads(doctor.out)["checks"]
    assert [check for check in checks if check["status"] == "fault"] == []
    answering = [check["message"] for check in checks if (check["area"], check["status"]) == ("gpus", "ok")]
    assert sum(int(message.split()[0]) for message in answering) == len(gpus)


def test_rank_meets_its_gpu_by_uuid_when_cuda_numbers_them_otherwise(bench):
    last = list(smi())[-1]
    command = job("ddp", "raise", 100)
    command[len(TORCHRUN) + 1] = "--nproc-per-node=1"
    run = bench.run(*command, env={"CUDA_VISIBLE_DEVICES": last, "STALLWATCH_KMSG": "/dev/kmsg"})
    assert run.wait() != 0
    incident = run.only_incident()
    assert (incident["cause"], incident["action"]) == ("exception", "none"), "an application's fault evicts nothing"
    assert (incident["culprits"][0]["gpu_uuid"], bool(incident["culprits"][0]["pci_bus_id"])) == (last, True)


def test_checkpoint_of_a_gpu_resumes_its_weights_and_its_random_numbers(tmp_path):
    import torch

    from stallwatch.trainer_hooks import Checkpointer

    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")

    def train(folder, steps):
        torch.manual_seed(0)
        model = torch.nn.Linear(8, 8, device="cuda")
        optimizer = torch.optim.Adam(model.parameters())
        checkpoints = Checkpointer(tmp_path / folder, model=model, optimizer=optimizer, every=3)
        for _ in range(first := checkpoints.resume(), steps):
            optimizer.zero_grad()
            model(torch.randn(4, 8, device="cuda")).square().sum().backward()
            optimizer.step()
            checkpoints.step()
        result = first, model.weight.tolist()
        checkpoints.resume()  # waits for the last save
        return result

    train("broken", 4)
    assert train("broken", 8) == (3, train("unbroken", 8)[1])

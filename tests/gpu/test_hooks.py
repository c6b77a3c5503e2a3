"""The hooks in a CUDA job: what they leave unchanged, what they measure, and what they cost."""

import math

import pytest

from tests.gpu.rig import HOOKED, exported, job, needs_hardware, rank_0_total, result_of, training

pytestmark = pytest.mark.gpu

STEPS = 40


@pytest.mark.parametrize(
    ("kind", "backend"),
    [("ddp", "nccl"), ("fsdp2", "nccl"), ("graph", "nccl"), ("ddp", "gloo"), ("fsdp2", "gloo"), ("compiled", "nccl")],
)
def test_losses_are_identical_with_and_without_hooks(bench, kind, backend):
    needs_hardware("Triton" if kind == "compiled" else "computed values")
    # A sum of two does not depend on their order.
    command = training(kind, backend, f"--steps={STEPS}", "--seconds=0.005", ranks=2 if backend == "gloo" else None)
    cache = {"TORCHINDUCTOR_CACHE_DIR": str(bench.folder / "inductor"), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    plain = bench.start(*command, env=cache)
    if kind == "compiled":
        plain.wait()  # Inductor picks kernels by timing them, so the second run must find the first one's choices
    hooked = bench.start(*command, env=cache | HOOKED)
    losses = result_of(plain)
    assert len(set(losses)) > STEPS / 2 and all(math.isfinite(float.fromhex(loss)) for loss in losses)
    assert result_of(hooked) == losses
    steps_seen = rank_0_total(exported(bench), "rank_steps_total")
    assert steps_seen > STEPS / 2, "the hooks were not on"


@pytest.mark.parametrize("kind", ["ddp", "fsdp2", "graph"])
def test_steps_are_timed_on_the_gpu(bench, figure, kind):
    seconds = 0.1  # the host needs far less to queue a step
    result_of(bench.start(*training(kind, "nccl", f"--steps={STEPS}", f"--seconds={seconds}"), env=HOOKED))
    found = exported(bench)
    compute = rank_0_total(found, "rank_time_seconds_total", part="compute")
    all_reduces = rank_0_total(found, "collective_duration_seconds_count", op="all_reduce")
    figure(f"Compute time that the hooks saw, {kind}", f"{compute:.2f} s, of {STEPS * seconds:.2f} s at 2 GHz")
    assert all_reduces > 0
    assert compute > STEPS * seconds / 2


def test_hooks_cost_a_step_little(bench, figure):
    bare = result_of(bench.start(*job("costs.py")))
    watched = result_of(bench.start(*job("costs.py"), env=HOOKED))
    for name in bare:
        times = f"{watched[name] * 1e6:,.1f} µs over {bare[name] * 1e6:,.1f} µs"
        figure(f"Watched over bare: {name}", f"{watched[name] / bare[name]:.3f} ({times})")
    steps_seen = rank_0_total(exported(bench), "rank_steps_total")
    assert steps_seen > 0, "the hooks were not on"
    # Wider than the benchmarks' aim, since this compares one run with one other.
    assert watched["DDP step"] / bare["DDP step"] < 1.05


@pytest.mark.parametrize("width", [2048, 256])
def test_hooks_cost_a_transformer_little_time_and_memory(bench, figure, width):
    needs_hardware("computed values")
    bare, watched = (result_of(bench.start(*job("transformer.py", width), env=env)) for env in ({}, HOOKED))
    ratio, added_bytes = watched["seconds"] / bare["seconds"], watched["bytes"] - bare["bytes"]
    found = f"{ratio:.3f} of {bare['seconds'] * 1000:.1f} ms, and {added_bytes / 2**20:.1f} MiB more"
    figure(f"Watched over bare: a step of a transformer of width {width}", found)
    assert rank_0_total(exported(bench), "rank_steps_total") > 0, "the hooks were not on"
    assert added_bytes <= 16 << 20
    assert ratio < 1.05 or width == 256  # a step that the host paces is only measured

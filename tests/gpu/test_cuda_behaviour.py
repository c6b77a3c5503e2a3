"""What tests/cudasim/README.md says of CUDA and NCCL, as far as one GPU can show it.

A failure on hardware means that the stand-in is wrong.
"""

import pytest

from tests.gpu.machine import machine

pytestmark = pytest.mark.gpu

# The probes' kernel takes 0.5 s at 2 GHz. A call that took longer than this has waited for it.
WAITED = 0.25
STAND_IN_DEPTH = 1024


def test_host_runs_ahead_and_events_time_the_kernel(probe, figure):
    found = probe("streams.running_ahead")
    figure("Launch of a 0.5 s kernel, on the host", f"{found['launch_seconds'] * 1e6:.0f} µs")
    figure(
        "That kernel, by events and by the host's wait", "{event_seconds:.4f} s, {wait_seconds:.4f} s".format(**found)
    )
    figure("Rate of `_sleep`'s cycles", f"{found['hertz'] / 1e9:.3f} GHz")
    figure("Host time of calls", ", ".join(f"{name} {s * 1e6:.1f} µs" for name, s in found["call_seconds"].items()))
    assert found["launch_seconds"] < WAITED < found["wait_seconds"]
    assert found["ready"] == [False, True]
    assert found["event_seconds"] == pytest.approx(found["wait_seconds"], rel=0.1)


def test_wait_spins_on_hardware_and_sleeps_on_the_stand_in(probe, figure):
    share = probe("streams.running_ahead")["cpu_share"]
    figure("CPU use of a thread that waits for the GPU", f"{share:.0%}")
    assert (share < 0.25) == machine().is_stand_in


@pytest.mark.parametrize("operation", ["kernels", "events"])
def test_queue_is_about_as_deep_as_the_stand_ins(probe, figure, operation):
    depth = probe("streams.queue_depth", operation)
    figure(f"Queue depth, in {operation}", "no call blocked" if depth is None else depth)
    assert depth is not None and STAND_IN_DEPTH / 2 <= depth <= STAND_IN_DEPTH * 2


def test_stream_waits_for_an_event_and_the_host_does_not(probe):
    found = probe("streams.waiting_for_another_stream")
    assert found["host_seconds"] < WAITED < found["stream_seconds"]


@pytest.mark.parametrize(
    ("call", "blocks"),
    [
        ("copy to pageable memory", True),
        ("copy to pinned memory", False),
        ("copy from pageable memory", False),
        ("cudaFree", True),
    ],
)
def test_call_on_memory_blocks_only_where_it_must(probe, figure, call, blocks):
    seconds = probe("memory.behind_a_kernel", call)
    figure(f"Behind a 0.5 s kernel: {call}", f"{seconds * 1000:.2f} ms")
    assert (seconds > WAITED) == blocks


def test_future_completes_at_once_and_a_barrier_waits_for_the_gpu(probe, figure):
    found = probe("nccl.collective_behind_a_kernel")
    for call in ("wait", "barrier"):
        figure(f"Behind a 0.5 s kernel: NCCL's {call}", f"{found[f'{call}_seconds'] * 1000:.2f} ms")
    assert (found["future"], found["work"], found["work_at_last"]) == (True, False, True)
    assert found["wait_seconds"] < WAITED < found["barrier_seconds"]


def test_collectives_of_one_rank_deliver_its_data(probe):
    values = [3.0, 1.0, 4.0]
    assert probe("nccl.delivered", values) == {"all_gather": values, "reduce_scatter": values, "all_to_all": values}


def test_context_appears_when_a_gpu_is_first_used(probe, figure):
    found = probe("devices.contexts")
    figure("GPUs with a context", "; ".join(f"after {call}: {gpus}" for call, gpus in found.items()))
    assert found == {"init": [], "get_device_properties": [], "a tensor": [0]}


def test_capture_runs_nothing_and_a_replay_does_not_block(probe):
    seconds = probe("captures.replay")
    assert max(seconds["after_capture"], seconds["launch"]) < WAITED < seconds["after_replay"]


@pytest.mark.parametrize(
    ("call", "caller", "mode", "breaks"),
    [
        ("Event.query", "other thread", "global", True),
        ("Stream.query", "other thread", "global", True),
        ("wait", "other thread", "global", True),
        ("cudaMalloc", "other thread", "global", True),
        ("Event.query", "other thread", "thread_local", False),
        ("Event.query", "same thread", "thread_local", True),
        ("Event.query", "same thread", "relaxed", False),
    ],
)
def test_call_breaks_a_capture_as_its_mode_says(probe, call, caller, mode, breaks):
    errors = probe("captures.call_during_capture", call, caller, mode)
    assert (bool(errors["call"]), bool(errors["capture"])) == (breaks, breaks), errors


def test_sticky_error_comes_back_from_every_later_call(probe, figure, tmp_path):
    faults = {"CUDASIM_FAULTS": str(tmp_path / "faults")} if machine().is_stand_in else {}
    errors = probe("devices.sticky_error", env=faults)
    figure("Sticky error", errors["synchronize"])
    assert errors["synchronize"] and errors == dict.fromkeys(errors, errors["synchronize"])

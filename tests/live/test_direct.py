"""Calls that go straight to the backend: the job and the ring cannot tell them from calls that pass the kernels."""

import json
import subprocess

import pytest

from tests.rigs import JOB_PYTHON, JOBS, ROOT, need

BOOT = ROOT / "trainer_hooks" / "boot"

# Of the cases in calls.py: how many calls go straight to the backend, and how many pass a kernel.
CASES = {
    "plain": (12, 0),
    "inference_mode": (1, 0),
    "inside_a_function_of_autograd": (2, 0),
    "side_thread": (1, 0),
    "refused_by_the_backend": (1, 0),
    "group_is_freed": (1, 0),
    "refused_by_pybind": (0, 0),
    "fake_tensors": (0, 0),
    "other_signatures": (0, 3),
    "coalesced": (0, 1),
    "needs_a_gradient": (0, 2),
    "lazy_view": (0, 1),
    "sparse": (0, 1),
    "dispatch_mode": (0, 1),
    "profiler": (0, 1),
    "profiler_of_all_threads": (0, 1),
    "profiler_unknown_to_python": (0, 1),
    "execution_trace": (0, 1),
    "work_is_registered": (0, 1),
    "kernel_of_another_library": (0, 1),
    "subclass": (0, 2),
}


def ask_the_jobs_python(program):
    return subprocess.check_output([JOB_PYTHON, "-c", program], text=True).split()


@pytest.fixture(scope="module", autouse=True)
def only_where_calls_go_direct():
    (version,) = ask_the_jobs_python("from importlib.metadata import version; print(version('torch'))")
    if not version.startswith("2.13."):
        pytest.skip(f"with torch {version} every call passes a kernel")


def observe(bench, cases, name, env):
    folder = bench.folder / name
    folder.mkdir()
    process = bench.start(JOB_PYTHON, JOBS / "calls.py", folder, *cases, env=env)
    assert process.wait() == 0
    assert "Traceback" not in process.err and "stallwatch: " not in process.err, process.err
    return {case: json.loads((folder / f"{case}.json").read_text()) for case in cases}


def compare(bench, cases):
    attached = {"PYTHONPATH": f"{BOOT}:{bench.folder}"}
    bare = observe(bench, cases, "bare", {"PYTHONPATH": str(bench.folder)})
    hooked = observe(bench, cases, "hooked", attached)
    by_kernels = observe(bench, cases, "kernels", attached | {"KERNELS_ONLY": "1"})
    for case in cases:
        assert hooked[case]["seen"] == bare[case]["seen"], case
        assert hooked[case]["records"] == by_kernels[case]["records"], case
    kernel_calls = {case: hooked[case]["kernel_calls"] for case in cases}
    assert {case: (by_kernels[case]["kernel_calls"] - count, count) for case, count in kernel_calls.items()} == cases


def test_only_plain_calls_go_direct_and_nothing_tells_them_from_the_others(bench):
    compare(bench, CASES)


@pytest.mark.thorough
def test_dynamo_builds_the_same_graphs(bench):
    compare(bench, {"compiled": (5, 0)})


@pytest.mark.thorough
def test_backend_gets_the_same_arguments_as_from_the_dispatcher(bench):
    flags = ask_the_jobs_python(
        "import sysconfig; from torch.utils.cpp_extension import include_paths, library_paths;"
        "print(*(f'-I{path}' for path in [*include_paths(), sysconfig.get_path('include')]), f'-L{library_paths()[0]}')"
    )
    source, libraries = ROOT / "tests" / "backend_stub.cpp", ("-ltorch_python", "-ltorch_cpu", "-lc10")
    command = [need("g++"), "-std=c++20", "-shared", "-fPIC", "-w", source, *flags, *libraries]
    subprocess.run([*command, "-o", bench.folder / "backend_stub.so"], check=True)
    compare(bench, {"stub_backend": (14, 0)})


@pytest.mark.parametrize("method", ["issue", "returned", "begin_work_wait", "waited"])
@pytest.mark.thorough(but=("returned",))
def test_bug_on_the_direct_way_costs_one_warning_and_the_call_is_made_once(bench, method):
    script = f"""
import torch, torch.distributed as dist
from stallwatch.trainer_hooks.recorder import Recorder
original, is_broken = Recorder.{method}, False
Recorder.{method} = lambda *args: 1 / 0 if is_broken else original(*args)
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
is_broken = True
for _ in range(2):
    dist.all_reduce(torch.ones(1), async_op=True).wait()
print(dist.group.WORLD._get_sequence_number_for_group())
"""
    process = bench.start(JOB_PYTHON, "-c", script, env={"PYTHONPATH": str(BOOT)})
    assert (process.wait(), process.out) == (0, "2\n")
    assert process.err.count("\n") == process.err.count("ZeroDivisionError") == 1

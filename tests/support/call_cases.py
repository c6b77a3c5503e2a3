"""The cases of tests/jobs/calls.py, and how to run them."""

import json

from tests.support.rigs import JOBS, ROOT

ATTACHED = {"PYTHONPATH": str(ROOT / "trainer_hooks" / "boot")}

# How many calls each records.
CASES = {
    "plain": 12,
    "lists": 5,
    "inference_mode": 1,
    "inside_a_function_of_autograd": 2,
    "side_thread": 1,
    "refused_by_the_backend": 1,
    "group_is_freed": 1,
    "refused_by_pybind": 0,
    "fake_tensors": 0,
    "other_signatures": 3,
    "coalesced": 1,
    "needs_a_gradient": 2,
    "lazy_view": 1,
    "sparse": 1,
    "dispatch_mode": 1,
    "profiler": 1,
    "profiler_of_all_threads": 1,
    "profiler_unknown_to_python": 1,
    "execution_trace": 1,
    "work_is_registered": 1,
    "kernel_of_another_library": 1,
    "subclass": 2,
}


def observe(bench, python, cases, name, env):
    folder = bench.folder / name
    folder.mkdir()
    process = bench.start(python, JOBS / "calls.py", folder, *cases, env=env)
    assert process.wait() == 0
    assert not any(words in process.err for words in ("Traceback", "Timeout", "stallwatch: ")), process.err
    return {case: json.loads((folder / f"{case}.json").read_text()) for case in cases}


def check_unchanged_and_counted(bench, python, cases):
    """Return what the hooks recorded."""
    bare, hooked = observe(bench, python, cases, "bare", {}), observe(bench, python, cases, "hooked", ATTACHED)
    assert {case: hooked[case]["seen"] for case in cases} == {case: bare[case]["seen"] for case in cases}
    assert {case: hooked[case]["calls"] for case in cases} == cases
    return hooked

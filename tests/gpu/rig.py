"""Starts the jobs and probes of the GPU tests."""

import json
import subprocess

import pytest

from tests.gpu.machine import JOBS, machine, python
from tests.support.rigs import ROOT, samples, wait_for

HOOKED = {"PYTHONPATH": str(ROOT / "trainer_hooks/boot")}
_SHARING_RANKS = 3
_MOST_RANKS = 4


def needs_hardware(what):
    if machine().is_stand_in:
        pytest.skip(f"the stand-in has no {what}")


def shares_a_gpu(backend):
    return backend == "gloo" or len(machine().gpus) == 1


def rank_count(backend):
    return _SHARING_RANKS if shares_a_gpu(backend) else min(len(machine().gpus), _MOST_RANKS)


def job(script, *arguments, ranks=1):
    return [*python(), JOBS / "launch.py", ranks, JOBS / script, *arguments]


def training(kind, backend, *options, ranks=None):
    return job("train.py", kind, backend, *options, ranks=ranks or rank_count(backend))


def result_of(process):
    """Wait for a job, and return the JSON of its last line."""
    assert process.wait() == 0, process.err[-3000:]
    assert "stallwatch: " not in process.err, "the hooks warned, or did not attach"
    return json.loads(process.out.splitlines()[-1])


def check_resumed_after_rescue(process, ranks):
    """Wait for jobs/rescued.py, and check that every value is that of the step at which the GPUs stood."""
    assert process.wait() == 0, process.err[-3000:]
    found = sorted(map(json.loads, process.out.splitlines()), key=lambda result: result["rank"])
    assert found == [
        {"rank": rank, "first": 40, "values": [40], "own": [100 * rank + 40, 100 * rank + 40, "cuda"]}
        for rank in range(ranks)
    ], process.err[-3000:]


def exported(bench):
    """Return the samples of one scrape."""
    exporter = bench.stallwatch("exporter", "--once")
    assert exporter.wait() == 0, exporter.err
    return samples(exporter.out)


def rank_0_total(found, metric, **labels):
    """Return the sum of rank 0's samples of this metric with these labels."""
    wanted = (labels | {"rank": "0"}).items()
    return sum(s.value for s in found if s.name == f"stallwatch_{metric}" and wanted <= s.labels.items())


class Probes:
    """The client of jobs/probe_server.py."""

    def __init__(self, bench):
        self._folder, self._count = bench.folder, 0
        self._server = bench.start(*python(), JOBS / "probe_server.py", stdin=subprocess.PIPE, bufsize=0)

    def __call__(self, probe, *arguments, env=None):
        self._count += 1
        path = self._folder / f"answer-{self._count}.json"
        request = {"probe": probe, "arguments": arguments, "environment": env or {}, "answer": str(path)}
        self._server.popen.stdin.write(json.dumps(request).encode() + b"\n")
        wait_for(lambda: path.exists() or self._server.popen.poll() is not None, f"the probe {probe}")
        assert path.exists(), self._server.err[-3000:]
        answer = json.loads(path.read_text())
        assert "error" not in answer, f"{answer['error']}\n{self._server.err[-1000:]}"
        return answer["found"]

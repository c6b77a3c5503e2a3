"""`stallwatch preflight` on gloo: alone, under torchrun and srun, before a job, and before a release."""

import contextlib
import json
import shlex
import signal
import time

import psutil
import pytest
from msgspec.structs import replace

from stallwatch.config.settings import Settings
from stallwatch.detector.remediation.action_log import change_action
from stallwatch.detector.remediation.backends import make_backend
from stallwatch.detector.store import ActionStore, Database
from tests.support.actions import action_on, verdict_on
from tests.support.browser import explorer
from tests.support.linked_nodes import FIRST_ADDRESS, linked_nodes
from tests.support.rigs import JOB_PYTHON, SHORT_LIMITS, STALLWATCH, TORCHRUN, private_network, served, wait_for
from tests.support.saving_job import logged
from tests.support.schedulers import Slurm
from tests.support.stand_ins import UNCORRECTED

# These tests share two cores with others, and none but those of the time limit is about it.
PATIENT = ("--timeout", "120")
PREFLIGHT = ("--no-python", STALLWATCH, "preflight", "--json")


def results(process):
    report = json.loads(process.out)
    assert (report["version"], report["ok"]) == (1, all(node["ok"] for node in report["nodes"]))
    return {node["node"]: node for node in report["nodes"]}


def messages(node, status, area=None):
    return [c["message"] for c in node["checks"] if c["status"] == status and area in (None, c["area"])]


def worker_of(process, rank):
    """Wait for the process that uses this rank's device. Its parent is the relay, whose parent is the rank."""

    def look():
        for child in process.descendants():
            with contextlib.suppress(psutil.Error):
                is_worker = all("stallwatch_preflight" in " ".join(one.cmdline()) for one in (child, child.parent()))
                if is_worker and child.environ().get("RANK") == str(rank):
                    return child
        return None

    return wait_for(look, lambda: process.err)


@pytest.fixture
def slurm():
    with contextlib.ExitStack() as stack:
        yield Slurm(stack)


def test_node_alone_passes_on_cpus_and_is_then_compared_with_its_past(bench):
    command = (
        *private_network(),
        STALLWATCH,
        "preflight",
        "--python",
        JOB_PYTHON,
        "--state-dir",
        bench.state,
        *PATIENT,
    )
    first = bench.start(*command)
    assert (first.wait(), first.err) == (0, ""), first.out
    assert "only CPUs and gloo" in first.out
    assert "its past" not in first.out
    second = bench.start(*command, "--json")
    assert second.wait() == 0, second.out
    (node,) = results(second).values()
    assert sum("of its past" in message for message in messages(node, "ok")) >= 4
    assert sum("exact answer" in message for message in messages(node, "ok", "compute")) == 2


@pytest.mark.parametrize(
    ("fault", "named"),
    [("product", "wrong answer to a known product, in float32"), ("copy", "reads back 2 wrong words")],
)
@pytest.mark.thorough(but=("product",))
def test_one_wrong_element_on_one_rank_is_a_fault(bench, fault, named):
    (bench.folder / "sitecustomize.py").write_text(
        f"""
import os, sys
if os.environ.get("RANK") == "1" and "stallwatch_preflight" in str(sys.orig_argv):
    import torch
    owner, name = (torch, "mm") if "{fault}" == "product" else (torch.Tensor, "cpu")
    right = getattr(owner, name)
    def wrong(*arguments, **options):
        result = right(*arguments, **options)
        if result.dtype == (torch.float32 if name == "mm" else torch.int64):
            result.view(-1)[77] += 1
        return result
    setattr(owner, name, wrong)
"""
    )
    launch = [*private_network(), *TORCHRUN, "--nproc-per-node=2"]
    process = bench.start(*launch, *PREFLIGHT, *PATIENT, env={"PYTHONPATH": str(bench.folder)})
    assert process.wait() == 1
    (node,) = results(process).values()
    (message,) = messages(node, "fault")
    assert "rank 1" in message
    assert named in message


@pytest.mark.alone
@pytest.mark.thorough
def test_link_at_half_its_rate_is_told_from_its_partners(bench):
    with linked_nodes(4) as nodes:
        ranks = []
        for index in range(4):
            nodes.limit(index, 200 if index == 2 else 400)
            launch = [*TORCHRUN, "--nnodes=4", f"--node-rank={index}", f"--master-addr={FIRST_ADDRESS}"]
            ranks.append(bench.start(*nodes.prefix(index), *launch, *PREFLIGHT))
        assert [rank.wait() for rank in ranks] == [1] * 4
    found = results(ranks[0])
    assert [name for name, node in found.items() if not node["ok"]] == ["n2"]
    assert len(messages(found["n2"], "fault", "fabric")) == 1
    assert [rank.out for rank in ranks[1:]] == [""] * 3


@pytest.mark.alone
@pytest.mark.parametrize(
    ("victim", "number", "named"),
    [
        ("rank", signal.SIGKILL, "rank 0 has stopped answering"),
        ("rank", signal.SIGSTOP, "rank 0 has stopped answering"),
        ("worker", signal.SIGKILL, "rank 0 has died"),
        ("worker", signal.SIGSTOP, "rank 0 has not finished its work in 8.0 s"),
    ],
    ids=["rank-dies", "rank-freezes", "worker-dies", "worker-freezes"],
)
@pytest.mark.thorough(but=("rank-dies",))
def test_first_rank_that_dies_or_freezes_is_named_by_the_others(bench, victim, number, named):
    script = f"STALLWATCH_NODE=n$RANK exec {STALLWATCH} preflight --json --timeout 8"
    process = bench.start(*private_network(), *TORCHRUN, "--nproc-per-node=3", "--no-python", "sh", "-c", script)
    worker = worker_of(process, 0)
    (worker if victim == "worker" else worker.parent().parent()).send_signal(number)
    wait_for(lambda: process.out.endswith("\n}\n"), lambda: process.err)
    found = results(process)
    (message,) = messages(found["n0"], "fault")
    assert named in message
    assert [messages(found[name], "fault") for name in ("n1", "n2")] == [[], []]
    assert found["n1"]["ok"] == ((victim, number) != ("rank", signal.SIGKILL))  # torchrun then ends the others


@pytest.mark.alone
@pytest.mark.parametrize("absent", [pytest.param("", id="none"), "n1", "n3"])
@pytest.mark.thorough(but=("none",))
def test_under_srun_a_node_that_never_joins_is_named(bench, slurm, absent):
    limit = "12" if absent else "120"
    script = f'[ "$SLURMD_NODENAME" = "{absent}" ] || exec {STALLWATCH} preflight --json --timeout {limit}'
    process = bench.start("srun", "--nodes=3", "sh", "-c", script, env=slurm.variables)
    assert process.wait() == bool(absent), process.out + process.err
    found = results(process)
    assert {name: node["ok"] for name, node in found.items()} == {name: name != absent for name in slurm.NODES}
    assert any("all-reduce with" in check["message"] for check in found["n2"]["checks"])


def test_python_without_torch_is_no_fault_of_the_node(bench):
    (python := bench.folder / "python").write_text(f'#!/bin/sh\nexec {JOB_PYTHON} -S "$@"\n')
    python.chmod(0o755)
    process = bench.stallwatch("preflight", "--python", python)
    assert (process.wait(), "has no torch" in process.err) == (2, True)
    run = bench.run(python, "-c", "print('trained')", flags=["--preflight"])
    assert (run.wait(), run.out) == (0, "trained\n")
    assert "could not test everything" in run.err


@pytest.mark.parametrize("is_faulty", [True, False])
@pytest.mark.thorough(but=("True",))
def test_run_starts_its_job_only_on_a_healthy_node(bench, make_node, is_faulty):
    node = make_node("n7", gpus=2, ports=0)
    launch = [*private_network(), *TORCHRUN, "--nproc-per-node", "2", "--no-python", "touch", bench.folder / "started"]
    run = bench.run(*launch, flags=["--preflight"], env=node.environment | {"CUDA_VISIBLE_DEVICES": ""})
    if is_faulty:
        worker_of(run, 0)
        node.set_gpu(1, {UNCORRECTED: 1})  # under load
    assert (run.wait(), (bench.folder / "started").exists(), run.out) == (is_faulty, not is_faulty, ""), run.err
    assert ("leave out n7" in run.err, "GPU 1" in run.err, "1 of 1 node passed" in run.err) == (
        is_faulty,
        is_faulty,
        not is_faulty,
    )
    assert "Traceback" not in run.err


@pytest.mark.thorough
def test_drained_node_is_tested_while_it_is_out_and_its_page_shows_that(bench, slurm, make_node, tab):
    """As docs/preflight.md has it."""
    node = make_node("n2", gpus=1, ports=0)
    variables = SHORT_LIMITS | slurm.variables | {"STALLWATCH_REMEDIATION__RELEASE_AFTER_TEST": "true"}
    detector = bench.detector(flags=("--mode", "auto", "--backend", "slurm"), env=variables)
    token = bench.stallwatch("token", "node", "n2", "--state-dir", bench.state).out.strip()
    on_node = node.environment | {"STALLWATCH_TOKEN": token, "CUDA_VISIBLE_DEVICES": ""}
    bench.exporter("--detector", detector.url, env=on_node)
    wait_for(lambda: served(detector, "overview")["nodes"], lambda: detector.err)
    node.set_gpu(0, {"rows.failed": 1})
    logged(bench, "Drained n2", lambda: detector.err)

    def test():
        command = ("srun", "--no-allocate", "--nodelist=n2", STALLWATCH, "preflight", "--detector", detector.url)
        return bench.start(*command, *PATIENT, env=on_node | slurm.variables)

    assert (failing := test()).wait() == 1, failing.err
    refused = bench.stallwatch("release", "n2", "--state-dir", bench.state, env=slurm.variables)
    shown = " ".join(refused.out.split())
    assert (refused.wait(), slurm.node("n2")[0]) == (2, True)
    for words in ("Went out", "DEVICE n2", "Now Its fault has not been seen to end", "Test Failed at"):
        assert words in shown
    url = explorer(bench, tab, "--state-dir", bench.state).url
    tab.open(f"{url}/nodes?node=n2")
    for words in ("Out of service", "Its fault has not been seen to end", "Failed at", "GPU 0"):
        assert tab.shows(words)

    node.set_gpu(0, {"rows.failed": 0, "energy": 0})
    assert (passing := test()).wait() == 0, passing.out
    logged(bench, "n2 stays out: the test put no load on GPU-n2-0", lambda: detector.err)
    assert slurm.node("n2")[0]


@pytest.mark.thorough
def test_node_that_went_out_for_its_link_is_released_after_a_test_with_two_partners(bench, slurm, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", slurm.variables["SLURM_CONF"])
    action = action_on("n2", held=["n2"], state="done", backend="slurm", owner="", began_at=time.time())
    action = replace(action, incident=verdict_on("n2", cause="link_flap"))
    make_backend(Settings(backend="slurm")).cordon(action)
    assert ActionStore(Database(bench.state)).commit(0, [change_action(action, time.time(), "done", "Drained n2.")])
    variables = slurm.variables | {"STALLWATCH_REMEDIATION__RELEASE_AFTER_TEST": "true"}
    detector = bench.detector(flags=("--mode", "auto", "--backend", "slurm"), env=variables)

    def test(*flags):
        command = ("srun", "--no-allocate", *flags, STALLWATCH, "preflight", "--detector", detector.url, *PATIENT)
        process = bench.start(*command, env=slurm.variables | {"STALLWATCH_TOKEN": detector.token})
        assert process.wait() == 0, process.out + process.err

    test("--nodelist=n2")
    logged(bench, "n2 stays out: it went out for its network", lambda: detector.err)
    assert slurm.node("n2")[0]
    test("--nodelist=n1,n2,n3", "--ntasks-per-node=1")
    logged(bench, "Releasing n2, which has passed its test.", lambda: detector.err)
    wait_for(lambda: not slurm.node("n2")[0], lambda: detector.err)


@pytest.mark.thorough
@pytest.mark.parametrize("launcher", ["srun", "torchrun"])
def test_fault_on_one_node_keeps_every_nodes_run_from_starting_the_job(bench, slurm, make_node, launcher):
    node = make_node("n2", gpus=1, ports=0)
    node.set_gpu(0, {"rows.failed": 1})
    job = f"touch {bench.folder}/started"
    if launcher == "torchrun":
        job = f"{shlex.join(TORCHRUN)} --nnodes 2 --node-rank $SLURM_NODEID --master-addr 127.0.0.1 --no-python {job}"
    script = f'[ "$SLURMD_NODENAME" != n2 ] || export {shlex.join(map("=".join, node.environment.items()))}\n'
    script += f"exec {STALLWATCH} run --preflight -- {job}"
    process = bench.start("srun", "--nodes=2", "sh", "-c", script, env=slurm.variables)
    assert (process.wait(), process.err.count("leave out n2\n")) == (1, 2), process.err
    assert not (bench.folder / "started").exists()

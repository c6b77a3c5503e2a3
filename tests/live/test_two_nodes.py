"""Two network namespaces as two nodes, joined by a veth pair."""

import os
import subprocess

import pytest

from tests.rigs import SHORT_LIMITS, TORCHRUN, alarms, gist, need, unavailable, wait_for

ADDRESSES = ("10.77.0.1", "10.77.0.2")


@pytest.fixture
def nodes():
    """For each node, the prefix that runs a command on it."""
    ip, names = need("ip"), [f"stallwatch-{os.getpid()}-{index}" for index in range(2)]
    try:
        if any(subprocess.run([ip, "netns", "add", name], capture_output=True).returncode for name in names):
            unavailable("network namespaces need root")
        commands = [f"link add eth0 netns {names[0]} type veth peer name eth0 netns {names[1]}"]
        for name, address in zip(names, ADDRESSES, strict=True):
            commands += [
                f"-n {name} {rest}"
                for rest in (f"addr add {address}/24 dev eth0", "link set eth0 up", "link set lo up")
            ]
        for command in commands:
            subprocess.run([ip, *command.split()], check=True)
        yield [[ip, "netns", "exec", name] for name in names]
    finally:
        for name in names:
            subprocess.run([ip, "netns", "delete", name], capture_output=True)


def launch(bench, nodes, script, scenario, per_node, flags=(), **settings):
    shared = SHORT_LIMITS | {"STALLWATCH_TOKEN": "sesame", "GLOO_SOCKET_IFNAME": "eth0"}
    detector = bench.detector(f"{ADDRESSES[0]}:8747", nodes[0], shared)
    runs = []
    for index, node in enumerate(nodes):
        options = f"--nnodes=2 --node-rank={index} --nproc-per-node={per_node} --master-addr={ADDRESSES[0]}"
        job = bench.job(script, scenario, [*TORCHRUN, *options.split()], **settings)
        variables = shared | {"STALLWATCH_NODE": f"node-{index}"}
        runs.append(bench.run(*job, flags=("--detector", detector.url, *flags), prefix=node, env=variables))
    return runs


def test_hang_on_the_second_node_is_one_incident_on_both(nodes, bench):
    runs = launch(bench, nodes, "hangs.py", "stopped", 2, ("--on-hang", "stop"), culprit=3)
    assert 124 in [run.wait() for run in runs]
    first, second = (run.only_incident() for run in runs)
    assert first["id"] == second["id"]
    assert gist(first) == ("hang", "process_stopped", "page", [3])
    assert first["culprits"][0]["node"] == "node-1"


def test_crash_on_one_node_is_not_blamed_on_the_other(nodes, bench):
    runs = launch(bench, nodes, "crashes.py", "killed", 1, culprit=1)
    assert [run.wait() for run in runs] == [1, 1]
    assert [gist(run.only_incident()) for run in runs] == [("crash", "process_died", "ticket", [1])] * 2


@pytest.mark.alone
def test_link_that_becomes_slow_is_a_slow_network_and_was_nothing_before(nodes, bench):
    run, _ = launch(bench, nodes, "slow.py", "large_reductions", 1, steps=5000, fault_step=100)
    wait_for((bench.folder / "fault").exists, "a hundred healthy steps")
    assert alarms(run.incidents()) == []
    shaping = "qdisc add dev eth0 root tbf rate 80mbit burst 64kb latency 50ms"
    subprocess.run([*nodes[1], need("tc"), *shaping.split()], check=True)
    incident = run.incident(severity="ticket")
    assert (incident["kind"], incident["action"]) == ("slow_network", "none")
    assert [culprit["rank"] for culprit in incident["culprits"]] == []

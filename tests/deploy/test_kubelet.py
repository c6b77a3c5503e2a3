"""The chart and the example Job, on two nodes with real kubelets and stand-in GPUs."""

import contextlib
import signal
from pathlib import Path

import psutil
import pytest

from stallwatch import metrics
from tests.deploy.cluster import KubeletCluster
from tests.deploy.installation import Installation
from tests.deploy.worker import PROGRAMS
from tests.support.rigs import gist, need, without_load_notes
from tests.support.saving_job import SavingJob
from tests.support.stand_ins import StandInNode

# The first test also builds the image and starts the cluster.
pytestmark = [pytest.mark.deploy, pytest.mark.timeout(1800)]

NODES = ("n1", "n2")


@pytest.fixture(scope="module", params=["http", "bus"])
def site(request, tmp_path_factory, nvml_libraries):
    for program in PROGRAMS:  # before the slow build
        need(program)
    archives, folder = request.getfixturevalue("images").archives, tmp_path_factory.mktemp("site")
    nodes = [StandInNode(folder, name, nvml_libraries[False], gpus=8, ports=0) for name in NODES]
    with contextlib.ExitStack() as stack:
        yield Installation(KubeletCluster(stack, nodes, archives), folder, request.param == "bus")


def pod_of_rank(site, namespace, rank):
    (pod,) = [pod for pod in site.cluster.pods(namespace) if pod["spec"]["hostname"] == f"train-{rank}"]
    return pod


def rank_on(worker):
    for process in worker.processes():
        with contextlib.suppress(psutil.Error):
            if process.cmdline()[1:3] == ["-u", "train.py"]:
                return process
    raise AssertionError(f"no rank runs on {worker.name}")


def test_every_part_of_the_chart_runs_and_the_nodes_gpus_are_watched(site):
    def nodes():
        return {node["node"]: (node["state"], node["gpus"]) for node in site.ask("overview")["nodes"]}

    site.wait_for(lambda: nodes() == dict.fromkeys(NODES, ("ok", 8)))
    assert site.ask("overview")["blind_spots"] == []
    assert "Streamlit" in site.get("explorer", 8749, "/").text
    containers = [item for pod in site.cluster.pods("stallwatch") for item in pod["status"]["containerStatuses"]]
    assert [container["restartCount"] for container in containers] == [0] * site.pod_count
    assert (f"\n{metrics.SHARE_NODES.name} 2.0\n" in site.get("detector", 8747, "/metrics").text) == site.has_bus


def test_hang_is_named_from_a_containers_private_shm(site, tmp_path):
    with site.job("hanging", tmp_path / "work", "train.py", "100000"):
        pod = pod_of_rank(site, "hanging", 1)
        worker = site.cluster.workers[pod["spec"]["nodeName"]]
        rank = rank_on(worker)
        assert rank.uids().real == 1000  # so the exporter needs its capabilities
        assert list(Path(f"/proc/{rank.pid}/root/dev/shm").glob("stallwatch*"))
        assert not list(worker.file("/dev/shm").iterdir())
        rank.send_signal(signal.SIGSTOP)

        (incident,) = site.wait_for(lambda: without_load_notes(site.ask("incidents?status=open")["incidents"]))
        assert gist(incident) == ("hang", "process_stopped", "page", [1])
        assert (incident["labels"]["namespace"], incident["culprits"][0]["node"]) == ("hanging", worker.name)
        assert incident["culprits"][0]["location"].startswith("train.py:")


def test_gpu_fault_saves_cordons_and_evicts_and_the_job_resumes_after_a_release(site, tmp_path):
    cluster, job = site.cluster, SavingJob(tmp_path / "work")
    with site.job("saving", job.folder, "saving.py", "/work"):
        first_pods = {pod["metadata"]["uid"] for pod in cluster.pods("saving")}
        node = pod_of_rank(site, "saving", 1)["spec"]["nodeName"]
        (other,) = set(NODES) - {node}
        cluster.workers[node].devices.xid(0, 48)

        def audit():
            return [entry["text"] for entry in site.ask("audit")]

        def waiting_pods():
            pods = cluster.pods("saving")
            are_new = len(pods) == 2 and not first_pods & {pod["metadata"]["uid"] for pod in pods}
            return are_new and [pod for pod in pods if "Unschedulable" in str(pod["status"])]

        assert len(site.wait_for(waiting_pods)) == 1
        site.wait_for(lambda: "Evicted the job's 2 pods." in audit())
        assert site.node(node) == (True, ["stallwatch/evicted"])
        assert site.node(other) == (False, [])
        saved = len(job.steps())
        assert job.checkpoints() == [f"step-{saved:08d}"]

        cluster.workers[node].devices.set_gpu(0, {"energy": 0})  # as after a reset of the GPU
        site.wait_for(lambda: not site.ask(f"incidents?status=open&node={node}")["incidents"])
        assert "1 of 1 node passed" in site.preflight(node)  # on its CPUs
        assert (f"{node} passed a preflight." in audit(), site.node(node)[0]) == (True, True)
        assert "Passed at" in site.sw("release", node)
        assert site.node(node) == (False, [])
        site.wait_for(lambda: "The job runs again, on n1, n2." in audit())
        site.wait_for(lambda: len(job.steps()) > saved + 20)
        assert job.starts() == [(0, 2), (saved, 2)]
        assert job.has_lost_no_step()
        assert site.ask(f"incidents?node={node}")["incidents"][0]["action_state"] == "released"

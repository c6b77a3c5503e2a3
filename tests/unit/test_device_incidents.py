"""Incidents about devices that no job explains. Simulated, at the default limits."""

import pytest
from msgspec.structs import replace

from stallwatch.detector.engine import Engine
from stallwatch.settings import Settings
from tests.unit.cluster import BRAKED, ECC, HOT, Cluster

EVICTION = ("device_fault", "ecc", "node", "ticket", "evict")


@pytest.fixture
def cluster():
    cluster = Cluster(nodes=8)
    assert cluster.idle(3) == []
    return cluster


def test_fatal_event_with_no_job_is_a_ticket_within_three_seconds_and_a_page_once_a_job_comes(cluster):
    cluster.set_gpu(3, ECC)
    assert cluster.idle(3) == [EVICTION]
    assert (cluster.incident.job, cluster.places()) == (None, [(None, "node-1", "GPU-3")])
    assert cluster.train(1) == [("device_fault", "ecc", "node", "page", "evict")]
    assert (cluster.incident.job, cluster.places()) == ("job", [(3, "node-1", "GPU-3")])


def test_all_that_follows_from_one_error_is_one_incident(cluster):
    cluster.set_gpu(3, ECC | {"row_remap_pending": 1})
    for code in (48, 63, *[94] * 9):
        cluster.xid(3, code)
    assert cluster.idle(60) == [EVICTION]


def test_throttle_is_a_ticket_only_when_it_lasts(cluster):
    cluster.set_gpu(3, BRAKED)
    assert cluster.idle(25) == []
    assert cluster.idle(10) == [("device_fault", "power_brake", "node", "ticket", "none")]


def test_background_xids_on_every_node_are_nothing(cluster):
    for rank in range(16):
        for code in (13, 31, 43, 45):
            cluster.xid(rank, code)
    assert cluster.idle(60) == []


@pytest.mark.parametrize("harm", [{"values": HOT}, {"values": ECC}, {"error": 15}], ids=str)
def test_many_nodes_with_one_symptom_are_one_incident_with_no_eviction(cluster, harm):
    for rank in (1, 4, 9, 12):
        cluster.set_gpu(rank, **harm)
        cluster.idle(0.5 * (rank == 1))  # exporters do not sample at the same moment
    assert [verdict[2:] for verdict in cluster.idle(60)] == [("infrastructure", "ticket", "none")]
    assert len(cluster.places()) == 4


def test_evictions_are_withdrawn_when_more_nodes_follow(cluster):
    for rank in (1, 4, 9):
        cluster.set_gpu(rank, error=15)
        cluster.idle(20)
    found = [(item.status, item.owner, item.action) for item in cluster.engine.incidents()]
    assert found == [("open", "infrastructure", "none"), ("resolved", "node", "none")]


def test_faults_that_are_hours_apart_are_each_nodes_own(cluster):
    for rank in (1, 4, 9):
        cluster.set_gpu(rank, ECC)
        cluster.idle(130)
    assert cluster.verdicts() == [EVICTION] * 3


@pytest.mark.parametrize("repair", ["reset", "reboot"])
def test_restart_of_the_exporter_or_its_silence_heals_nothing_and_a_repair_does(cluster, repair):
    node = cluster.nodes[1]
    cluster.xid(3, 48)
    cluster.idle(3)
    node.is_silent = True
    cluster.idle(30)
    assert (cluster.incident.status, cluster.incident.blind_spots) == ("open", ["no word from the exporter of node-1"])
    node.is_silent = False
    node.restart_exporter()
    cluster.idle(30)
    assert (cluster.incident.status, cluster.incident.blind_spots) == ("open", [])
    node.restart_exporter()
    if repair == "reset":
        cluster.set_gpu(3, {"energy_joules_total": 5})
    else:
        node.boot = "another"
    cluster.idle(15)
    assert cluster.incident.status == "resolved"


def test_restarted_detector_goes_on_with_the_same_incident(cluster):
    cluster.set_gpu(3, ECC)
    cluster.idle(3)
    before, cluster.engine = cluster.incident, Engine(Settings())
    cluster.engine.casebook.adopt(before, "", ["node-1"], cluster.now)
    assert cluster.idle(60) == [EVICTION]
    assert (cluster.incident.id, cluster.incident.status) == (before.id, "open")


def test_run_in_a_pod_and_the_sites_exporter_tell_one_fault_under_the_nodes_name(cluster):
    pod = Cluster(nodes=2).nodes[1]
    pod.name, pod.is_site, pod.gpus = "pod-abc", False, cluster.nodes[1].gpus
    cluster.nodes.insert(0, pod)
    pod.gpus[0].values.update(ECC)
    cluster.idle(2)
    pod.gpus[0].values["ecc_errors_total/uncorrected"] += 1
    assert cluster.idle(5) == [EVICTION]
    assert cluster.places() == [(None, "node-1", "GPU-3")]


def test_rank_on_a_mig_slice_meets_its_card(cluster):
    node = cluster.nodes[1]
    node.gpus[0] = replace(node.gpus[0], uuid="GPU-card", slices=["MIG-3"])
    node.restart_exporter()
    cluster.train(3)
    cluster.xid(3, 48)
    cluster.hang(4, 3)
    assert (cluster.incident.kind, cluster.places()) == ("hang", [(3, "node-1", "GPU-card")])


WAITING_IN_NCCL = {"power_watts": 120, "utilization_ratio": 1}


def unhooked_job(cluster, values):
    for rank in range(2, 6):
        cluster.set_gpu(rank, values, pids=[100 + rank])


def test_processes_without_hooks_are_a_blind_spot_and_their_long_rest_is_one_ticket(cluster):
    unhooked_job(cluster, {})
    assert cluster.idle(20) == []
    assert [spot[:33] for spot in cluster.engine.status(cluster.now).blind_spots] == [
        f"node-{number}: the processes on GPU 0, 1" for number in (1, 2)
    ]
    unhooked_job(cluster, WAITING_IN_NCCL)
    assert cluster.idle(595) == []
    assert cluster.idle(30) == [("hang", "unknown", "unknown", "ticket", "none")]
    assert cluster.places() == []
    unhooked_job(cluster, {"power_watts": 600})
    cluster.idle(15)
    assert cluster.incident.status == "resolved"


@pytest.mark.parametrize("case", ["never worked", "fabric is busy", "one GPU works on", "ended", "has hooks"])
def test_rest_that_is_no_hang(case):
    cluster = Cluster(unwatched_idle_seconds=20)
    play = cluster.train if case == "has hooks" else cluster.idle
    unhooked_job(cluster, WAITING_IN_NCCL if case == "never worked" else {})
    play(10)
    unhooked_job(cluster, WAITING_IN_NCCL)
    for rank in range(2, 6):
        if case == "fabric is busy":
            cluster.node_of(rank).rising[0, "port_xmit_data"] = 10**9
        elif case == "one GPU works on" and rank % 2:
            cluster.set_gpu(rank, {"power_watts": 600})
        elif case == "ended":
            cluster.set_gpu(rank, pids=[])
    assert play(40) == []

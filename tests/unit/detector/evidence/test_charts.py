"""What the explorer is given to draw. The clusters are simulated."""

import asyncio
import os
import time

import msgspec
import pytest
from msgspec.structs import replace

from stallwatch.config.settings import Settings
from stallwatch.dashboards.condition import condition
from stallwatch.dashboards.explorer.postmortem import postmortem
from stallwatch.detector.evidence.charts.traces import Trace
from stallwatch.detector.server.readonly import ReadOnlyServer
from stallwatch.detector.store import ChartStore, Database, status_snapshots
from stallwatch.devices.status import Devices, PortStatus
from stallwatch.protocol.charts import IncidentCharts
from stallwatch.protocol.overview import JobRow, NodeRow, Overview
from tests.support.cluster import ECC, HOT
from tests.support.feeds import hang_in_three_dimensions, stored_cluster
from tests.support.incidents import HANG
from tests.support.model import waiting


def charts_of(cluster, location):
    return ChartStore(Database(location)).load(cluster.incident.id)


def edges(charts):
    parties = charts.waits.parties
    return {(parties[source].ranks, parties[target].ranks) for source, target in charts.waits.edges}


def panels(comparison):
    return {series.title: series for series in comparison.series}


def test_hot_straggler_stands_out_from_its_peers_from_the_moment_that_it_began(location):
    with stored_cluster(location) as cluster:
        cluster.train(10)
        cluster.set_gpu(3, HOT)
        cluster.node_of(3).rising[0, "packet_seq_err"] = 2
        cluster.train(10, slow=[3])
    charts = charts_of(cluster, location)
    assert (charts.timing.culprit, charts.devices.culprit) == ("rank 3", "node-1, GPU 0")
    heat, resent = (panels(charts.devices)[title] for title in ("Temperature, °C", "Retransmissions per second"))
    assert (heat.culprit[0], heat.culprit[-1], heat.peers[-1]) == (60, 91, (60, 60, 60))
    assert -5 < heat.seconds[heat.culprit.index(91)] <= 0
    assert (resent.culprit[-1], resent.peers[-1]) == (2, (0, 0, 0))
    late = {band.ranks: band.late_seconds[-1] for band in charts.heatmap.bands}
    assert late.pop("rank 3") == pytest.approx(0.04, abs=0.01)
    assert max(late.values()) < 0.01
    assert edges(charts) == {("ranks 0-2, 4-7", "rank 3")}


def test_large_hang_collapses_to_its_chain_and_stays_small(tmp_path):
    with stored_cluster(tmp_path, nodes=256) as cluster:
        cluster.train(5)
        hang_in_three_dimensions(cluster, culprit=130)
    charts = charts_of(cluster, tmp_path)
    assert len(charts.waits.parties) <= 12
    assert sum(party.count for party in charts.waits.parties) == 512
    assert ("ranks 128, 129, 131-135", "rank 130") in edges(charts)
    assert [(group.party.count, group.sample) for group in charts.stacks] == [
        (1, 130),
        (7, None),
        (56, None),
        (448, None),
    ]
    assert [band.ranks for band in charts.heatmap.bands if band.is_culprit] == ["rank 130"]
    assert len(msgspec.json.encode(charts)) < 50_000


def test_graph_of_a_hang_outlives_the_death_of_its_job(location):
    with stored_cluster(location) as cluster:
        cluster.hang(4, culprit=5, stopped_seconds=9)
        cluster.crash(5)
    assert edges(charts_of(cluster, location)) == {("ranks 0-4, 6, 7", "rank 5")}


def test_steps_of_a_restarted_job_do_not_replace_the_evidence(tmp_path):
    with stored_cluster(tmp_path) as cluster:
        cluster.train(10)
        cluster.set_gpu(3, HOT)
        cluster.train(4, slow=[3])
        cluster.crash(3)
        cluster.train(20)
    (slow,) = (incident for incident in cluster.pipeline.incidents() if incident.cause == "thermal")
    bands = ChartStore(Database(tmp_path)).load(slow.id).heatmap.bands
    assert [band.ranks for band in bands if band.late_seconds[-1] > 0.02] == ["rank 3"]


def test_in_a_mismatch_the_majority_waits_on_the_odd_one(tmp_path):
    with stored_cluster(tmp_path) as cluster:
        cluster.play(4, lambda t: [waiting(r, 8, t, "barrier" if r == 2 else "all_reduce") for r in range(8)])
    assert edges(charts_of(cluster, tmp_path)) == {("ranks 0, 1, 3-7", "rank 2")}


def test_fault_with_no_job_has_its_readings_and_long_before_them(tmp_path):
    with stored_cluster(tmp_path) as cluster:
        cluster.idle(400)
        cluster.set_gpu(3, ECC | {"temperature_celsius": 70})
        cluster.idle(5)
    charts = charts_of(cluster, tmp_path)
    heat = panels(charts.devices)["Temperature, °C"]
    assert (charts.waits, charts.heatmap, heat.culprit[-1]) == (None, None, 70)
    assert heat.seconds == sorted(heat.seconds)
    assert heat.seconds[0] < -50


def test_post_mortem_keeps_users_text_as_text():
    text = postmortem(replace(HANG, evidence=["# <img src=x> [a](b) *c* _d_ e_f @all\n- g"]), IncidentCharts())
    assert r"- \# \<img src=x\> \[a\](b) \*c\* \_d\_ e_f \@all\\n- g" in text


JOB = JobRow("job", "ada", "running", 2, 2, 9, 0.1, 0.0, [])


@pytest.mark.parametrize(
    ("overview", "tone"),
    [
        (Overview([JOB], [NodeRow("n", "ok")]), "ok"),
        (Overview(), "info"),
        (Overview([JOB], blind_spots=["the kernel log cannot be read"]), "blind"),
        (Overview([replace(JOB, state="blind")]), "blind"),
        (Overview([replace(JOB, state="stalled")]), "ticket"),
        (Overview([JOB], incidents=[HANG], blind_spots=["x"]), "page"),
    ],
)
def test_green_needs_a_job_that_is_seen_whole_and_well(overview, tone):
    assert condition(overview)[0] == tone


def test_detector_that_has_stopped_writing_is_a_blind_spot_and_its_jobs_are_not_shown(tmp_path):
    for owner in ("run-1", "run-2", "run-3"):
        status_snapshots.publish(Database(tmp_path), owner, Overview([replace(JOB, job=f"job of {owner}")]))
    os.utime(tmp_path / "live/run-2.overview", (0, time.time() - 300))
    (tmp_path / "live/run-3.overview").write_text("damaged")
    overview = asyncio.run(ReadOnlyServer(Settings(state_dir=tmp_path)).overview())
    assert [job.job for job in overview.jobs] == ["job of run-1"]
    assert overview.blind_spots == [
        "the detector of run-2 has been silent for 5 min; it monitored job of run-2",
        "the status of the detector of run-3 cannot be read",
    ]


def test_rates_of_ports_stay_right_when_old_readings_are_thinned_and_counters_are_huge():
    trace = None
    for second in range(400):
        port = PortStatus("mlx5_0:1", None, "", "", True, 5e10, 1e18 + 4e9 * second, 0.0, 1e12 + 3 * second)
        trace = Trace.continued(trace, Devices(ports=[port]), 0, float(second))
        if second == 300:  # as when a share hands it to the leader
            trace = Trace.unpacked(trace.packed(301.0), 301.0)
    readings = trace.since(0.0)
    assert readings.times[0] < 200 and len(readings.times) <= 128
    assert readings.ports[1:, 0, :2].tolist() == [pytest.approx([4e9, 3], rel=1e-4)] * (len(readings.times) - 1)

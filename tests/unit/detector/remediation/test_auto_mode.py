"""From made-up readings, through the real pipeline, to what `auto` does."""

from collections import defaultdict

import pytest

from stallwatch.config.settings import load_settings
from stallwatch.detector.remediation.action_log import ActionLog
from stallwatch.detector.remediation.records import Strike
from stallwatch.errors import StallwatchError
from stallwatch.protocol.batch import CheckpointStatus, SchedulerIdentity
from stallwatch.protocol.numerics import FirstNonFinite, Numerics
from tests.support.acting_cluster import Acting
from tests.support.cluster import BRAKED, ECC, HOT


@pytest.mark.parametrize(("restart_seconds", "verdict", "out"), [(120, "page", {"node-1"}), (1500, "ticket", set())])
def test_eviction_is_proposed_only_when_it_pays(tmp_path, restart_seconds, verdict, out):
    cluster = Acting(tmp_path, remediation={"restart_seconds": restart_seconds})
    cluster.set_gpu(3, HOT)
    cluster.train(10, slow=[3])
    assert (cluster.incident.cause, cluster.incident.severity, cluster.out) == ("thermal", verdict, out)
    assert (
        (cluster.incident.action == "none")
        == ("would cost more than it saves" in cluster.incident.evidence[-1])
        == (not out)
    )


def test_verdict_stays_when_the_gpu_cools_because_the_job_holds_still(tmp_path):
    cluster = Acting(tmp_path)
    cluster.set_gpu(3, HOT)
    cluster.train(10, slow=[3])
    cluster.set_gpu(3, {"throttled/hw_thermal": 0})
    cluster.extras = lambda rank: {"steps": []}
    cluster.train(40)
    assert (cluster.incident.cause, cluster.incident.action) == ("thermal", "checkpoint_and_evict")


def test_hang_says_how_much_work_is_lost(tmp_path):
    cluster = Acting(tmp_path)
    cluster.set_gpu(3, ECC)
    cluster.hang(8, culprit=3)
    assert "checkpoint is at step 40: 10 steps and 10 min would be lost" in cluster.incident.evidence[-1]
    assert [action.state for action in cluster.controller.action_log.actions] != ["proposed"]
    assert cluster.out == {"node-1"}


def test_override_of_a_cause(tmp_path):
    cluster = Acting(tmp_path, causes={"thermal": {"severity": "ticket", "action": "none"}})
    cluster.set_gpu(3, HOT)
    assert cluster.train(10, slow=[3]) == [("straggler", "thermal", "node", "ticket", "none")]
    assert cluster.out == set()


@pytest.mark.parametrize(
    ("xid", "override", "verdict"),
    [
        (31, {"action": "evict"}, ("page", "evict")),
        (109, {"severity": "page"}, ("page", "none")),
        (119, {"action": "none", "severity": "info"}, ("info", "none")),
    ],
)
def test_override_of_an_xid(tmp_path, xid, override, verdict):
    cluster = Acting(tmp_path, xids={xid: override})
    cluster.xid(3, xid)
    assert [found[3:] for found in cluster.train(4)] == [verdict]
    assert bool(cluster.out) == (verdict[1] == "evict")


def test_override_without_device_evidence_still_needs_approval(tmp_path):
    cluster = Acting(tmp_path, causes={"process_stopped": {"action": "evict"}})
    cluster.hang(8, culprit=3, stopped_seconds=5)
    assert ([action.state for action in cluster.controller.action_log.live], cluster.out) == (["proposed"], set())


@pytest.mark.parametrize(
    ("restarts", "progress", "is_loop"),
    [(True, 0, True), (True, 5, False), (False, 0, False)],
    ids=["loop", "progress", "sweep"],
)
def test_only_restarts_that_fail_at_one_step_are_a_loop(tmp_path, restarts, progress, is_loop):
    cluster = Acting(tmp_path)
    for attempt in range(3):
        cluster.seat = SchedulerIdentity(slurm_job="7", restarts=str(attempt * restarts))
        cluster.extras = lambda rank, step=50 + attempt * progress: {
            "saver": CheckpointStatus(step=step, counts_from_start=True)
        }
        cluster.train(1)
        cluster.crash(3, "the loss is not a number")
    assert cluster.incident.severity == ("page" if is_loop else "ticket")
    assert [action.origin for action in cluster.controller.action_log.actions] == ["loop"] * is_loop


def application_xid(cluster):
    cluster.xid(3, 31)
    cluster.crash(3, "CUDA error: an illegal memory access was encountered")


def power_event(cluster):
    for rank in (0, 2, 4):
        cluster.set_gpu(rank, BRAKED)
    cluster.train(10, slow=[0, 2, 4])


def hot_but_starved(cluster):
    cluster.set_gpu(3, HOT)
    cluster.train(10, slow=[3], loader=0.04)


@pytest.mark.parametrize(
    "fault",
    [application_xid, power_event, hot_but_starved, lambda c: c.train(10, slow=[3]), lambda c: c.hang(70)],
    ids=["application_xid", "power_event", "hot_but_starved", "timing_alone", "all_inside_a_collective"],
)
def test_auto_evicts_nothing_for(tmp_path, fault):
    cluster = Acting(tmp_path)
    fault(cluster)
    assert cluster.verdicts() != []
    assert cluster.controller.action_log.actions == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[causes.termal]\naction = 'none'", "'termal' is not a cause"),
        ("[xids.79]\naction = 'reboot'", "xids.79.action"),
        ("[remediation]\nbudgett = 1", "remediation.budgett"),
        ("checkpoint_signal = 'KILL'", "a signal that a process can handle"),
    ],
)
def test_bad_setting_is_named(tmp_path, monkeypatch, text, message):
    (tmp_path / "stallwatch.toml").write_text(text)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(StallwatchError, match=message):
        load_settings()


@pytest.mark.parametrize(("gpu", "is_copied"), [("GPU-3", True), ("GPU-4", False)])
def test_slow_job_is_copied_for_remediation_only_if_another_strike_would_evict_its_gpu(tmp_path, gpu, is_copied):
    cluster = Acting(tmp_path)
    assert cluster.train(10, slow=[3]) == [("straggler", "unknown", "unknown", "ticket", "none")]
    log = ActionLog(strikes=[Strike(f"earlier/{gpu}", "earlier", gpu, "node-1", 5, "ada", 0.0)])
    assert len(cluster.pipeline.cluster_view(log, cluster.now).jobs) == is_copied


@pytest.mark.parametrize("outage", ["a new detector", "a lost network"])
@pytest.mark.parametrize(
    ("broken", "back", "seconds", "out"),
    [([0, 1, 2, 3], 4, 20, set()), ([0], 4, 1, {"node-0"}), ([0], 3, 11, set()), ([0], 3, 13, {"node-0"})],
    ids=["all have it", "one has it", "one may yet come", "one stays away"],
)
def test_fault_from_an_outage_evicts_only_once_the_other_nodes_could_report(
    tmp_path, outage, broken, back, seconds, out
):
    cluster = Acting(tmp_path, warm_up_seconds=0)
    if outage == "a new detector":
        cluster.pipeline.registry.exporters.expect_nodes(node.name for node in cluster.nodes)
    else:
        cluster.idle(20)
    for node in cluster.nodes:
        node.is_silent = True
    cluster.idle(5)
    for number in broken:
        cluster.set_gpu(2 * number, ECC)
    cluster.idle(25)
    for node in cluster.nodes[:back]:
        assert cluster.out == set()
        node.is_silent = False
        cluster.idle(3)
    cluster.idle(seconds)
    assert cluster.out == out


def test_shared_fault_of_nodes_that_were_cut_off_while_another_was_not_evicts_nothing(tmp_path):
    cluster = Acting(tmp_path, nodes=5, warm_up_seconds=0)
    cluster.idle(20)
    for number, node in enumerate(cluster.nodes[:4]):
        node.is_silent = True
        cluster.set_gpu(2 * number, ECC)
    cluster.idle(25)
    for node in cluster.nodes:
        node.is_silent = False
        cluster.idle(3)
    assert cluster.idle(20) and cluster.out == set()


def test_shared_fault_evicts_nothing_while_the_other_nodes_send_their_backlogs(tmp_path):
    cluster, backlogs = Acting(tmp_path, warm_up_seconds=0), defaultdict(list)
    cluster.idle(20)
    back_at = cluster.now + 30

    def deliver(batches):
        for batch in batches:
            backlog = backlogs[batch.exporter]
            backlog.append((cluster.now, batch))
            is_slow = batch.exporter != "node-0" and cluster.now < back_at + 4
            count = 0 if cluster.now < back_at else 1 if is_slow else len(backlog)
            for taken_at, old in backlog[:count]:
                cluster.pipeline.ingest(old, cluster.now - taken_at, cluster.now)
            del backlog[:count]
        cluster.pipeline.tick(cluster.now)

    cluster._deliver_and_tick = deliver
    cluster.idle(10)
    for number in range(4):
        cluster.set_gpu(2 * number, ECC)
    assert cluster.idle(45) and cluster.out == set()


def test_new_detector_gives_no_strike_to_a_gpu_that_got_its_nan_from_a_node_that_reports_later(tmp_path):
    def nan_in(step, **calls):
        first = FirstNonFinite(number=step, step=step, last_number=41, age=20, **{"sent": {"g/all": 10 * step}} | calls)
        return Numerics(41, first=first, spoiled="w")

    cluster, nans = Acting(tmp_path, warm_up_seconds=0), {5: nan_in(40)}
    nans[0] = nan_in(40, sent={"h/all": 7}, received={"g/all": 400})
    cluster.extras = lambda rank: {"numerics": nans.get(rank, nan_in(41))}
    for node in cluster.nodes:
        node.is_silent = True
    cluster.train(20)
    for node in cluster.nodes:
        node.is_silent = False
        cluster.train(1)
    assert [culprit.rank for culprit in cluster.incident.culprits] == [5]
    assert [strike.gpu_uuid for strike in cluster.controller.action_log.strikes] == ["GPU-5"]

"""A job that another detector analyses is watched, told and acted on as if the leader analysed it."""

import dataclasses
import itertools
import signal
from collections import Counter

import msgspec
import pytest
from msgspec.structs import replace

from benchmarks.scorecard.plans import KINDS
from benchmarks.scorecard.trial import STALLWATCH, Plan, play
from benchmarks.shares import Shares
from stallwatch.config.settings import Settings
from stallwatch.detector.pipeline import Pipeline
from stallwatch.detector.remediation.orders import Orders
from stallwatch.detector.server.owners import owner as owner_module
from stallwatch.detector.server.owners.ownership import LEADER
from stallwatch.detector.server.status import monitoring_status
from stallwatch.detector.shares.messages import Summary
from stallwatch.devices.status import Devices
from stallwatch.protocol.batch import BATCH_VERSION, Batch, CheckpointStatus, ExitInfo
from stallwatch.protocol.replies import RankOrder
from stallwatch.protocol.steady import packed
from stallwatch.protocol.tokens import Principal
from stallwatch.ring import Verb
from tests.support.acting_cluster import Acting
from tests.support.cluster import BRAKED, ECC, HOT
from tests.support.model import report, waiting


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
@pytest.mark.thorough(but=("pipeline deadlock", "exception", "dead node"))
def test_owner_gives_the_verdicts_of_one_detector(kind):
    def verdicts(outcome):
        told = outcome.alarms[STALLWATCH].values()
        return [[(item.ranks, item.nodes, item.cause, item.pages, item.evicts) for item in own] for own in told]

    plan = Plan(kind, 8, 0, is_compact=True)
    assert verdicts(play(dataclasses.replace(plan, shares=4, has_owner=True))) == verdicts(play(plan))


def broken_gpu_hangs(cluster):
    cluster.set_gpu(3, ECC)
    cluster.hang(8, culprit=3)


def hot_gpu_is_slow(cluster):
    cluster.set_gpu(3, HOT)
    cluster.train(10, slow=[3])


def bug_crashes(cluster):
    cluster.crash(3, "bad batch")


@pytest.mark.parametrize("fault", [broken_gpu_hangs, hot_gpu_is_slow, bug_crashes])
def test_incident_its_evidence_its_cost_and_its_action_are_those_of_one_detector(tmp_path, fault):
    def outcome(owners):
        cluster = Acting(tmp_path / str(owners), owners=owners)
        fault(cluster)  # the cluster replays each snapshot
        incident, recorder = cluster.incident, cluster.pipeline.recorder
        assert (not cluster.pipeline.registry.attempts) == bool(owners or fault is bug_crashes)
        charts = msgspec.structs.asdict(recorder.take_charts()[incident.id])
        return (
            (cluster.verdicts(), incident.summary, incident.culprits, incident.evidence, cluster.out),
            (list(recorder.take_snapshots()) == [incident.id], {name for name, chart in charts.items() if chart}),
            incident.cost and incident.cost.gpu_hours,
        )

    assert outcome(1) == outcome(0)


def test_owner_scrubs_secrets(tmp_path):
    cluster = Acting(tmp_path, owners=1)
    cluster.crash(3, "bad batch, password=hunter2hunter2")
    told = msgspec.msgpack.encode([cluster.incident, cluster.pipeline.recorder.take_snapshots()])
    assert b"bad batch" in told and b"hunter2" not in told


class TwoJobs(Acting):
    """The ranks of the first four nodes run on the other four too, as another job with another owner."""

    def __init__(self, folder):
        super().__init__(folder, nodes=8, warm_up_seconds=0, owners=2)
        self.world = 8
        self._noise = self._noise[:, :8]
        self.train(12)
        assert {item.owner for item in self.pipeline.registry.all_attempts} == {"owner-0", "owner-1"}

    def _deliver_and_tick(self, batches):
        def twin(item, node):
            gpu = f"GPU-{item.identity.rank + 8}"
            identity = replace(item.identity, job="twin", node=node, gpu_uuid=gpu)
            return replace(item, ring=f"twin-{item.ring}", identity=identity)

        pairs = zip(batches[:4], batches[4:], strict=True)
        twins = [replace(own, ranks=[twin(item, own.node) for item in first.ranks]) for first, own in pairs]
        super()._deliver_and_tick([*batches[:4], *twins])


@pytest.mark.parametrize(("braked", "out"), [((3,), {"node-1"}), ((3, 11, 12, 14), set())], ids=["alone", "outbreak"])
def test_fault_that_other_owners_nodes_have_too_evicts_nothing(tmp_path, braked, out):
    cluster = TwoJobs(tmp_path)
    for gpu in braked:
        cluster.set_gpu(gpu, BRAKED)
    cluster.train(12, slow=[3])
    assert cluster.verdicts() and cluster.out == out


class SmallJobs:
    """Jobs of two ranks, on two nodes that all of them share."""

    def __init__(self, names, owners=2, kept_jobs=0, **settings):
        self.now, self.names, self._numbers = 1000.0, list(names), itertools.count(1)
        self.pipeline = Pipeline(settings := Settings(**settings))
        self.shares = Shares(self.pipeline, 2, owners=owners, kept_jobs=kept_jobs, settings=settings)
        self.hung_since, self.ended_at, self.ending, self.identities = {}, {}, {"exit_code": 0}, {}
        self.is_steady = False
        self.play(2)

    def batch(self, rank):
        head = (BATCH_VERSION, f"node-{rank}", f"node-{rank}", "life", next(self._numbers))
        reports, devices = [self._report(name, rank) for name in self.names], Devices(is_site=True)
        if self.is_steady:
            return Batch(*head, [], steady=[packed([item]) for item in reports], devices=devices)
        return Batch(*head, reports, devices=devices)

    def play(self, seconds):
        for _ in range(round(2 * seconds)):
            self.now += 0.5
            replies = self.shares.deliver([(0.0, self.batch(rank)) for rank in range(2)], self.now)
            self.shares.tick(self.now)
        assert not self.pipeline.errors
        return replies

    def hang(self, name):
        self.hung_since[name] = self.now

    def owners(self):
        attempts = self.pipeline.registry.all_attempts
        return {item.job.name: getattr(item, "owner", LEADER) for item in attempts}

    def states(self):
        return {job.job: job.state for job in monitoring_status(self.pipeline, self.now).jobs}

    def verdicts(self):
        return [(item.job, item.status, item.cause) for item in self.pipeline.incidents()]

    def _report(self, name, rank):
        own = report(rank, 2, reached=20)
        if name in self.ended_at:
            own = replace(own, ending=ExitInfo(*[self.now - self.ended_at[name]] * 2, **self.ending))
        elif name in self.hung_since:
            idle = self.now - self.hung_since[name]
            own = report(1, 2, idle=idle, stopped_seconds=idle) if rank else waiting(0, 2, idle)
        job, _, user = name.partition(" of ")
        identity = replace(own.identity, job=job, node=f"node-{rank}", labels={"user": user} if user else {})
        identity = replace(identity, **self.identities.get(name, {}))
        return replace(
            own, ring=f"{name}-{rank}", identity=identity, age=self.now - 900, saver=CheckpointStatus(step=9)
        )


def test_leader_keeps_its_first_jobs_and_the_others_are_spread_evenly():
    fleet = SmallJobs("abcdefghi", kept_jobs=3)
    assert Counter(fleet.owners().values()) == {LEADER: 3, "owner-0": 3, "owner-1": 3}
    for name in fleet.names:
        fleet.hang(name)
    fleet.play(4)
    assert sorted(fleet.verdicts()) == [(name, "open", "process_stopped") for name in fleet.names]
    assert [len(owner.pipeline.registry.attempts) for owner in fleet.shares.owners.values()] == [3, 3]


def test_lost_owners_job_is_not_monitored_and_then_goes_on_with_its_incident_and_its_run():
    fleet = SmallJobs("a")
    fleet.hang("a")
    fleet.play(12)
    (run,), (lost,) = fleet.pipeline.accountant.take_changes(), fleet.owners().values()
    fleet.shares.lost_owners, fleet.hung_since = {lost}, {}
    fleet.play(4)
    assert f"the jobs of detector {lost} are not monitored" in fleet.shares.intake.check(fleet.now)
    assert fleet.states() == {"a": "blind"} and fleet.verdicts() == [("a", "open", "process_stopped")]
    fleet.play(3)
    assert fleet.states() == {"a": "running"} and fleet.owners()["a"] != lost
    fleet.play(30)
    assert fleet.verdicts() == [("a", "resolved", "process_stopped")]
    assert list(fleet.pipeline.accountant.take_changes()) == [run]
    assert fleet.pipeline.accountant.gpu_seconds["a"]["hang"] == pytest.approx(2 * 12, abs=6)


def test_loss_of_an_owner_blames_no_node_for_the_jobs_that_share_its_nodes():
    fleet = SmallJobs("abc")
    fleet.shares.lost_owners = {"owner-0", "owner-1"}
    fleet.play(30)
    assert fleet.owners() == dict.fromkeys("abc", LEADER) and fleet.states() == dict.fromkeys("abc", "running")
    assert fleet.verdicts() == []


def leader_alone_with(names):
    """Its one other detector joins when `lost_owners` is emptied."""
    fleet = SmallJobs("", owners=1, kept_jobs=2)
    fleet.shares.lost_owners = {"owner-0"}
    fleet.play(6)
    fleet.names = list(names)
    return fleet


def test_detector_that_joins_is_given_jobs_but_none_with_an_incident():
    fleet = leader_alone_with("abcdefgh")
    fleet.play(1)
    for name in "gh":
        fleet.hang(name)
    fleet.play(12)
    runs, fleet.shares.lost_owners = set(fleet.pipeline.accountant.take_changes()), set()
    fleet.play(30)
    assert {name for name, owner in fleet.owners().items() if owner != LEADER} == set("def")
    assert set(fleet.pipeline.accountant.take_changes()) == runs and len(runs) == 8
    assert sorted(fleet.verdicts()) == [(name, "open", "process_stopped") for name in "gh"]


def test_job_comes_back_to_the_leader_when_one_of_its_nodes_reports_over_http():
    fleet = SmallJobs("a")
    intake = fleet.shares.intake
    for _ in range(6):
        fleet.now += 0.5
        admitted = intake._admission.admit(fleet.batch(1), Principal("root"), fleet.now)
        fleet.pipeline.ingest(intake.owners.route(admitted, False, fleet.now)[0], 0.0, fleet.now)
        fleet.shares.deliver([(0.0, fleet.batch(0))], fleet.now)
        fleet.shares.tick(fleet.now)
    assert fleet.owners() == {"a": LEADER} and fleet.states() == {"a": "running"}
    assert not any(owner.pipeline.registry.attempts for owner in fleet.shares.owners.values())


def test_users_jobs_of_one_name_stay_apart_and_the_limits_count_every_owners_jobs():
    fleet = SmallJobs(["a of ada", "a of bob", "b of bob"], limits={"jobs_per_user": 2})
    fleet.names.append("c of bob")
    fleet.hang("a of bob")
    fleet.play(4)
    assert fleet.states() == dict.fromkeys(["a", "a (bob)", "b"], "running")
    assert fleet.verdicts() == [("a (bob)", "open", "process_stopped")]
    assert "limits.jobs_per_user is 2" in " ".join(monitoring_status(fleet.pipeline, fleet.now).blind_spots)


def test_ended_job_leaves_the_leader_and_its_nodes_stop_reporting_to_its_owner():
    fleet = SmallJobs("a")
    fleet.ended_at["a"] = fleet.now
    fleet.play(4)
    fleet.names = []
    fleet.play(12)
    before = fleet.shares.owned_batches
    fleet.play(2)
    assert fleet.owners() == {} and fleet.verdicts() == [] and fleet.shares.owned_batches == before


def test_exporter_gets_the_orders_and_the_requests_for_stacks_of_all_owners():
    fleet = SmallJobs("ab")
    (attempt,) = (item for item in fleet.pipeline.registry.all_attempts if item.job.name == "a")
    ring = attempt.job.ranks[1].ring
    fleet.pipeline.monitor.orders = Orders({ring: RankOrder(ring, 7, Verb.SAVE, 60.0)}, jobs={"a"})
    fleet.hang("b")
    replies = [fleet.play(0.5)["node-1"] for _ in range(12)]
    assert replies[-1].orders == [RankOrder("a-1", 7, Verb.SAVE, 60.0)]
    assert {request.ring for reply in replies for request in reply.stack_requests} == {"b-1"}


def test_report_that_is_sent_twice_is_counted_once():
    fleet = SmallJobs("a", owners=1)
    owner, monitor = fleet.shares.owners["owner-0"], fleet.pipeline.monitor
    owner.pipeline.monitor.watched_gpu_seconds, before = 5.0, monitor.watched_gpu_seconds
    repeated = owner.report(False)
    for _ in range(2):
        fleet.shares.intake.owners.take(repeated, fleet.now)
    assert monitor.watched_gpu_seconds == before + 5


def test_job_whose_state_cannot_be_sent_is_analysed_by_the_leader(monkeypatch):
    fleet = SmallJobs("a")
    monkeypatch.setattr(owner_module, "digest_of", lambda *_: 1 / 0)
    fleet.hang("a")
    fleet.play(6)
    assert fleet.owners() == {"a": LEADER} and fleet.verdicts() == [("a", "open", "process_stopped")]


class RenamedJob(Acting):
    name = "job"

    def _placed(self, item):
        placed = super()._placed(item)
        return replace(placed, identity=replace(placed.identity, job=self.name))


def test_job_that_takes_another_name_at_its_first_collective_is_paged_and_evicted_under_that_one(tmp_path):
    cluster = RenamedJob(tmp_path, owners=2, warm_up_seconds=2)
    cluster.name = "mine"
    cluster.train(30)
    cluster.set_gpu(3, ECC)
    cluster.train(20)
    assert [item.job for item in cluster.pipeline.incidents()] == ["mine"]
    assert [action.job for action in cluster.controller.action_log.actions] == ["mine"]


@pytest.mark.parametrize("is_steady", [False, True], ids=["whole", "steady"])
@pytest.mark.parametrize("kept_jobs", [0, 1], ids=["from an owner", "from the leader"])
def test_job_that_takes_another_name_leaves_nothing_under_its_first(kept_jobs, is_steady):
    fleet = SmallJobs(["a of bob"], kept_jobs=kept_jobs)
    fleet.identities["a of bob"], fleet.is_steady = {"job": "mine"}, is_steady
    fleet.play(8)
    status = monitoring_status(fleet.pipeline, fleet.now)
    assert (fleet.states(), status.blind_spots) == ({"mine": "running"}, [])
    before = fleet.shares.owned_batches
    fleet.play(1)
    assert fleet.shares.owned_batches - before == 4  # only the new owner hears from the nodes


def test_launches_of_one_name_count_towards_the_limits():
    fleet = SmallJobs("", limits={"jobs_per_user": 2})
    fleet.names = list("pqrst")
    fleet.identities = {name: {"job": "sweep", "launch": name} for name in fleet.names}
    fleet.play(6)
    status = monitoring_status(fleet.pipeline, fleet.now)
    assert len(status.jobs) == 2 and "limits.jobs_per_user is 2" in " ".join(status.blind_spots)


def test_leader_that_has_stood_still_gives_up_no_owner():
    fleet = SmallJobs("abcd")
    owners = dict(fleet.shares.owners)  # one that is given up starts afresh
    fleet.now += 16
    fleet.shares.intake.take(Summary("share-0"), fleet.now)
    fleet.shares.intake.check(fleet.now)
    fleet.play(3)
    assert fleet.shares.owners == owners


def test_owner_that_fails_while_the_leader_stands_still_causes_no_second_page():
    fleet = SmallJobs("a")
    fleet.hang("a")
    fleet.play(12)
    (owner,) = fleet.owners().values()
    fleet.now += 16
    fleet.shares.owners[owner].term = ""  # as after an error
    fleet.play(40)
    assert fleet.verdicts() == [("a", "open", "process_stopped")] and len(fleet.pipeline.registry.all_attempts) == 1


def test_ranks_that_an_eviction_kills_while_their_owner_is_lost_have_not_crashed():
    fleet = SmallJobs("a")
    (attempt,) = fleet.pipeline.registry.all_attempts
    fleet.pipeline.monitor.orders = Orders(stopping={view.ring for view in attempt.job.ranks.values()}, jobs={"a"})
    fleet.shares.lost_owners = {attempt.owner}
    fleet.ended_at["a"], fleet.ending = fleet.now + 0.5, {"signal": signal.SIGKILL}
    fleet.play(12)
    assert fleet.verdicts() == []


def test_silent_job_stays_listed_when_a_detector_joins():
    fleet = leader_alone_with("abcdefgz")
    fleet.play(5)
    fleet.names.remove("z")
    fleet.play(20)
    fleet.shares.lost_owners = set()
    fleet.play(40)
    assert fleet.states()["z"] == "blind" and "owner-0" in fleet.owners().values()


def test_owner_keeps_no_copy_of_a_devices_incident_long_after_its_job(tmp_path):
    cluster = Acting(tmp_path, owners=1)
    hot_gpu_is_slow(cluster)
    copies = cluster.shares.owners["owner-0"].pipeline.tracker
    assert copies.ids()
    cluster.crash(3, "bad batch")
    for _ in range(7):
        cluster.now += 119
        cluster.idle(1)
    assert copies.ids() == [] and copies.take_changes() == []


def test_ranks_of_a_retired_attempt_do_not_come_back_with_a_new_owner():
    fleet = SmallJobs("a")
    fleet.hang("a")
    fleet.play(6)
    (owner,) = fleet.owners().values()
    fleet.ended_at["a"], fleet.ending = fleet.now, {"signal": signal.SIGTERM}
    fleet.play(4)
    assert fleet.owners() == {}
    verdicts, fleet.shares.lost_owners = fleet.verdicts(), {owner}
    fleet.play(12)
    assert fleet.verdicts() == verdicts and len(verdicts) == 1


def test_ended_job_whose_ranks_are_still_reported_does_not_count_towards_the_limits():
    fleet = SmallJobs("a", limits={"jobs_per_user": 1})
    fleet.ended_at["a"] = fleet.now
    fleet.play(4)
    fleet.names.append("b")
    fleet.play(1)
    assert fleet.states() == {"b": "running"}


def test_page_about_a_broken_gpu_keeps_its_verdict_while_its_owner_is_lost(tmp_path):
    cluster = Acting(tmp_path, owners=2)
    broken_gpu_hangs(cluster)
    cluster.shares.lost_owners, kinds = {cluster.pipeline.registry.all_attempts[0].owner}, set()
    for half in range(20):
        cluster.hang(0.5, culprit=3, already=8 + half / 2)
        kinds.add(cluster.incident.kind)
    assert kinds == {"hang"}

"""Jobs that share a name and a port are told apart from each other, and from a restart."""

import itertools
import random

import pytest
from msgspec.structs import replace

from stallwatch.config.settings import Settings
from stallwatch.detector.pipeline import Pipeline
from stallwatch.detector.server.status import monitoring_status
from stallwatch.protocol.batch import ExitInfo
from tests.support.model import batch, report, waiting


class Launch:
    """Four ranks on two nodes of its own. `hosts` are how each node spells the rendezvous."""

    def __init__(self, name, hosts=None, nodes=None):
        self.name, self.hosts, self.nodes = name, hosts or [f"{name}0"] * 2, nodes or name

    def send(self, pipeline, now, rank, hung=False, **fields):
        if hung:
            item = report(rank, 4, idle=now, stopped_seconds=now) if rank == 1 else waiting(rank, 4, now)
        else:
            item = report(rank, 4, **fields)
        node = f"{self.nodes}{rank // 2}"
        identity = replace(item.identity, node=node, name="pretrain", rendezvous=self.hosts[rank // 2])
        item = replace(item, ring=f"{self.name}-{rank}", identity=identity, age=0.0)
        pipeline.ingest(batch([item], f"run-{node}"), 0.0, now)


def members(pipeline):
    return sorted(
        "".join(sorted(view.report.ring[0] for view in a.job.ranks.values())) for a in pipeline.registry.attempts
    )


@pytest.mark.parametrize("seed", range(40))
def test_ranks_of_two_jobs_find_their_own_in_whatever_order_they_come(seed):
    pipeline, ranks = Pipeline(Settings()), list(itertools.product((Launch("a"), Launch("b")), range(4)))
    for now in range(3):
        for launch, rank in random.Random(f"{seed} {now}").sample(ranks, len(ranks)):
            launch.send(pipeline, now, rank)
        pipeline.tick(now)
    assert members(pipeline) == ["aaaa", "bbbb"]


@pytest.mark.parametrize("hosts", [None, ["", ""], ["", "10.0.0.1"]], ids=["one spelling", "older hooks", "two"])
def test_hang_of_the_first_job_pages_although_a_second_has_started(hosts):
    pipeline, first, second = Pipeline(Settings()), Launch("a", hosts), Launch("b", hosts)
    for now in range(1, 60):
        for rank in range(4):
            first.send(pipeline, now, rank, hung=now > 40)
            if now > 5:
                second.send(pipeline, now, rank)
        pipeline.tick(now)
    (incident,) = pipeline.incidents()
    assert (incident.status, incident.severity, incident.nodes, incident.name) == ("open", "page", ["a0"], "pretrain")
    assert members(pipeline) == ["aaaa", "bbbb"]


def test_job_that_outlived_anothers_start_is_not_dropped_when_it_falls_silent():
    pipeline, first, second = Pipeline(Settings()), Launch("a"), Launch("b")
    for now in range(1, 120):
        for rank in range(4):
            for launch in (first, second)[now > 40 : 1 + (now > 5)]:
                launch.send(pipeline, now, rank)
        pipeline.tick(now)
    assert [job.state for job in monitoring_status(pipeline, 120).jobs] == ["blind", "running"]


def test_requeue_onto_other_nodes_replaces_an_attempt_that_lost_a_node():
    pipeline, old, new = Pipeline(Settings()), Launch("a"), Launch("b")
    for rank in range(4):
        old.send(pipeline, 1, rank)
    for now in range(1, 30):
        for rank in (2, 3):
            old.send(pipeline, now, rank)
        pipeline.tick(now)
    for rank in (2, 3):
        old.send(pipeline, 30, rank, ending=ExitInfo(0, 0, signal=15, cancelled=True))
    for rank in range(4):
        new.send(pipeline, 31, rank)
    pipeline.tick(31)
    assert members(pipeline) == ["bbbb"]


@pytest.mark.parametrize("nodes", ["01", "10"])
@pytest.mark.parametrize("old_ranks", [range(4), (2, 3)], ids=["same nodes", "one new node"])
def test_new_detector_keeps_a_restart_apart_from_the_ranks_that_ended_before_it(old_ranks, nodes):
    pipeline = Pipeline(Settings())
    old = [replace(report(rank, 4, ring=f"a-{rank}", ending=ExitInfo(6, 6, 1)), age=60) for rank in old_ranks]
    new = [replace(report(rank, 4, ring=f"b-{rank}"), age=2) for rank in range(4)]
    for node in nodes:
        own = [item for item in (*old, *new) if item.identity.node == f"node-{node}"]
        own = [replace(item, identity=replace(item.identity, rendezvous="host")) for item in own]
        pipeline.ingest(batch(own, f"node-{node}"), 0.0, 100)
    for now in range(100, 116):  # the replaced node may yet report how its ranks ended
        pipeline.tick(now)
        assert members(pipeline) in (["bbbb"], ["aa", "bbbb"])
    assert members(pipeline) == ["bbbb"]

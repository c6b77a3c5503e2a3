"""A job whose nodes are spread over shares, which send summaries, gets the verdicts of one detector."""

import dataclasses
import itertools

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from benchmarks.scale_job import GPUS, Job, Node, QuickNode
from benchmarks.scorecard.plans import KINDS
from benchmarks.scorecard.trial import STALLWATCH, Plan, play
from benchmarks.shares import Shares
from stallwatch.config.settings import Settings
from stallwatch.detector.evidence.redaction import redacted
from stallwatch.detector.evidence.snapshot import Export, Snapshot
from stallwatch.detector.evidence.snapshot_json import json_pieces
from stallwatch.detector.offline.replay import replay_export, verdict_key
from stallwatch.detector.pipeline import Pipeline
from stallwatch.detector.remediation.orders import Orders
from stallwatch.detector.server.service import Service
from stallwatch.detector.state.rank_view import RankView
from stallwatch.detector.state.step_window import FIELDS
from stallwatch.detector.store import Database
from stallwatch.devices.status import Devices
from stallwatch.protocol.batch import BATCH_VERSION, Batch, CheckpointStatus, ExceptionInfo, ExitInfo, RankAnswer
from stallwatch.protocol.charts import IncidentCharts
from stallwatch.protocol.replies import RankOrder
from stallwatch.ring import Stage, Verb
from tests.support.model import report, waiting

QUICK_KINDS = ("wrong size", "pipeline deadlock", "exception", "bad path", "dead node")


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
@pytest.mark.thorough(but=QUICK_KINDS)
def test_four_shares_give_the_verdicts_of_one_detector(kind):
    def verdicts(outcome):
        told = outcome.alarms[STALLWATCH].values()
        return [[(item.ranks, item.nodes, item.cause, item.pages, item.evicts) for item in own] for own in told]

    plan = Plan(kind, 8, 0, is_compact=True)
    alone, shared = play(plan), play(dataclasses.replace(plan, shares=4, most_whole_ranks=0))
    assert verdicts(shared) == verdicts(alone) and shared.briefs


class Fleet:
    """Eight nodes of two ranks, in three shares. Every job is summarised."""

    def __init__(self):
        self.now, self.attempt, self._numbers = 1000.0, 0, itertools.count(1)
        self.pipeline = Pipeline(Settings())
        self.shares = Shares(self.pipeline, 3, most_whole_ranks=0)
        self.play(3, lambda rank, seconds: report(rank, 16))

    def play(self, seconds, report_of, silent=(), **fields):
        """Returns the replies of the last round, by node."""
        for elapsed in np.arange(0.5, seconds + 0.25, 0.5).tolist():
            self.now += 0.5
            self.last = [(0.0, self._batch(n, report_of, elapsed, fields)) for n in range(8) if n not in silent]
            replies = self.shares.deliver(self.last, self.now)
            self.pipeline.tick(self.now)
        assert not self.pipeline.errors
        return replies

    def _batch(self, node, report_of, elapsed, fields):
        own = (report_of(rank, elapsed) for rank in (2 * node + 1, 2 * node))
        reports = [replace(item, ring=f"{self.attempt}-{item.ring}") for item in own]
        head = (BATCH_VERSION, f"node-{node}", f"node-{node}", "life", next(self._numbers))
        return Batch(*head, reports, devices=Devices(is_site=True), **fields)

    def verdicts(self):
        found = self.pipeline.incidents()
        return [(i.status, i.cause, [c.node if c.rank is None else c.rank for c in i.culprits]) for i in found]

    def nodes_in_share_of(self, node):
        return [n for n in range(8) if self.shares.share_of(f"node-{n}") == self.shares.share_of(f"node-{node}")]


def all_wait(rank, seconds):
    return waiting(rank, 16, seconds)


def rank_5_is_stopped(rank, seconds):
    return report(5, 16, idle=seconds, stopped_seconds=seconds) if rank == 5 else all_wait(rank, seconds)


@pytest.mark.parametrize("is_share_lost", [False, True])
def test_silent_node_is_named_only_if_its_share_is_there(is_share_lost):
    fleet = Fleet()
    node = min(range(8), key=lambda node: len(fleet.nodes_in_share_of(node)))
    silent = fleet.nodes_in_share_of(node)
    assert len(silent) <= 2
    fleet.shares.missing = {fleet.shares.share_of(f"node-{node}")} if is_share_lost else set()
    fleet.play(20, all_wait, silent)
    assert fleet.verdicts() == [("open", "unknown", [] if is_share_lost else [f"node-{n}" for n in silent])]


def test_lost_share_is_not_monitored_and_resolves_nothing():
    fleet = Fleet()
    fleet.play(4, rank_5_is_stopped)
    fleet.shares.missing = {fleet.shares.share_of("node-2")}
    fleet.play(8, lambda rank, seconds: report(rank, 16, reached=20))
    assert "is not monitored until the others have taken it" in fleet.shares.intake.check(fleet.now)
    fleet.play(60, lambda rank, seconds: report(rank, 16, reached=20))
    assert fleet.verdicts() == [("open", "process_stopped", [5])]
    assert any("not monitored" in spot for spot in fleet.pipeline.incidents()[0].blind_spots)
    fleet.shares.missing = set()
    fleet.play(20, lambda rank, seconds: report(rank, 16, reached=20))
    assert fleet.verdicts() == [("resolved", "process_stopped", [5])]


def test_new_leader_asks_for_whole_batches_and_a_repeated_summary_changes_nothing():
    fleet = Fleet()
    reducers, fleet.pipeline = fleet.shares.reducers, Pipeline(Settings())
    fleet.shares = Shares(fleet.pipeline, 3)
    fleet.shares.reducers = reducers
    fleet.play(0.5, lambda rank, seconds: report(rank, 16))
    (attempt,) = fleet.pipeline.registry.attempts
    assert len(attempt.job.ranks) == 16 and fleet.shares.briefs == 0
    fleet.play(1, lambda rank, seconds: report(rank, 16))
    earlier = fleet.last
    fleet.play(4, rank_5_is_stopped)
    fleet.shares.deliver(earlier, fleet.now)
    assert attempt.job.ranks[0].frontier.wait and fleet.verdicts() == [("open", "process_stopped", [5])]


def test_first_to_fail_is_blamed_among_many_alike_and_the_restart_is_a_new_attempt():
    def crashed(rank, seconds):
        raised = ExceptionInfo("ValueError", f"bad batch {rank}, password=hunter2hunter2", "train.py:3")
        ending = ExitInfo(seconds + 0.2, seconds + 0.1, 1, raised=raised)
        return report(rank, 16, ending=ending if rank == 9 else ExitInfo(seconds, seconds - 0.1, signal=15))

    fleet = Fleet()
    fleet.play(6, crashed)
    assert fleet.verdicts() == [("open", "exception", [9])]
    assert "hunter2" not in msgspec.json.encode(fleet.pipeline.incidents()).decode()
    assert not fleet.pipeline.registry.attempts
    fleet.attempt, before = 1, fleet.shares.briefs
    fleet.play(2, lambda rank, seconds: report(rank, 16))
    (attempt,) = fleet.pipeline.registry.attempts
    assert len(attempt.job.ranks) == 16 and fleet.shares.briefs == before + 3 * 7  # the culprit's come whole


def test_ages_that_differ_within_a_summary_neither_lengthen_a_wait_nor_end_a_pause():
    fleet, dice = Fleet(), np.random.default_rng(0)
    lags = dice.uniform(0, 0.45, 16).tolist()
    fleet.play(8, lambda rank, seconds: report(rank, 16, idle=seconds + lags[rank]))
    job = fleet.pipeline.registry.attempts[0].job
    began = [view.seen_at - view.activity.idle_seconds for _, view in sorted(job.ranks.items())]
    assert began == pytest.approx([fleet.now - 8 - lag for lag in lags])
    assert all(view.activity.idle_seconds <= 8 + lags[rank] for rank, view in job.ranks.items())
    assert not job.survived_pauses and len(job.distinct_views()) <= 6
    fleet.play(1, lambda rank, seconds: report(rank, 16))
    assert job.survived_pauses == {"train.py:7": pytest.approx(8.2, abs=0.3)}


@pytest.mark.parametrize("seed", range(3))
def test_ranks_whose_reports_are_deferred_read_as_if_each_had_been_taken_in(seed, monkeypatch):
    def read_now_and_then():
        fleet, dice, readings, deferred = Fleet(), np.random.default_rng(seed), [], 0
        job = fleet.pipeline.registry.attempts[0].job
        for turn in range(40):
            idle = dice.choice([0.0, 0.1, 0.7, 6.0], 16, p=[0.6, 0.3, 0.05, 0.05]).tolist()
            reports = [report(rank, 16, 10 + turn + rank % 3, idle[rank], step=9 + turn) for rank in range(16)]
            fleet.play(0.5, lambda rank, seconds, reports=reports: reports[rank], dice.choice(8, 1).tolist())
            deferred += int(job._deferred.is_allowed.sum())
            for name in ("seen_at", "activity", "reached", "frontier", "report", "state", "packed_reached"):
                readings.append(getattr(job.ranks[int(dice.integers(16))], name))
            readings += [[view.rank for view in job.unsteady_views()], dict(job.survived_pauses)]
        return readings, deferred

    readings, deferred = read_now_and_then()
    monkeypatch.setattr(RankView, "start_deferring", lambda view, deferred: None)
    assert read_now_and_then() == (readings, 0) and deferred > 300


def test_orders_and_questions_reach_summarised_ranks():
    def one_asks(rank, seconds):
        asking = CheckpointStatus(step=9, request=7, stage=Stage.AGREEING, asks=Verb.SAVE_AND_GO_ON)
        return replace(report(rank, 16), saver=asking if rank == 0 else CheckpointStatus(step=9))

    fleet = Fleet()
    orders = [order for reply in fleet.play(1, one_asks).values() for order in reply.orders]
    assert sorted(order.ring for order in orders) == sorted(f"0-ring-{rank}" for rank in range(1, 16))
    attempt, before = fleet.pipeline.registry.attempts[0], fleet.shares.briefs
    inquiry = fleet.pipeline.inquiries.ask(attempt, "stacks", [attempt.job.ranks[4]], fleet.now + 5)
    (question,) = fleet.play(0.5, one_asks)["node-2"].questions
    fleet.play(0.5, one_asks, answers=[RankAnswer(question.number, "0-ring-4")])
    assert list(inquiry.answers) == [4] and fleet.shares.briefs == before + 16


def test_evictions_orders_reach_summarised_ranks(tmp_path):
    def rank_3_holds(rank, seconds):
        return replace(
            report(rank, 16),
            saver=CheckpointStatus(step=9, request=7, stage=Stage.HOLDING) if rank == 3 else CheckpointStatus(step=9),
        )

    fleet, service = Fleet(), Service(Settings(bus="nats://127.0.0.1:1", state_dir=tmp_path), Database(tmp_path))
    fleet.pipeline, fleet.shares.intake = service.pipeline, service.summaries
    fleet.play(1, rank_3_holds)
    ring, before = service.pipeline.registry.attempts[0].job.ranks[8].ring, fleet.shares.briefs
    service.pipeline.monitor.orders = Orders({ring: RankOrder(ring, 7, Verb.SAVE, 60.0)}, verbs={7: Verb.LEAVE})
    orders = {node: reply.orders for node, reply in fleet.play(0.5, rank_3_holds).items() if reply.orders}
    assert orders == {
        "node-1": [RankOrder("0-ring-3", 7, Verb.LEAVE, 0.0)],
        "node-4": [RankOrder("0-ring-8", 7, Verb.SAVE, 60.0)],
    }
    assert fleet.shares.briefs == before + 8


def test_steps_in_summaries_are_those_of_whole_batches():
    job, alone, shared = Job(128), Pipeline(Settings()), Pipeline(Settings())
    nodes, shares = [Node(job, number) for number in range(16)], Shares(shared, 4, most_whole_ranks=0)
    for now in range(1, 40, 3):
        batches = [(0.0, node.batch(now, is_compact=True)) for node in nodes]
        shares.deliver(batches, now)
        for _, batch in batches:
            alone.ingest(batch, 0.0, now)
    mine, theirs = (item.registry.attempts[0].job.history.recent() for item in (shared, alone))
    assert shares.briefs > 100 and mine.rows.tolist() == theirs.rows.tolist()
    assert all(np.array_equal(mine[name], theirs[name]) for name in FIELDS)
    assert mine.transfers.as_dicts() == [pytest.approx(step) for step in theirs.transfers.as_dicts()]


def test_large_job_is_named_from_few_whole_batches_and_its_evidence_replays():
    job, pipeline = Job(2048, hung_at=72.4, slow_from=44.0), Pipeline(Settings())
    nodes, shares, snapshots = [QuickNode(job, number) for number in range(256)], Shares(pipeline, 4), {}
    for now in range(11, 90, 3):
        before = shares.briefs
        shares.deliver([(0.0, node.batch(now)) for node in nodes], now)
        pipeline.tick(now)
        snapshots |= pipeline.recorder.take_snapshots()
    incidents, charts = pipeline.incidents(), pipeline.recorder.take_charts()
    assert [(item.kind, item.culprits[0].rank) for item in incidents] == [
        ("straggler", job.culprit),
        ("hang", job.culprit),
    ]
    assert "2,047 ranks waiting" in incidents[1].summary and shares.briefs - before > len(nodes) / 2
    # The share has kept the readings from before its node was a suspect.
    assert sum(value is not None for value in charts[incidents[0].id].devices.series[0].culprit) > 12
    for incident in incidents:
        snapshot = msgspec.json.decode(b"".join(json_pieces(snapshots[incident.id])), type=Snapshot)
        assert sum(len(item.ranks) for item in snapshot.subject.alike) > 100 * GPUS
        export = Export("", 1, "", False, incident, IncidentCharts(), snapshot)
        hidden = redacted(export)
        assert b"node-0" not in msgspec.json.encode(hidden)
        for item in (export, hidden):
            assert list(map(verdict_key, replay_export(item, Settings()))) == [verdict_key(incident)]

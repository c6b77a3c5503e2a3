"""Ranks that train on are sent in a form that the detector decodes only on demand. It must lose and let in nothing."""

import random
import zlib

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from benchmarks.scale_job import GPUS, Job, Node
from stallwatch.config.settings import Settings
from stallwatch.detector.jobs.outline import job_row
from stallwatch.detector.pipeline import Pipeline
from stallwatch.detector.server.auth.admission import Admission, Refusal
from stallwatch.detector.server.status import monitoring_status
from stallwatch.detector.state import history
from stallwatch.detector.state.step_window import FIELDS
from stallwatch.exporters.push.compact import Compactor
from stallwatch.protocol import steady
from stallwatch.protocol.batch import CheckpointStatus, ExceptionInfo, ExitInfo, Phase, SchedulerIdentity, Transfer
from stallwatch.protocol.numerics import Fingerprint, Numerics
from stallwatch.protocol.progress import Interruption, MemoryGrowth, RankProgress
from stallwatch.protocol.step_blocks import as_blocks, as_table
from stallwatch.protocol.tokens import Principal
from stallwatch.ring import Stage, StepSource, Verb
from tests.support.model import batch, report, sent, summary, waiting

NODE = Principal("node", "node-0")


def compact(*reports, exporter="node-0"):
    return sent(Compactor().compact(batch(reports, exporter)))


def job_in(pipeline):
    (attempt,) = pipeline.registry.attempts
    return attempt.job


def test_compact_batches_leave_the_same_state_as_plain_ones():
    nodes = [Node(Job(128), number) for number in range(128 // GPUS)]
    compactors, plain, packed = [Compactor() for _ in nodes], Pipeline(Settings()), Pipeline(Settings())
    for tick in range(1, 130):
        for node, compactor in list(zip(nodes, compactors, strict=True))[tick % 4 :: 4]:
            whole = node.batch(tick / 2)
            assert not compactor.compact(whole).ranks
            plain.ingest(sent(whole), 0.0, tick / 2)
            packed.ingest(sent(compactor.compact(whole)), 0.0, tick / 2)
    expected, found = job_in(plain), job_in(packed)
    for rank, view in expected.ranks.items():
        same = found.ranks[rank]
        assert replace(same.report, group_titles={}) == replace(view.report, group_titles={})
        for name in ("seen_at", "activity", "frontier", "advanced_at", "samples", "group_titles", "exporter"):
            assert getattr(same, name) == getattr(view, name), name
        for method in ("counts", "elements", "last_step"):
            assert getattr(found.history.calls, method)(rank) == getattr(expected.history.calls, method)(rank)
    assert vars(found.progress) == vars(expected.progress)
    steps, same_steps = expected.history.recent(), found.history.recent()
    assert len(steps) > 55
    for name in FIELDS:
        np.testing.assert_array_equal(same_steps[name], steps[name])
    channels = steps.transfers.channels()
    np.testing.assert_array_equal(same_steps.transfers.matrix(channels), steps.transfers.matrix(channels))


def test_ticks_and_the_overview_decode_almost_no_steady_rank(monkeypatch):
    nodes, pipeline, decoded = [Node(Job(1088), number) for number in range(136)], Pipeline(Settings()), []
    whole_reports = steady.whole_reports
    monkeypatch.setattr(steady, "whole_reports", lambda *parts: decoded.append(1) or whole_reports(*parts))
    for now in (0.5, 4, 8, 12, 14, 15, 16):
        decoded.clear()
        for node in nodes:
            pipeline.ingest(sent(node.batch(now, is_compact=True)), 0.0, now)
        pipeline.tick(now)
        (status,) = monitoring_status(pipeline, now).jobs
        row = job_row(pipeline.registry.attempts[0], "", now, pipeline.thresholds)
    assert (status.watched_ranks, status.step, row.step, row.state) == (1088, 16, 16, "running")
    assert 1 <= len(decoded) <= 2


@pytest.mark.parametrize(
    "item",
    [
        waiting(0, 2, 0.45),
        report(0, 2, idle=0.5),
        report(0, 2, pulse_age=2.0),
        report(0, 2, starting_up=True),
        report(0, 2, stopped_seconds=0.1),
        report(0, 2, phase=Phase("evaluation", 1, 60)),
        report(0, 2, handling=ExceptionInfo("OSError", "a secret")),
        report(0, 2, ending=ExitInfo(0.1)),
        replace(report(0, 2), recording=False),
        replace(report(0, 2), gpu_error="ECC"),
        replace(report(0, 2), comm_error="the default group"),
        replace(report(0, 2), numerics=Numerics(self_test="failed")),
        replace(report(0, 2), numerics=Numerics(spoiled="0.weight")),
        replace(report(0, 2), saver=CheckpointStatus(problem="the disk is full")),
        replace(report(0, 2), saver=CheckpointStatus(stage=Stage.HOLDING)),
        replace(report(0, 2), memory_growth=[MemoryGrowth("gpu", 1, 1, 1, 60)]),
    ],
)
def test_rank_with_anything_to_report_leaves_its_group_and_comes_back(item):
    pipeline, usual = Pipeline(Settings()), [report(0, 2), report(1, 2)]
    for now, reports in enumerate((usual, usual, [item, usual[1]], usual, usual)):
        pipeline.ingest(compact(*reports), 0.0, now)
        job = job_in(pipeline)
        assert [view.rank for view in job.unsteady_views()] == [0] * (reports is not usual)
        assert [(view.report, view.seen_at) for view in job.ranks.values()] == [(own, now) for own in reports]


def test_saves_interruptions_and_fingerprints_of_any_rank_arrive():
    def reports(step, saved=None, interruptions=()):
        progress = RankProgress(50, StepSource.OPTIMIZER, step, 0, 1, saved, None, list(interruptions))
        prints = [Fingerprint("g", 2, step, 0, step, 0, b"same", b"same")]
        own = [replace(report(rank, 2), progress=progress, fingerprints=prints) for rank in range(2)]
        return [replace(own[0], progress=replace(progress, saved_step=None, interruptions=[])), own[1]]

    pipeline, paused = Pipeline(Settings()), Interruption(13, 9.0, 8.0, 0.0, 0.0)
    for now, items in enumerate([reports(10), reports(11), reports(12, 11), reports(13, 11, [paused])]):
        for item in items:
            pipeline.ingest(
                compact(replace(item, identity=replace(item.identity, rendezvous="a")), exporter=item.ring), 0, now
            )
    job = job_in(pipeline)
    assert (job.progress.steps, job.progress.saved_step, job.progress.interruptions) == (13, 11, {13: paused})
    assert job.replicas.compared == 4


def test_order_to_save_reaches_steady_ranks():
    pipeline, ready = Pipeline(Settings()), CheckpointStatus(step=9)
    asking = replace(ready, request=7, stage=Stage.AGREEING, asks=Verb.SAVE_AND_STOP)
    for now, savers in enumerate([(ready, ready), (asking, ready), (asking, ready)]):
        reply = pipeline.ingest(compact(*(replace(report(r, 2), saver=s) for r, s in enumerate(savers))), 0.0, now)
    assert [(order.ring, order.request) for order in reply.orders] == [("ring-1", 7)]


def test_silent_steady_ranks_are_not_monitored_and_their_blind_spots_stay():
    pipeline, spot = Pipeline(Settings()), "its process is hidden"
    for now in (0, 1):
        pipeline.ingest(compact(replace(report(0, 2), blind_spots=[spot]), report(1, 2)), 0.0, now)
    job = job_in(pipeline)
    assert [job.unseen_ranks(now, 5.0) for now in (5.9, 6.1)] == [set(), {0, 1}]
    assert job.blind_spots(1, 5.0) == [f"rank 0: {spot}"]


@pytest.mark.parametrize("seed", range(12))
def test_steps_that_are_aligned_at_once_get_the_rows_that_they_get_one_by_one(seed, monkeypatch):
    """Ranks skip steps, miscount, repeat a report and lose one, in a world group and in pairs."""
    dice, world, tables = random.Random(seed), 8, []
    drifts, chance = [0] * world, 0.01 * (seed % 3)
    for first in range(0, 60, 3):
        for rank in dice.sample(range(world), world):
            steps = []
            for index in range(first, first + 3):
                drifts[rank] += dice.random() < chance
                step = summary(index, 1 + index, 99, world)
                pair = Transfer(f"pair{rank // 2}/all", "all_reduce", 8, 2, 2, 2 * index + 2, 0.001)
                steps.append(replace(step, number=step.number + drifts[rank], transfers=[*step.transfers, pair]))
            tables += [as_table([(rank, *as_blocks(steps))])] * dice.choices((0, 1, 2), (chance, 1, chance))[0]

    def written(few_steps):
        monkeypatch.setattr(history, "_FEW_STEPS", few_steps)
        steps = history.StepHistory(world)
        for table in tables:
            steps.add_table(table, 0.0)
        return steps.recent()

    at_once, one_by_one = written(0), written(10**6)
    assert at_once.rows.tolist() == one_by_one.rows.tolist()
    np.testing.assert_array_equal(at_once.own, one_by_one.own)
    assert len(at_once) >= 60


def admitted(batches, principal=NODE, settings=None):
    pipeline = Pipeline(settings or Settings())
    admission = Admission(settings or Settings(), pipeline.registry)
    for now, item in enumerate(batches):
        pipeline.ingest(admission.admit(item, principal, now), 0.0, now)
        pipeline.tick(now)
    assert not pipeline.errors
    return pipeline


def with_steady(item, **parts):
    return replace(item, steady=[replace(item.steady[0], **parts)])


def test_steady_ranks_are_placed_on_the_tokens_node_and_scrubbed_in_every_batch():
    saver = CheckpointStatus(step=1, reason="https://ada:hunter2hunter2@store/ refused")
    claim = replace(report(0, 1), saver=saver, identity=replace(report(0, 1).identity, node="another"))
    (view,) = job_in(admitted(compact(replace(claim, age=age)) for age in (1, 2, 3))).ranks.values()
    assert (view.report.age, view.report.identity.node) == (3, "node-0")
    assert "refused" in view.report.saver.reason and "hunter2" not in view.report.saver.reason


def test_jobs_token_decides_whose_steady_ranks_they_are():
    claim = replace(report(0, 1).identity, labels={"user": "ada"}, seat=SchedulerIdentity(user="ada"))
    batches = [compact(replace(report(0, 1), identity=claim), exporter="run-1") for _ in range(3)]
    (view,) = job_in(admitted(batches, Principal("job", "mallory"))).ranks.values()
    assert (view.seen_at, view.identity.labels, view.identity.seat.user) == (2, {"user": "mallory"}, "mallory")


def test_job_over_a_limit_is_not_let_in_by_being_steady():
    jobs = [replace(report(0, 1, ring=name), identity=replace(report(0, 1).identity, job=name)) for name in "ab"]
    pipeline = admitted([compact(*jobs) for _ in range(3)], settings=Settings(limits={"jobs": 1}))
    assert job_in(pipeline).name == "a"
    assert any("limits.jobs" in spot for spot in monitoring_status(pipeline, 2).blind_spots)


@pytest.mark.parametrize(
    "fixed",
    [b"", b"x", *map(zlib.compress, (b"\xc1", b"\x90", b"\x91\x01", b"\x91" * 10**5, b"0" * 10**7))],
    ids=range(7),
)
def test_fixed_part_that_cannot_be_read_is_refused(fixed):
    with pytest.raises(Refusal, match="malformed batch") as refusal:
        admitted([with_steady(compact(report(0, 1)), fixed=fixed)])
    assert refusal.value.status == 400


def test_limit_on_a_batchs_ranks_counts_the_steady_ones():
    item = compact(*(report(rank, 2000) for rank in range(600)))
    with pytest.raises(Refusal, match="more than 1,024 ranks"):
        admitted([replace(item, steady=item.steady * 2)])


def test_limit_on_a_batchs_size_counts_all_steady_ranks_as_they_are_once_decompressed():
    item = compact(replace(report(0, 1), blind_spots=["x" * 2000] * 1500))
    assert len(msgspec.msgpack.encode(item)) < 100_000
    with pytest.raises(Refusal, match="too large"):
        admitted([replace(item, steady=item.steady * 3)])


def test_steady_ranks_of_two_jobs_in_one_group_are_refused():
    other = replace(report(1, 2), identity=replace(report(1, 2).identity, job="other"))
    with pytest.raises(Refusal, match="of one job"):
        admitted([replace(batch([], "node-0"), steady=[steady.packed([report(0, 2), other])])])


def moving_part(**fields):
    return msgspec.msgpack.encode([replace(steady._moving_part(report(0, 1)), **fields)])


@pytest.mark.parametrize(
    "moving",
    [
        b"\xc1",
        b"\x90",
        moving_part(reached=[]),
        moving_part(age=-1),
        moving_part(activity=report(0, 1, idle=99).activity),
    ],
    ids=range(5),
)
def test_moving_part_that_is_damaged_or_not_steady_leaves_the_last_report(moving):
    batches = [compact(report(0, 1)), with_steady(compact(report(0, 1)), moving=moving, samples=b"\xc1")]
    (view,) = job_in(admitted(batches)).ranks.values()
    assert (view.report.age, view.activity, view.samples) == (100, report(0, 1).activity, [])


@pytest.mark.parametrize(
    "damage",
    [
        {"ranks": [1]},  # another node's
        {"ranks": [5]},
        {"ranks": [0, 0]},
        {"counts": [3]},
        {"calls": [b"\xc1"]},
        *({name: b"\0" * 8} for name in ("numbers", "seconds", "positions", "measures", "shortest")),
    ],
)
def test_table_that_is_damaged_or_of_other_ranks_is_dropped(damage):
    item = compact(report(0, 2, steps=[summary(index, 1, 1, 2) for index in range(2)]))
    assert len(job_in(admitted([item])).history.recent()) == 2
    damaged = with_steady(item, tables=[replace(item.steady[0].tables[0], **damage)])
    assert job_in(admitted([damaged])).history.recent() is None


@pytest.mark.parametrize("part", ["numbers", "seconds", "positions", "measures", "shortest"])
@pytest.mark.filterwarnings("error")
def test_any_bytes_in_a_table_cause_no_error(part):
    dice, batches = random.Random(0), []
    for first in range(0, 120, 20):
        item = compact(report(0, 1, steps=[summary(index, 1, 1, 1) for index in range(first, first + 20)]))
        (table,) = item.steady[0].tables
        garbled = replace(table, **{part: dice.randbytes(len(getattr(table, part)))})
        batches.append(with_steady(item, tables=[garbled]))
    pipeline = admitted(batches)
    assert job_row(pipeline.registry.attempts[0], "", 5, pipeline.thresholds).watched_ranks == 1

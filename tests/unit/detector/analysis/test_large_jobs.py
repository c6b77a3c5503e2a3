"""A large job is searched for slowness in a sample and in its outliers, with the verdicts of a full search."""

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from benchmarks.scale_job import GPUS, Job, Node
from stallwatch.config.settings import Settings
from stallwatch.config.thresholds import Thresholds
from stallwatch.detector import tuning
from stallwatch.detector.analysis.slow import examined, peer_groups
from stallwatch.detector.analysis.slow.detect import find_slowness
from stallwatch.detector.analysis.slow.examined import examine
from stallwatch.detector.evidence.snapshot import Export
from stallwatch.detector.offline.replay import replay_export
from stallwatch.detector.pipeline import Pipeline
from stallwatch.protocol.charts import IncidentCharts
from tests.support.model import batch, job_of, noisy, report, sent, summary

WORLD, STEPS, ONSET = 320, 70, 30


@pytest.fixture(autouse=True)
def small_sample(monkeypatch):
    """So that a job which is quick to simulate counts as large."""
    monkeypatch.setattr(tuning, "MAX_RANKS_ALL_SEARCHED", 64)
    monkeypatch.setattr(tuning, "SAMPLED_RANKS", 32)
    monkeypatch.setattr(tuning, "MAX_SLIGHT_OUTLIERS", 12)


def job_with(own, loader):
    slowest, job = own.max(axis=1).tolist(), job_of([report(rank, WORLD) for rank in range(WORLD)])
    for first in range(0, STEPS, 7):
        for rank in range(WORLD):
            times = [(i, float(own[i, rank]), float(loader[i, rank])) for i in range(first, first + 7)]
            steps = [summary(i, took, slowest[i], WORLD, loader=waited, device_timed=True) for i, took, waited in times]
            job.update(report(rank, WORLD, steps=[replace(step, starved=step.loader) for step in steps]), 0.0)
    return job


def one_rank(own, loader):
    own[ONSET:, 77] *= 1.3


def slightly(own, loader):
    own[ONSET:, 78] *= 1.05


def more_ranks_than_the_sample(own, loader):
    own[ONSET:, 100:164] *= 1.2


def every_fourth_batch(own, loader):
    loader[::4, 79] = 0.08
    own += loader


def all_ranks(own, loader):
    own[ONSET:] *= 1.5


def another_in_each_step(own, loader):
    own[np.arange(STEPS), np.arange(STEPS) * 37 % WORLD] *= 1.6


def unequal_gpus(own, loader):
    own *= np.random.default_rng(1).normal(1, 0.008, WORLD)


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (one_rank, [("straggler", "unknown", "ticket", {77})]),
        (slightly, [("straggler", "unknown", "ticket", {78})]),
        (more_ranks_than_the_sample, [("straggler", "unknown", "ticket", set(range(100, 164)))]),
        (every_fourth_batch, [("straggler", "data_loader", "ticket", {79})]),
        (all_ranks, [("slowdown", "unknown", "ticket", set())]),
        (another_in_each_step, [("imbalance", "uneven_work", "info", set())]),
        (unequal_gpus, []),
    ],
)
def test_sample_and_outliers_give_the_verdict_of_all_ranks(fault, expected, monkeypatch):
    own, loader = noisy(0, STEPS, WORLD, 0.01), np.zeros((STEPS, WORLD))
    fault(own, loader)
    job = job_with(own, loader)
    assert len(examine(job, Thresholds()).steps.ranks) < WORLD * 0.55
    sampled = find_slowness(job, Thresholds())
    monkeypatch.setattr(tuning, "MAX_RANKS_ALL_SEARCHED", WORLD)
    peer_groups._inferred.clear()
    whole = find_slowness(job, Thresholds())
    for found in (whole, sampled):
        assert [(item.kind, item.cause, item.severity, item.ranks) for item in found] == expected
    assert [item.slowdown for item in sampled] == pytest.approx([item.slowdown for item in whole], abs=0.02)


@pytest.mark.parametrize("steps_at_once", [1, 5, STEPS])
def test_excess_of_each_rank_does_not_depend_on_how_many_steps_are_read_at_once(steps_at_once, monkeypatch):
    monkeypatch.setattr(examined, "_VALUES_AT_ONCE", steps_at_once * WORLD)
    own, newest = np.full((STEPS, WORLD), 0.1), 2 * tuning.STILL_SLOW_STEPS
    own[-newest:, 5] *= 1.3
    own[: STEPS - newest, 9] *= 1.5
    job, earlier = job_with(own, np.zeros_like(own)), tuning.OUTLIER_STEPS - newest
    means, slowest = examined.rank_excess(job.history.recent(), peer_groups.peer_groups_of(job))
    assert means[[0, 5, 9]] == pytest.approx([0, 0.3, 0.5 * earlier / tuning.OUTLIER_STEPS], abs=1e-4)
    assert slowest.tolist() == [9] * earlier + [5] * newest


def test_straggler_is_named_soon_in_a_crowded_fleet_and_its_evidence_is_small_and_replays(monkeypatch):
    monkeypatch.setattr(tuning, "LEAST_SAMPLED_PEERS", 8)
    monkeypatch.setattr(tuning, "LEAST_SAMPLED_NODES", 2)
    pipeline, job = Pipeline(Settings()), Job(512, slow_from=20.0)
    nodes = {Node(job, number): number % 6 / 2 for number in range(job.world_size // GPUS)}
    intervals = {}
    for tick in range(1, 80):
        now = tick / 2
        for number in range(1300 * (tick % 8 == 1)):
            pipeline.ingest(batch([], f"other-{number}"), 0.0, now)
        for node in [node for node, due in nodes.items() if due <= now]:
            intervals[node] = pipeline.ingest(sent(node.batch(now, is_compact=True)), 0.0, now).batch_seconds
            nodes[node] = now + intervals[node]
        pipeline.tick(now)
        if pipeline.incidents():
            break
    (incident,) = pipeline.incidents()
    assert ([culprit.rank for culprit in incident.culprits], 15 <= now - job.slow_from <= 16) == ([job.culprit], True)
    assert "for its 63 peers" in incident.evidence[0]
    assert set(intervals.values()) == {1.0, 3.0}
    (snapshot,) = pipeline.recorder.take_snapshots().values()
    assert job.culprit in snapshot.subject.recent.ranks and len(snapshot.subject.recent.ranks) < 128
    stored = msgspec.json.encode(Export("", 1, "", False, incident, IncidentCharts(), snapshot))
    (replayed,) = replay_export(msgspec.json.decode(stored, type=Export), Settings())
    assert (replayed.summary, replayed.evidence) == (incident.summary, incident.evidence)
    for later in (now + 1, now + 2.5):
        pipeline.tick(later)
    (charts,) = pipeline.recorder.take_charts().values()
    assert len(charts.heatmap.bands) > 30
    assert all(any(value is not None for value in row.late_seconds) for row in charts.heatmap.bands)

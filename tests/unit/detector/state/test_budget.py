"""A detector with many nodes asks for fewer and shorter batches, and comes to the same verdicts."""

import zlib

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from benchmarks.scale import Result, figures_of
from benchmarks.scale_job import GPUS, Job, Node
from stallwatch.config.settings import Settings
from stallwatch.config.thresholds import Thresholds
from stallwatch.detector.analysis import analyzer
from stallwatch.detector.analysis.stall.detect import find_stall
from stallwatch.detector.evidence.snapshot import Export, Snapshot
from stallwatch.detector.offline.replay import replay_export
from stallwatch.detector.pipeline import Pipeline
from stallwatch.detector.server.status import monitoring_status
from stallwatch.detector.state.attempt import Attempt
from stallwatch.detector.state.budget import AnalysisBudget
from stallwatch.detector.store import compress_snapshots
from stallwatch.devices.status import Devices, Fault, Grade, Symptom
from stallwatch.exporters.push.compact import compacted
from stallwatch.exporters.push.schedule import SendSchedule
from stallwatch.protocol.batch import Batch, CheckpointStatus, ExitInfo, Operation, RankReport, Transfer
from stallwatch.protocol.charts import IncidentCharts
from tests.support.model import batch, job_of, noisy, report, sent, summary, waiting


def crowded(exporters):
    pipeline = Pipeline(Settings())
    for number in range(exporters):
        pipeline.ingest(batch([], f"other-{number}"), 0.0, 0.0)
    return pipeline


@pytest.mark.parametrize(("exporters", "seconds"), [(1, 0.5), (256, 0.5), (257, 1.0), (2048, 3.0)])
def test_batch_interval_follows_the_number_of_exporters_and_the_wait_is_not_silence(exporters, seconds):
    pipeline = crowded(exporters)
    assert pipeline.ingest(batch([report(0, 1)], "other-0"), 0.0, 0.0).batch_seconds == seconds
    assert [monitoring_status(pipeline, seconds + late).jobs[0].state for late in (4.4, 4.6)] == ["running", "blind"]


def test_exporters_that_do_not_know_of_a_shorter_interval_are_not_silent():
    pipeline = crowded(2048)
    pipeline.tick(1.0)
    for number in range(2048):
        pipeline.ingest(batch([], f"other-{number}", last=True), 0.0, 1.0)
    limits = []
    for now in (2.0, 20.0):
        pipeline.tick(now)
        limits.append((pipeline.budget.batch_seconds, pipeline.thresholds.silent_seconds))
    assert limits == [(0.5, 7.5), (0.5, 5.0)]


def test_many_jobs_take_turns_in_the_search_for_slowness(monkeypatch):
    pipeline, searched = Pipeline(Settings()), []
    monkeypatch.setattr(analyzer, "find_slowness_in", lambda _, job, *__: searched.append(job.name) or [])
    for second in range(1, 5):
        reports = [report(0, 1, ring=f"ring-{job}", steps=[summary(second, 1, 1, 1)]) for job in range(60)]
        pipeline.ingest(batch(replace(r, identity=replace(r.identity, job=r.ring)) for r in reports), 0.0, second)
        before = len(searched)
        pipeline.tick(second)
        assert 15 <= len(searched) - before <= 25
    assert len(set(searched)) == 60


def test_ticks_are_rarer_once_a_rank_of_a_large_job_waits_but_for_the_moment_when_its_wait_reaches_a_limit():
    pipeline, world = Pipeline(Settings()), 6000

    def send(reports):
        pipeline.ingest(batch(replace(r, identity=replace(r.identity, rendezvous="a")) for r in reports), 0.0, 4.0)

    send(report(rank, world) for rank in range(world))
    assert pipeline.tick_seconds(4.0) == 0.2
    send([waiting(1, world, 4.0)])
    assert [pipeline.tick_seconds(now) for now in (4.0, 10.2)] == pytest.approx([0.5, 0.5], abs=0.01)
    assert [now + pipeline.tick_seconds(now) for now in (9.5, 10.0)] == pytest.approx([10.15, 10.15])


def test_no_search_delays_an_order_to_save():
    budget, attempt = AnalysisBudget(Settings().thresholds), Attempt(("job", ""), job_of([report(0, 1)]), 0.0)
    budget.set_batch_interval(2048, 10.0)
    budget.postpone_searches(10.0)
    for now, is_allowed in ((10.0, False), (13.0, False), (14.0, True)):
        budget.grant_searches([attempt], now)
        assert budget.may_search(attempt, now) == is_allowed


def test_compacted_steps_make_the_same_history_though_their_calls_change():
    own = noisy(3, 40, 4).tolist()

    def step(index, rank):
        usual = summary(index, own[index][rank], max(own[index]), 4)
        logged = [Transfer("log/all", "all_gather", 1, 4, 1, index // 7 + 1, own[index][rank])] * (index % 7 == 0)
        return replace(usual, transfers=usual.transfers + logged)

    reports = [report(r, 4, steps=[step(i + k, r) for k in range(4)]) for i in range(0, 40, 4) for r in range(4)]
    short = [sent(compacted(item)) for item in reports]
    assert {len(run.numbers) for item in short for run in item.runs} == {1, 2, 3, 4}
    whole, same = (job_of(items).history for items in (reports, short))
    assert same.recent().transfers.as_dicts() == whole.recent().transfers.as_dicts()
    assert same.calls.counts(0) == whole.calls.counts(0)
    assert whole.calls.counts(0) == {("g/all", "all_reduce", 4): 40, ("log/all", "all_gather", 4): 6}
    assert whole.recent().transfers.as_dicts()[7] == {"g/all": pytest.approx(0.002), "log/all": min(own[7])}
    for name in ("seconds", "blocked", "elements"):
        assert np.array_equal(same.recent()[name], whole.recent()[name])


@pytest.mark.parametrize(
    "damage",
    [
        *({"calls": calls} for calls in (b"", b"\xc1", msgspec.msgpack.encode([["g"], ["x"], [1], [1], []]))),
        *({name: b"\0" * 8} for name in ("measures", "shortest")),
        {"numbers": [5]},
        {"seconds": [1.0]},
        {"positions": []},
        {"positions": [[1]]},
    ],
)
def test_steps_of_a_block_that_cannot_be_read_are_missing(damage):
    short = compacted(report(0, 1, steps=[summary(index, 1, 1, 1) for index in range(2)]))
    assert len(job_of([short]).history.recent()) == 2
    assert job_of([replace(short, runs=[replace(short.runs[0], **damage)])]).history.recent() is None


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 1e300])
def test_step_with_an_impossible_number_is_missing(value):
    steps = [summary(0, 1, 1, 1), replace(summary(1, 1, 1, 1), longest_gap=value)]
    history = job_of([sent(compacted(report(0, 1, steps=steps)))]).history
    assert np.isfinite(history.recent()["seconds"][:, 0]).tolist() == [True, False]
    assert history.normal_gap() == steps[0].longest_gap


def test_packed_samples_are_read_when_they_are_needed_and_damaged_ones_are_missing():
    short = sent(compacted(replace(report(0, 1), samples={"train.py:7": 3})))
    damaged = [replace(short, packed_samples=body) for body in (b"\xc1", msgspec.msgpack.encode({"x": -1}))]
    assert job_of([short, *damaged, short]).ranks[0].samples_since(-1.0) == {"train.py:7": 6}


@pytest.mark.parametrize("first", [0, 1])
def test_blocks_are_aligned_by_sequence_number_after_a_rank_miscounts(first):
    def reported(rank, indices):
        steps = [summary(index, 1 + index, 50, 2) for index in indices if (rank, index) != (1, 10)]
        steps = [replace(step, number=step.number - (rank == 1 and step.seconds - step.blocked > 11)) for step in steps]
        return sent(compacted(report(rank, 2, steps=steps)))

    # The two nodes send at different moments, so their blocks overlap.
    spans = [(start % 2 ^ first, range(max(2 * start - 2, 0), 2 * start + 2)) for start in range(15)]
    own = job_of([reported(rank, indices) for rank, indices in spans]).history.recent().own
    assert own[14:26].round(3).tolist() == [[index + 1.0] * 2 for index in range(14, 26)]


def queued_behind(item: RankReport):
    """With finished operations before the one that it waits in, and pending ones after."""
    done = [Operation("g", "all", seq, "all_reduce", 9, 8, "float32", state="finished") for seq in range(1, 10)]
    queued = [Operation("g", "all", seq, "all_reduce", 1, 8, "float32") for seq in range(11, 40)]
    return replace(item, frontier=replace(item.frontier, recent=[*done, *item.frontier.recent, *queued]))


def test_compacted_frontier_keeps_the_operations_that_show_a_mismatch():
    reports = [sent(compacted(queued_behind(waiting(rank, 3, 5, size=8 + (rank == 1))))) for rank in range(3)]
    assert [operation.seq for operation in reports[0].frontier.recent] == [*range(6, 14), 39]
    finding = find_stall(job_of(reports), 0.0, Thresholds())
    assert (finding.cause, finding.ranks) == ("collective_mismatch", {1})
    stopped = queued_behind(waiting(0, 3, 5, stopped_seconds=5))
    assert compacted(stopped) == stopped


def test_hang_of_a_job_in_three_dimensions_is_named_at_the_longest_batch_interval():
    pipeline, job = crowded(2048), Job(128, hung_at=9.0)
    nodes = [Node(job, number) for number in range(job.world_size // GPUS)]
    for tick in range(1, 41):
        assert not pipeline.incidents() or tick > 38
        for node in nodes[tick % 6 :: 6]:
            item: Batch = sent(node.batch(tick / 2, is_compact=True))
            pipeline.ingest(item, 0.0, tick / 2)
        pipeline.tick(tick / 2)
    (incident,) = pipeline.incidents()
    assert (incident.cause, [culprit.rank for culprit in incident.culprits]) == ("user_code", [job.culprit])
    assert not pipeline.errors


@pytest.mark.parametrize("hung_at", [3.7, 4.2, 5.2])
def test_small_job_in_a_large_fleet_is_named_and_pages_as_soon_whenever_its_nodes_report(hung_at):
    pipeline, job = crowded(2048), Job(64, hung_at=hung_at)
    due, replies = {Node(job, number): 0.5 for number in range(job.world_size // GPUS)}, {}
    first_at = {}
    for now in np.arange(0.5, 74, 0.5).tolist():
        for node in [node for node, at in due.items() if at <= now]:
            wanted = [request.ring for request in replies[node].stack_requests] if node in replies else []
            reply = replies[node] = pipeline.ingest(sent(node.batch(now, True, wanted)), 0.0, now)
            due[node] = now + (0.5 if reply.stack_requests else reply.batch_seconds)
        pipeline.tick(now)
        for incident in pipeline.incidents():
            first_at.setdefault(incident.severity, now - hung_at)
    assert first_at == pytest.approx({"info": 10.75, "page": 60.75}, abs=0.75)
    assert {reply.batch_seconds for reply in replies.values()} == {3.0}


def test_evidence_of_a_job_too_large_to_pack_at_once_is_stored_whole():
    pipeline, job = Pipeline(Settings()), Job(4160, hung_at=1.0)
    nodes = [Node(job, number) for number in range(job.world_size // GPUS)]
    for now in (0.5, 12.0):
        for node in nodes:
            pipeline.ingest(sent(node.batch(now, is_compact=True)), 0.0, now)
        pipeline.tick(now)
    assert (len(pipeline.incidents()), pipeline.recorder.take_snapshots()) == (1, {}), "the page does not wait for it"
    pipeline.tick(13.0)
    snapshots = pipeline.recorder.take_snapshots()
    (body,) = compress_snapshots(snapshots).values()
    stored = msgspec.json.decode(zlib.decompress(body), type=Snapshot)
    export = Export("", 1, "", False, pipeline.incidents()[0], IncidentCharts(), stored)
    assert [item.culprits[0].rank for item in replay_export(export, Settings())] == [job.culprit]
    assert [record.report for record in stored.subject.ranks] == [
        view.report for view in pipeline.registry.attempts[0].job.ranks.values()
    ]


FAULTY = Devices(faults=[Fault(Symptom("ecc", Grade.FATAL, "has an error"), 0.0)])


@pytest.mark.parametrize(
    ("before", "after", "devices", "is_sent_early"),
    [
        (report(0, 2), report(0, 2, reached=50, step=20), Devices(), False),
        (waiting(0, 2, 1), report(0, 2), Devices(), False),
        (waiting(0, 2, 5), waiting(0, 2, 6), Devices(), False),
        (waiting(0, 2, 5), report(0, 2), Devices(), True),
        (report(0, 2), report(0, 2, idle=0.4, stopped_seconds=0.4), Devices(), True),
        (report(0, 2), report(0, 2, ending=ExitInfo(0.1)), Devices(), True),
        (report(0, 2), report(0, 2, ring="another"), Devices(), True),
        (report(0, 2), replace(report(0, 2), saver=CheckpointStatus(request=1, stage="agreeing")), Devices(), True),
        (report(0, 2), report(0, 2), FAULTY, True),
    ],
)
def test_only_an_urgent_change_is_sent_early(before, after, devices, is_sent_early):
    cadence = SendSchedule()
    cadence.record_sent([before], Devices(), 10.0)
    assert cadence.has_urgent_change([after], devices) == is_sent_early
    assert [cadence.is_due(now, 3.0) for now in (12.51, 12.99)] == [False, True]


def test_scale_benchmark_fails_a_detector_that_stays_cheap_by_falling_behind():
    def missed(batch_seconds):
        result = Result(16384, 0.3, 10**8, 11.0, 0.99, 0, batch_seconds, 3000.0, 1.0, 0.5, 17.0, 0.4)
        return [figure.name.strip() for figure in figures_of([result], 15.5) if not figure.is_met]

    assert (missed(3.02), missed(4.6)) == ([], ["between a node's batches"])

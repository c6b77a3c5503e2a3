"""The CUDA path's logic, from the recorder to the verdict, against a stand-in clock. No GPU is involved."""

import time
from collections import Counter, defaultdict, deque

import pytest

from stallwatch.detector.analysis import JobState, find_stop
from stallwatch.exporters.ring_reader import RingReader
from stallwatch.messages import RankReport
from stallwatch.reduction import RankReduction
from stallwatch.ring import Kind, Lane, Pulse
from stallwatch.thresholds import Thresholds
from stallwatch.trainer_hooks import cuda
from stallwatch.trainer_hooks.device_timeline import DeviceTimeline
from stallwatch.trainer_hooks.recorder import Recorder
from stallwatch.trainer_hooks.ring_writer import RingWriter


class Event:
    passed_at = None


class Work:
    pass


class StandInGpu:
    """Streams of queued kernels and events, which run only when the test says so."""

    def __init__(self):
        self.current, self.capturing = "compute", False
        self.queues, self.times = defaultdict(deque), defaultdict(float)
        self.pools, self.calls = {True: [], False: []}, Counter()

    def kernel(self, seconds):
        """None never ends."""
        self.queues[self.current].append(seconds)

    def run(self):
        for stream, queue in self.queues.items():
            while queue and queue[0] is not None:
                item = queue.popleft()
                if isinstance(item, Event):
                    item.passed_at = self.times[stream]
                else:
                    self.times[stream] += item

    def stream(self):
        return self.current

    def record(self, timed):
        self.calls["record"] += 1
        self.calls["new"] += not self.pools[timed]
        event = self.pools[timed].pop() if self.pools[timed] else Event()
        event.passed_at, event.timed = None, timed
        self.queues[self.current].append(event)
        return event

    def is_done(self, event):
        self.calls["query"] += 1
        return event.passed_at is not None

    def seconds_between(self, first, second):
        assert first.timed and second.timed
        return second.passed_at - first.passed_at

    def recycle(self, event, timed):
        self.pools[timed].append(event)

    def is_capturing(self):
        return self.capturing

    def bind_thread(self):
        self.calls["bind"] += 1


class GpuRank:
    def __init__(self, folder, rank=0, world=3):
        folder = folder / str(rank)
        folder.mkdir()
        writer = RingWriter.create(folder, identity={"job": "job", "rank": rank, "world_size": world})
        self.gpu = StandInGpu()
        self.recorder = Recorder(writer, lambda ring: DeviceTimeline(ring, self.gpu))
        self.group = self.recorder.groups.add("0", list(range(world)), "the default group", 600)
        self.reader = RingReader(next(folder.iterdir()), Counter())
        self.reduction = RankReduction(self.reader.notes, self.reader.created_at, lambda op, seconds: None)

    def issue(self, name="all_reduce", lane=Lane.COLLECTIVES):
        return self.recorder.issue(self.group.channel(lane), self.recorder.ring.text(name), 8, on_device=True)

    def all_reduce(self, seconds):
        """Synchronous NCCL: the kernel goes on the current stream, and there is no Work."""
        operation = self.issue()
        self.gpu.kernel(seconds)
        if operation:
            self.recorder.returned(operation, None, True, None)

    def wait(self, work, seconds):
        operations = self.recorder.begin_work_wait(work)
        self.gpu.kernel(seconds)
        self.recorder.waited(operations, work)

    def step(self):
        self.recorder.steps.backward_passes += 1
        self.recorder.optimizer_stepped(1)

    def report(self, later=0.0):
        self.gpu.run()
        self.recorder.device.harvest_from_side_thread()
        runs = list(self.reader.read_records(0.0))
        self.reader.read_notes()
        for run in runs:
            self.reduction.add(run)
        now, reduction = time.monotonic() + later, self.reduction
        activity = reduction.activity(now, Pulse(now, 0, 0, 0))
        identity = self.reader.notes.identity
        return RankReport("ring", identity, 0, None, reduction.frontier(now), activity, steps=reduction.take_steps())


def test_times_come_from_the_device_although_the_host_has_run_far_ahead(tmp_path):
    rank = GpuRank(tmp_path)
    for _ in range(5):
        rank.gpu.kernel(0.7)
        rank.all_reduce(0.3)
        rank.step()
    steps = rank.report().steps
    assert [(step.number, step.device_timed) for step in steps] == [(number, True) for number in (2, 3, 4, 5)]
    for step in steps:
        assert (step.seconds, step.blocked, step.transfers[0].shortest_seconds) == pytest.approx((1.0, 0.3, 0.3))


def test_overlapped_time_is_not_blocked_time(tmp_path):
    rank = GpuRank(tmp_path)
    for _ in range(3):
        rank.recorder.returned(rank.issue(), work := Work(), False, [])
        rank.gpu.kernel(0.9)
        rank.wait(work, 0.1)
        rank.step()
    assert [step.blocked for step in rank.report().steps] == pytest.approx([0.1, 0.1])


def test_ddp_is_blocked_from_its_last_bucket_to_the_end_of_backward(tmp_path):
    rank = GpuRank(tmp_path)
    for _ in range(4):
        rank.recorder.begin_scope(is_backward=True)
        for _ in range(3):
            rank.gpu.kernel(0.2)
            rank.recorder.returned(rank.issue(), Work(), False, [])
        rank.gpu.kernel(0.25)
        rank.recorder.end_scope(raised=False)
        rank.step()
    last = rank.report().steps[-1]
    assert (last.seconds, last.blocked) == pytest.approx((0.85, 0.25))


def test_collective_on_another_stream_blocks_only_where_the_compute_stream_waits_for_it(tmp_path):
    rank = GpuRank(tmp_path)
    rank.all_reduce(0)
    for _ in range(3):
        rank.gpu.current = "gather"
        rank.all_reduce(0.5)
        rank.gpu.current = "compute"
        rank.gpu.kernel(0.4)
        rank.recorder.device.time_block(Kind.BEGIN, "compute")
        rank.gpu.kernel(0.1)
        rank.recorder.device.time_block(Kind.END, "compute")
        rank.step()
    assert rank.report().steps[-1].blocked == pytest.approx(0.1)


def test_steps_with_many_operations_are_sampled_whole_and_events_are_reused(tmp_path):
    rank = GpuRank(tmp_path)
    for _ in range(14):
        for _ in range(150):
            rank.all_reduce(0.001)
            rank.gpu.run()
        rank.step()
    steps = rank.report().steps
    assert [step.number for step in steps] == [3, 6, 11, 14]
    assert [step.blocked for step in steps] == pytest.approx([0.15] * 4)
    assert rank.gpu.calls["new"] < 150 < 4000 < rank.gpu.calls["record"]


def test_work_is_not_kept_alive_because_it_holds_device_memory(tmp_path):
    rank, freed = GpuRank(tmp_path), []
    work = type("Work", (), {"__del__": lambda self: freed.append(True)})()
    rank.recorder.returned(rank.issue(), work, False, [])
    del work
    rank.step()
    assert freed == [True]


def test_no_event_is_recorded_or_queried_while_any_thread_captures_a_graph(tmp_path):
    rank = GpuRank(tmp_path)
    rank.all_reduce(0.1)
    before = rank.gpu.calls.copy()
    cuda._begin_capture(lambda: None)()
    try:
        rank.all_reduce(0.1)
        rank.step()
        rank.recorder.device.harvest_from_side_thread()
    finally:
        cuda._end_capture(lambda: None)()
    assert rank.gpu.calls == before
    assert list(rank.report().frontier.reached.values()) == [1]


def verdict(ranks, after_seconds):
    job = JobState("job", len(ranks))
    for rank in ranks:
        job.update(rank.report(after_seconds), 0.0)
    return find_stop(job, 0.0, Thresholds())


@pytest.mark.parametrize("culprit", [0, 2])
def test_hung_gpu_is_named_although_its_host_has_queued_as_much_as_its_peers(tmp_path, culprit):
    ranks = [GpuRank(tmp_path, number) for number in range(3)]
    for number, rank in enumerate(ranks):
        for step in range(6):
            rank.gpu.kernel(None if (number, step) == (culprit, 3) else 0.1)
            rank.all_reduce(None if step == 3 else 0.1)
            rank.step()
    assert verdict(ranks, 4) is None, "one long kernel looks the same"
    finding = verdict(ranks, 11)
    assert (finding.severity, finding.ranks, finding.cause) == ("page", {culprit}, "unknown")
    assert "GPU that does not advance" in finding.headline


def test_start_up_lasts_until_the_gpu_has_run_the_first_step_and_learns_its_pauses(tmp_path):
    rank = GpuRank(tmp_path, world=1)
    rank.gpu.kernel(None)
    rank.all_reduce(0.1)
    rank.step()
    assert rank.report().activity.starting_up
    rank.gpu.queues["compute"][0] = 30.0
    rank.gpu.run()
    rank.recorder.device.harvest_from_side_thread()
    for run in rank.reader.read_records(0.0):
        rank.reduction.add(record._replace(time=record.time + 30) for record in run)
    activity = rank.report(30).activity
    assert not activity.starting_up
    assert activity.start_up_gap >= 30


def test_coalesced_batch_is_one_wait_on_whichever_peer_is_absent(tmp_path):
    ranks = [GpuRank(tmp_path, number) for number in range(3)]
    lanes = [["to1", "from2"], ["from0"], []]
    for rank, own in zip(ranks, lanes, strict=True):
        rank.all_reduce(0.1)
        rank.step()
        rank.recorder.begin_batch()
        for lane in own:
            rank.recorder.returned(rank.issue("send" if lane.startswith("to") else "recv", lane), None, False, None)
        rank.recorder.end_batch(work := Work())
        if own:
            rank.wait(work, None)
    assert len(ranks[0].report(5).frontier.wait.operations) == 2
    assert verdict(ranks, 11).ranks == {2}

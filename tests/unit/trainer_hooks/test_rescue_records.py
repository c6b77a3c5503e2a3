"""What a rank records at a boundary is what a regular checkpoint would hold."""

import itertools
import os
import pickle
import random
import subprocess
import sys
from types import SimpleNamespace

import numpy
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from stallwatch.rescue.boundary_file import BoundaryFileWriter, boundary_files
from stallwatch.trainer_hooks.checkpoints import tensors
from stallwatch.trainer_hooks.checkpoints.contents import CheckpointContents
from stallwatch.trainer_hooks.rescue import NoRescue, training_hooks
from stallwatch.trainer_hooks.rescue.boundaries import BoundaryRecorder
from stallwatch.trainer_hooks.rescue.failures import role_after
from stallwatch.trainer_hooks.rescue.proven_copy import take_copy
from stallwatch.trainer_hooks.rescue.random_parts import RandomParts
from stallwatch.trainer_hooks.rescue.records import BoundaryRecord
from stallwatch.trainer_hooks.rescue.target import RescuedState
from stallwatch.trainer_hooks.rescue.training_hooks import TrainingHooks


class WithExtra(nn.Linear):
    calls = 0

    def forward(self, inputs):
        self.calls += 1
        return super().forward(inputs)

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


class Job:
    def __init__(self, folder, model=None, **objects):
        self.model = model or nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), WithExtra(4, 4))
        self.optimizer, self.done, self.reasons = torch.optim.Adam(self.model.parameters()), 0, []
        self.contents = CheckpointContents({"model": self.model, "optimizer": self.optimizer, **objects})
        self.file = BoundaryFileWriter(folder, "0" * 16, 0, 1, folder)
        self.hooks = TrainingHooks(BoundaryRecorder(self.contents, self.file), self.reasons.append, lambda error: None)

    def backward(self):
        self.optimizer.zero_grad()
        self.model(torch.randn(3, 4)).square().sum().backward()

    def train(self, steps=3):
        for _ in range(steps):
            self.optimizer.step(self.backward)
            self.done += 1
            self.hooks.at_boundary(self.done, 1.0)

    def rescued(self):
        copy = take_copy(self.hooks.recorder, self.file, 0.0)
        (record,) = [BoundaryRecord.of(item) for item in self.file.records() if item[:2] == (copy.step, False)]
        (rank,) = RescuedState(copy, {0: record}, 1, "").ranks()
        return copy.layout.with_buffers(copy.state, rank.buffers), rank.own


@pytest.fixture
def make_job(tmp_path):
    yield lambda *arguments, **objects: Job(tmp_path, *arguments, **objects)
    TrainingHooks.current = None


def as_lists(state):
    return {name: tensor.tolist() for name, tensor in tensors.tensors_in(state)}


def test_names_and_values_are_those_of_a_regular_save_although_the_next_step_has_begun(make_job):
    tied = nn.Linear(4, 4)
    job = make_job(nn.Sequential(tied, checkpoint_wrapper(nn.BatchNorm1d(4)), WithExtra(4, 4), tied))
    job.train()
    regular, random_state = job.contents.snapshot(0)[0], torch.get_rng_state()
    found = []
    job.optimizer.step(lambda: (job.backward(), found.append(job.rescued())))
    shared, own = found[0]
    assert as_lists(shared) == as_lists(regular.shared)
    assert own["extras"] == {"model": {"2._extra_state": {"calls": 3}}}
    assert torch.equal(own["random"]["torch"], random_state)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda job: job.optimizer.step(), "it had begun an optimizer step"),
        (lambda job: job.model[1].weight.detach().add_(1), "changed outside"),
        (lambda job: setattr(job.model[0].weight, "data", torch.zeros(4, 4)), "changed outside"),
        (lambda job: job.optimizer.state[job.model[0].weight]["exp_avg"].zero_(), "changed outside"),
        (lambda job: job.optimizer.state.clear(), "changed outside"),
        (lambda job: job.model.append(nn.Linear(4, 4)), "were replaced"),
    ],
)
def test_state_that_has_left_its_boundary_is_refused(make_job, change, reason):
    job = make_job()
    job.train()
    change(job)
    with pytest.raises(NoRescue, match=reason):
        job.rescued()


class Codebook(nn.Module):
    def __init__(self, requires_grad, begins_at):
        super().__init__()
        self.codes, self.calls, self.begins_at = nn.Parameter(torch.zeros(400), requires_grad), 0, begins_at

    def forward(self, inputs):
        self.calls += 1
        self.codes.data[3] += self.calls >= self.begins_at
        return inputs


@pytest.mark.parametrize(("requires_grad", "begins_at"), [(False, 1), (True, 1), (False, 7)])
def test_parameter_that_the_forward_pass_changes_unseen_is_refused(make_job, requires_grad, begins_at):
    job = make_job(nn.Sequential(nn.Linear(4, 4), Codebook(requires_grad, begins_at), nn.Linear(4, 4)))
    job.train(6)
    job.backward()
    with pytest.raises(NoRescue, match=r"model\.1\.codes changes"):
        job.rescued()


def test_step_that_leaves_its_gradients_to_the_next_is_no_boundary(make_job):
    job, pending = make_job(), []
    for step in range(1, 15):
        job.backward()
        if step % 4 == 0:
            job.optimizer.step()
        job.hooks.at_boundary(step, 1.0)
        pending.append(job.hooks.recorder.has_pending_gradients)
    assert pending[3:] == [step % 4 != 0 for step in range(4, 15)]
    assert job.rescued()[1]["extras"] == {"model": {"2._extra_state": {"calls": 12}}}


def test_updates_that_cannot_be_seen_are_refused(make_job):
    job = make_job()
    for step in range(1, 4):
        job.model[1].bias.data.add_(1)
        job.hooks.at_boundary(step, 1.0)
    with pytest.raises(NoRescue, match="where that cannot be seen"):
        job.rescued()


class Holder:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def test_large_tensor_of_an_object_is_copied_only_in_the_rescue(make_job):
    job = make_job(average=Holder(torch.arange(1e6)))
    job.train()
    assert max(len(record.host_bytes) for record in job.file.records()) < 50_000
    assert torch.equal(job.rescued()[1]["objects"]["average"]["value"], torch.arange(1e6))


@pytest.mark.parametrize(
    ("value", "reason"),
    [(bytes(5 << 20), "over 4 MiB"), (lambda: 0, "pickle"), (torch.eye(2).to_sparse(), "sparse")],
    ids=["large", "unpicklable", "sparse"],
)
def test_state_that_cannot_be_recorded_turns_the_rescue_off_and_training_goes_on(make_job, value, reason):
    job = make_job(other=Holder(value))
    job.train(1)
    assert (TrainingHooks.current, len(job.reasons)) == (None, 1)
    assert reason in job.reasons[0]
    job.backward()


@pytest.mark.parametrize(
    ("cpu_seconds", "steps", "is_off"),
    [(0.05, 20, True), (0.0, 50, False), (0.0, 80, True)],
    ids=["costly", "on a host that is busy for a while", "always slow"],
)
def test_rescue_is_turned_off_only_if_its_records_keep_taking_long(make_job, monkeypatch, cpu_seconds, steps, is_off):
    wall, cpu = itertools.count(0.0, 0.05), itertools.count(0.0, cpu_seconds)
    monkeypatch.setattr(training_hooks, "time", SimpleNamespace(perf_counter=wall.__next__, thread_time=cpu.__next__))
    job = make_job()
    job.train(steps)
    assert set(job.reasons) == (
        {"recording its objects and buffers would add 100 ms to each step"} if is_off else set()
    )


def test_generators_are_recorded_after_any_draw():
    draws = [lambda: None, random.random, lambda: random.gauss(0, 1), numpy.random.rand, numpy.random.randn]
    parts, dice = RandomParts(), random.Random(0)
    for _ in range(300):
        dice.choice([*draws, lambda: numpy.random.seed(1)])()
        found = {name: pickle.loads(part) for name, part in parts.pack().items()}
        assert found["python"] == random.getstate()
        assert all(map(numpy.array_equal, found["numpy"], numpy.random.get_state()))


def test_record_that_was_cut_short_is_not_read(tmp_path):
    file = BoundaryFileWriter(tmp_path, "0" * 16, 0, 2, tmp_path)
    for slot in range(2):
        file.write_host_part(slot, slot, False, b"host")
        file.write_gpu_part(slot, b"gpu")
    os.truncate(file.path, file.path.stat().st_size - 1)
    assert [tuple(record) for record in file.records()] == [(0, False, b"host", b"gpu"), (1, False, b"host", None)]
    file.write_host_part(0, 2, False, b"next")
    os.truncate(file.path, file.path.stat().st_size - 12)
    assert [tuple(record) for record in file.records()] == [(2, False, b"next", None)]


def test_links_and_foreign_files_are_not_taken_for_a_ranks(tmp_path):
    (tmp_path / "other").mkdir()
    file = BoundaryFileWriter(tmp_path / "other", "0" * 16, 0, 2, tmp_path)
    (tmp_path / file.path.name).symlink_to(file.path)
    (tmp_path / "stallwatch-1-1.boundaries").write_text("no header")
    os.mkfifo(tmp_path / "stallwatch-1-2.boundaries")
    assert list(boundary_files(tmp_path)) == []


@pytest.mark.parametrize(
    ("error", "role"),
    [
        ("RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:1", "survivor"),
        ("RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 1ms for recv", "survivor"),
        ("DistBackendError: NCCL communicator was aborted on rank 1.", "survivor"),
        ("ConnectionResetError: [Errno 104] Connection reset by peer", "suspect"),
        ("AcceleratorError: CUDA error: uncorrectable ECC error encountered", "faulty"),
        ("SystemExit: 1", "suspect"),
        ("SystemExit: 75", None),
        ("KeyboardInterrupt: ", None),
    ],
)
def test_role_after_an_error(error, role):
    assert role_after(error) == role


def test_garbage_collection_while_a_packed_object_is_freed_does_not_crash():
    """Freeing a tensor lets other threads run, and one of them may collect."""
    script = """
import gc
from stallwatch.trainer_hooks.rescue.packing import StatePacker
class Collects:
    def __del__(self):
        gc.collect()
gc.freeze()
packer = StatePacker()
for _ in range(20):
    packer.pack([[Collects(), [number]] for number in range(20)])
"""
    done = subprocess.run([sys.executable, "-c", script], env=os.environ | {"PYTHONMALLOC": "debug"})
    assert done.returncode == 0

"""The command back end, a detector that is killed at every step, and the demo."""

import json
import signal
import socket
import sys

import pytest

from stallwatch.config.settings import Settings
from stallwatch.detector.remediation.backends import BackendError, make_backend
from tests.support import mounts
from tests.support.actions import action_on
from tests.support.rigs import SHORT_LIMITS, served, wait_for
from tests.support.saving_job import SavingJob, audit, logged
from tests.support.site_command import SCRIPT, calls


@pytest.fixture
def program(bench):
    (bench.folder / "calls").touch()
    return [sys.executable, "-c", SCRIPT, str(bench.folder)]


class Story:
    def __init__(self, bench, program, node):
        self.bench, self.node, self.job = bench, node, SavingJob(bench.folder / "job")
        rules = {"COMMAND": json.dumps(program), "RETRY_SECONDS": "0.2"}
        self.variables = SHORT_LIMITS | {f"STALLWATCH_REMEDIATION__{name}": value for name, value in rules.items()}
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.address, self.detector = f"127.0.0.1:{free.getsockname()[1]}", None
        self.restart_detector()
        self.run = self.launch(node)
        self.job.go_on(30, lambda: self.run.err)

    def launch(self, node):
        return self.bench.run(*self.job.command(ranks=2), flags=("--detector", self.detector.url), env=node.environment)

    def restart_detector(self):
        if self.detector:
            self.detector.popen.send_signal(signal.SIGKILL)
            self.detector.wait()
        flags = ("--mode", "auto", "--backend", "command")
        self.detector = self.bench.detector(self.address, env=self.variables, flags=flags)


@pytest.mark.alone
def test_detector_that_is_killed_at_every_step_finishes_the_action_once(bench, program, make_node):
    story = Story(bench, program, make_node(ports=0))
    blocks = [bench.folder / "block-cordon", story.job.folder / "block-save", bench.folder / "block-restart"]
    for block in blocks:
        block.touch()
    story.job.overheat(story.node, 1)
    arrivals = (lambda: calls(bench), (story.job.folder / "saving").exists, lambda: len(calls(bench)) == 2)
    for block, has_arrived in zip(blocks, arrivals, strict=True):
        wait_for(has_arrived, lambda: "\n".join(entry.text for entry in audit(bench)))
        story.restart_detector()
        block.unlink()
    assert story.run.wait() == 75
    story.restart_detector()
    story.launch(make_node("spare", ports=0))
    logged(bench, "The job runs again, on spare.")
    story.restart_detector()
    logged(bench, "Step time has recovered")
    assert calls(bench) == [["cordon", "node-0", "thermal"], ["restart", "node-0", "thermal"]]
    assert (story.job.has_lost_no_step(), len(story.job.checkpoints())) == (True, 1)


@pytest.mark.thorough
@pytest.mark.guard
def test_scheduler_that_refuses_is_asked_again_and_then_pages_while_the_job_goes_on(bench, program, make_node):
    story = Story(bench, program, make_node(ports=0))
    (bench.folder / "refuse-restart").touch()
    story.job.overheat(story.node, 1)
    failure = logged(bench, "(3 tries)")
    assert "ended with status 1: the scheduler is in maintenance" in failure.text
    story.job.go_on()
    (incident,) = served(story.detector)
    assert (incident["severity"], incident["status"], "eviction failed" in incident["summary"]) == (
        "page",
        "open",
        True,
    )

    dismiss = ("dismiss", incident["id"], "--reason", "a sensor", "--force", "--detector", story.detector.url)
    dismissed = bench.stallwatch(*dismiss, env={"STALLWATCH_TOKEN_FILE": str(bench.state / "operator.token")})
    assert dismissed.wait() == 0, dismissed.err
    assert [call[0] for call in calls(bench)] == ["cordon", "restart", "restart", "restart", "release"]
    assert [(item["status"], item["action"]) for item in served(story.detector)] == [("resolved", "none")]


def test_names_reach_the_program_as_they_are_and_a_stuck_one_is_ended(bench, program):
    backend = make_backend(Settings(backend="command", state_dir=bench.folder, remediation={"command": program}))
    name = "--help; touch $HOME `x` '\n"
    backend.cordon(action_on(name))
    assert calls(bench) == [["cordon", name, "thermal"]]
    rules = {"command": ["sh", "-c", "sleep 600"], "command_seconds": 0.2}
    with pytest.raises(BackendError, match=r"did not end within 0\.2 s"):
        make_backend(Settings(backend="command", state_dir=bench.folder, remediation=rules)).release(
            action_on("n"), "n"
        )


@pytest.mark.thorough
def test_demo_tells_the_whole_story(bench):
    demo = bench.stallwatch("demo", "evict")
    assert demo.wait() == 0, demo.err
    for words in ("is overheating (stand-in) | evicted", "on node-a and spare", "Step time has recovered"):
        assert words in demo.out


def test_step_is_taken_once_although_the_disk_is_full(bench, program):
    with mounts.own_mounts():
        mounts.empty(bench.state, "4k")
        (bench.state / "filler").write_bytes(bytes(4096))
        backend = make_backend(Settings(backend="command", state_dir=bench.state, remediation={"command": program}))
        for _ in range(2):
            backend.cordon(action_on("n1"))
    assert [call[:2] for call in calls(bench)] == [["cordon", "n1"]]

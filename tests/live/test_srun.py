"""`srun stallwatch run -- python ...` on real Slurm, as an ordinary user with no service."""

import contextlib
import json
import shutil
import ssl
import sys
import tempfile
import time
from pathlib import Path

import httpx
import pytest

from stallwatch.launcher.discovery import Address, DiscoveryFile
from stallwatch.launcher.task import Task
from tests.support import mounts
from tests.support.rigs import JOBS, SHORT_LIMITS, STALLWATCH, Bench, alarms, gist, need, wait_for, without_load_notes
from tests.support.schedulers import Slurm

AS_RANK = "RANK=$SLURM_PROCID WORLD_SIZE=4 MASTER_ADDR=127.0.0.1 MASTER_PORT=29500"


class User(Bench):
    def srun(self, script, *flags, before="", shape=("--nodes=2", "--ntasks-per-node=2")):
        """Two tasks on each of two nodes."""
        become = [need("setpriv"), "--reuid=nobody", "--regid=nogroup", "--clear-groups"]
        watch = [STALLWATCH, "run", "--report", self.folder / "report.json", *flags, "--", "sh", "-c", script]
        task = ["sh", "-c", f'{before}\nexec "$@"', "sh", *watch]
        variables = SHORT_LIMITS | self.slurm.variables
        return self.start(*become, "srun", "--label", *shape, *task, env=variables)

    def ranks(self, script, scenario, flags="", place=AS_RANK):
        return f"{place} exec {sys.executable} {JOBS / script} {scenario} {self.folder} {flags}"

    def incidents(self):
        return without_load_notes(json.loads((self.folder / "report.json").read_text())["incidents"])


@pytest.fixture
def user():
    with contextlib.ExitStack() as stack:
        stack.enter_context(mounts.own_mounts())
        mounts.let_anyone_run_this_python()
        user = User(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        for path in (user.folder, user.rings):
            shutil.chown(path, "nobody")
        user.slurm = Slurm(stack)
        stack.callback(user.close)
        yield user


def test_heterogeneous_step_has_one_detector_which_speaks_only_tls(user):
    shape = ("--nodes=1", "--ntasks=2", ":", "--nodes=1", "--ntasks=2")
    job = user.srun(user.ranks("healthy.py", "steady", "--steps=50000"), shape=shape)
    job.find("(watching 4 ranks)")
    (meeting,) = user.folder.glob("home/stallwatch/runs/*.json")
    address = json.loads(meeting.read_text())
    url, pinned = (
        address["url"].split(",")[0],
        ssl.create_default_context(cafile=meeting.with_name(address["certificate"])),
    )
    assert httpx.get(f"{url}/healthz", verify=pinned, trust_env=False).is_success
    for other in (url, url.replace("https", "http")):
        with pytest.raises(httpx.TransportError):
            httpx.get(f"{other}/healthz", trust_env=False)
    assert {path.stat().st_mode & 0o777 for path in meeting.parent.iterdir()} == {0o600}


@pytest.mark.alone  # beside others, its rendezvous can outlast the shortened limit, which is rightly noted
def test_hang_has_one_verdict_and_every_task_stops(user):
    job = user.srun(user.ranks("hangs.py", "stopped", "--culprit=3"), "--on-hang=stop")
    assert job.wait() == 124, job.err
    incidents = user.incidents()
    assert [(*gist(item), item["status"]) for item in incidents] == [
        ("hang", "process_stopped", "page", [3], "resolved")
    ], job.err
    (incident,) = incidents
    assert (incident["culprits"][0]["node"], incident["labels"]["user"]) == ("n2", "nobody")
    told = [line for line in job.err.splitlines() if "stallwatch:" in line or "HANG" in line]
    assert {line[:2] for line in told} == {"0:"}, told
    assert (job.err.count("in full: stallwatch incidents"), "warning" in "".join(told)) == (1, False)
    assert [*user.rings.iterdir(), *user.folder.glob("home/stallwatch/runs/*")] == []


@pytest.mark.thorough
def test_crash_on_the_other_node_is_named_although_the_first_task_fails_too(user):
    job = user.srun(user.ranks("crashes.py", "killed", "--culprit=2"))
    assert job.wait() != 0
    assert [gist(item) for item in user.incidents()] == [("crash", "process_died", "ticket", [2])], job.err


@pytest.mark.thorough
def test_of_tasks_with_jobs_of_their_own_only_the_hung_one_is_stopped_after_the_first_has_ended(user):
    scripts = [user.ranks("healthy.py", "steady", f"--ranks=2 --steps={steps}", "") for steps in (150, 800)]
    hung = user.ranks("hangs.py", "stopped", "--ranks=2 --fault-step=400 --steps=500", "")
    choice = f"case $SLURM_PROCID in 0) {scripts[0]};; 2) {hung};; 3) {scripts[1]};; esac"
    own_folders = choice.replace(str(user.folder), "$(mktemp -d -p $PWD)")
    job = user.srun(f"export STALLWATCH_JOB=task-$SLURM_PROCID; {own_folders}", "--on-hang=stop")
    assert job.wait() == 124, job.err
    assert [(item["job"], item["kind"]) for item in user.incidents() if item["severity"] != "info"] == [
        ("task-2", "hang")
    ]
    assert [line for line in job.err.splitlines() if "Exited" in line] == [
        "srun: error: n2: task 2: Exited with exit code 124"
    ]


@pytest.mark.thorough
@pytest.mark.guard
def test_node_that_does_not_share_the_state_directory_is_a_blind_spot_and_trains_on(user):
    script = user.ranks("healthy.py", "steady", "--steps=100000")
    job = user.srun(script, before="export XDG_STATE_HOME=$PWD/$SLURMD_NODENAME")
    wait_for(lambda: "n2 is not watched" in job.err and "only 2 of the 4 ranks" in job.err, lambda: job.err)
    wait_for(lambda: user.incidents() == [], user.incidents)  # a note about a slow start may still be open
    assert (job.err.count("n2 is not watched"), job.popen.poll()) == (1, None)


@pytest.mark.thorough
@pytest.mark.guard
def test_job_that_slurm_suspends_with_its_exporters_and_detector_goes_on(user):
    job = user.srun(user.ranks("healthy.py", "steady", "--steps=300"), "--on-hang=stop")
    job.find("(watching 4 ranks)")
    user.slurm.call("scontrol", "suspend", "1")
    resume_at = time.monotonic() + 15  # the fault itself: longer than every limit
    wait_for(lambda: time.monotonic() > resume_at and user.slurm.job("1", "State") == ["SUSPENDED"], "the pause")
    user.slurm.call("scontrol", "resume", "1")
    assert (job.wait(), alarms(user.incidents())) == (0, []), job.err


def test_tasks_of_one_step_agree_and_no_other_step_does():
    def task(**changes):
        given = {
            "JOB_ID": 7,
            "STEP_ID": 0,
            "PROCID": 0,
            "NODEID": 0,
            "STEP_NUM_TASKS": 4,
            "STEP_NUM_NODES": 2,
        } | changes
        return Task.of({f"SLURM_{name}": str(value) for name, value in given.items()})

    first, beside, away = task(), task(PROCID=1), task(PROCID=2, NODEID=1)
    assert first.run_id == away.run_id
    assert first.exporter == beside.exporter != away.exporter
    assert [item.is_first for item in (first, beside, away)] == [True, False, False]
    assert len({item.run_id for item in (first, task(JOB_ID=8), task(STEP_ID=1), task(RESTART_COUNT=1))}) == 4
    assert task(GPUS_PER_TASK=1).exporter != task(GPUS_PER_TASK=1, PROCID=1).exporter
    assert [item.is_alone for item in (first, task(STEP_NUM_TASKS=1), task(STEP_NUM_TASKS=""))] == [False, True, True]


def test_only_its_user_can_read_where_the_detector_is_and_a_damaged_note_is_none(tmp_path):
    meeting = DiscoveryFile(tmp_path, "run-1")
    assert meeting.find() is None
    meeting.publish(address := Address("http://10.0.0.1:1", "sesame"))
    assert (meeting.find(), meeting.path.stat().st_mode & 0o077) == (address, 0)
    meeting.path.write_text('{"url"')
    assert meeting.find() is None

"""`stallwatch run` as a wrapper: what passes through, what is left behind, and what it survives."""

import fcntl
import os
import pty
import signal
import socket
import sys
import time

import psutil
import pytest

from tests.support.receivers import SECRET
from tests.support.rigs import (
    SHORT_LIMITS,
    STALLWATCH,
    TORCHRUN,
    free_port,
    gist,
    need,
    private_network,
    scraped,
    wait_for,
    without_load_notes,
)


def assert_nothing_left(bench, processes):
    assert processes
    _, alive = psutil.wait_procs(processes, timeout=1)
    assert [p.cmdline() for p in alive if p.status() != psutil.STATUS_ZOMBIE] == []
    assert list(bench.rings.iterdir()) == []


def test_output_input_arguments_and_status_pass_through(bench):
    (bench.folder / "input").write_text("typed\n")
    program = "import sys; print(input(), sys.argv[1:]); print('own', file=sys.stderr); sys.exit(7)"
    with (bench.folder / "input").open() as typed:
        run = bench.run(sys.executable, "-c", program, "--help", "--", "--report", "a b", "", stdin=typed)
    assert run.wait() == 7
    assert run.out == "typed ['--help', '--', '--report', 'a b', '']\n"
    own, ours = run.err.splitlines()
    assert own == "own"
    assert "torch.distributed" in ours
    assert (run.incidents(), list(bench.rings.iterdir())) == ([], [])


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["run", "--", "no-such-program"], 127, "no-such-program: command not found"),
        (["run", "--", __file__], 126, "did you mean `python"),
        (["run"], 2, "no command to run"),
        (["run", "--report", "missing/report.json", "--", "true"], 2, "cannot write the report"),
        (["run", "--state-dir", "/dev/null/state", "--", "true"], 2, "cannot keep incidents"),
        (["run", "--detector", "localhost", "--", "true"], 2, "give a URL"),
        (["detector", "--listen", "8747x"], 2, "give HOST:PORT"),
        (["incidents", "--state-dir", "missing"], 2, "is not a directory"),
        (["incidents"], 0, "no job has been watched"),
        (["demo", "nonsense"], 2, "choose from thermal"),
    ],
)
def test_bad_invocation_gets_one_clear_line(bench, arguments, status, said):
    process = bench.stallwatch(*arguments)
    (line,) = process.err.splitlines()
    assert process.popen.returncode == status
    assert said in line
    assert list(bench.rings.iterdir()) == []


def test_signals_reach_the_job_and_its_death_by_one_is_reported_as_shells_do(bench):
    program = """import signal, sys, time
signal.signal(signal.SIGUSR1, lambda *_: print("got USR1", file=sys.stderr))
print("ready", file=sys.stderr)
time.sleep(600)"""
    run = bench.run(sys.executable, "-c", program)
    run.find("(ready)")
    run.popen.send_signal(signal.SIGUSR1)
    run.find("(got USR1)")
    run.popen.terminate()
    assert run.wait() == 128 + signal.SIGTERM


def test_jobs_own_sitecustomize_still_runs_and_modules_in_its_folder_do_not_shadow_ours(bench):
    (bench.folder / "site").mkdir()
    (bench.folder / "site/sitecustomize.py").write_text("import builtins; builtins.greeting = 'hello'")
    (bench.folder / "httpx.py").write_text("raise SystemExit('shadowed')")
    job = ["sh", "-c", f'{sys.executable} -c "print(greeting)" && exec "$@"', "sh", *bench.job("healthy.py", "steady")]
    run = bench.run(*job, env={"PYTHONPATH": str(bench.folder / "site")})
    assert (run.wait(), run.out) == (0, "hello\n")
    assert "warning" not in run.err


@pytest.mark.parametrize(("script", "scenario"), [("healthy.py", "steady"), ("hangs.py", "stopped")])
@pytest.mark.thorough(but=("hangs.py",))
def test_ctrl_c_at_a_terminal_leaves_no_process_no_ring_and_no_crash(bench, script, scenario):
    terminal, device = pty.openpty()
    job = bench.job(script, scenario, [*TORCHRUN, "--nproc-per-node=2"], steps=5000)
    # A shell's background jobs ignore SIGINT, and the tests may be one.
    prefix = ["env", "--default-signal=INT", *private_network(), "setsid", "--ctty"]
    run = bench.run(*job, prefix=prefix, stdin=device, start_new_session=False)
    run.incident(severity="page") if scenario == "stopped" else run.find("(watching)")
    processes = run.descendants()
    os.write(terminal, b"\x03")
    assert run.wait(25) not in (0, 124)
    assert_nothing_left(bench, processes)
    kinds = [item["kind"] for item in without_load_notes(run.incidents())]
    assert kinds == (["hang"] if scenario == "stopped" else [])
    os.close(terminal)
    os.close(device)


def is_running(pid):
    return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


@pytest.fixture
def uploads(bench):
    """Returns the pids in the file `uploads`. They are ended after the test."""

    def pids():
        return list(map(int, (bench.folder / "uploads").read_text().split()))

    yield pids
    for pid in filter(is_running, pids()):
        os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize("status", [0, 3])
@pytest.mark.parametrize("detach", ["nohup setsid", ""])
def test_what_the_job_leaves_running_goes_on(bench, uploads, detach, status):
    run = bench.run("sh", "-c", f"{detach} sleep 600 & echo $! >>uploads; exit {status}")
    assert run.wait(20) == status
    assert list(map(is_running, uploads())) == [True]


def test_restart_ends_ranks_launchers_and_their_helpers_but_not_what_was_detached(bench, uploads):
    script = 'for way in nohup setsid env; do $way sleep 600 & echo $! >>uploads; done; "$@"; exit'
    job = bench.job("hangs.py", "stopped", [*TORCHRUN, "--nproc-per-node=2"])
    flags = ("--on-hang", "restart", "--max-restarts", "0")
    run = bench.run("sh", "-c", script, "sh", *job, flags=flags, prefix=["env", "--default-signal", *private_network()])
    run.find("(watching)")
    others = [process for process in run.descendants() if process.pid not in uploads()]
    assert run.wait() == 124
    assert list(map(is_running, uploads())) == [True, True, False]
    assert_nothing_left(bench, others)


def test_ranks_that_lose_their_launcher_are_ended(bench):
    job = bench.job("healthy.py", "steady", [*TORCHRUN, "--nproc-per-node=2"], steps=50000)
    run = bench.run(*job, prefix=private_network())
    run.find("(watching)")
    processes = run.descendants()
    next(process for process in processes if "torch.distributed.run" in process.cmdline()).kill()
    assert run.wait() == 128 + signal.SIGKILL
    assert_nothing_left(bench, processes)


def test_user_with_no_home_gets_a_verdict_and_is_told_where_it_is(bench):
    nobody = ["env", "-u", "HOME", "-u", "XDG_STATE_HOME", need("unshare"), "--user", "--map-user=54321"]
    command = [STALLWATCH, "run", "--", *bench.job("hangs.py", "stopped")]
    variables = SHORT_LIMITS | {"TMPDIR": str(bench.folder), "STALLWATCH_ON_HANG": "stop"}
    run = bench.start(*nobody, *command, env=variables)
    assert run.wait() == 124, run.err
    records = run.find(r"no home directory; this job's records go to (\S+)")
    assert "is stopped" in bench.stallwatch("incidents", "--state-dir", records).out


@pytest.mark.parametrize("trouble", ["read-only state", "port in use", "no working directory", "no stderr", "own bug"])
def test_own_trouble_does_not_keep_the_job_from_starting(bench, trouble):
    bug = "import stallwatch.launcher.supervisor as w; w.DirectiveRunner=None; from stallwatch.cli import main; main()"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        start = {
            "read-only state": ["env", "STALLWATCH_STATE_DIR=/sys/stallwatch", STALLWATCH],
            "port in use": ["env", f"STALLWATCH_EXPORTER_LISTEN=127.0.0.1:{taken.getsockname()[1]}", STALLWATCH],
            "no working directory": ["sh", "-c", 'mkdir gone; cd gone; rmdir ../gone; exec "$@"', "sh", STALLWATCH],
            "no stderr": ["sh", "-c", 'exec "$@" 2>&-', "sh", STALLWATCH],
            "own bug": [sys.executable, "-c", bug],
        }[trouble]
        run = bench.start(*start, "run", "--", "sh", "-c", "exit 5", env={"TMPDIR": str(bench.folder)})
        assert (run.wait(), "Traceback" in run.err) == (5, False), run.err


def test_output_that_nobody_reads_holds_up_no_page_and_no_stop(bench, make_receiver):
    receiver, (reading, writing) = make_receiver(), os.pipe()
    os.write(writing, b"x" * fcntl.fcntl(writing, fcntl.F_GETPIPE_SZ))
    # Only Stallwatch writes to the full pipe. A second route fails, so that the detector has something to log.
    prefix = ["sh", "-c", f'exec "$@" 2>/proc/{os.getpid()}/fd/{writing}', "sh"]
    job = ["sh", "-c", 'exec "$@" 2>&1', "sh", *bench.job("hangs.py", "stopped")]
    routes = {"STALLWATCH_ROUTES__BROKEN__URL": f"http://127.0.0.1:{free_port()}", "STALLWATCH_WEBHOOK_SECRET": SECRET}
    run = bench.run(
        *job, prefix=prefix, flags=("--on-hang", "stop", "--webhook", receiver.url), env=SHORT_LIMITS | routes
    )
    assert run.wait(60) == 124
    assert gist(run.only_incident()) == ("hang", "process_stopped", "page", [1])
    assert receiver.events()[-1] == "resolved"
    os.close(reading)
    os.close(writing)


def test_killing_run_itself_spares_the_job_and_takes_the_helpers_and_rings_away(bench):
    run = bench.run(*bench.job("healthy.py", "steady", steps=5000))
    run.find("(watching)")
    helpers = [run.helper("exporter"), run.helper("detector")]
    job = [process for process in run.descendants() if process not in helpers]
    try:
        run.popen.kill()
        wait_for(lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in helpers), "the helpers")
        assert all(process.is_running() for process in job)
        assert list(bench.rings.iterdir()) == []
    finally:
        for process in job:
            process.kill()


@pytest.mark.parametrize("helper", ["detector", "exporter"])
@pytest.mark.thorough(but=("detector",))
@pytest.mark.guard
def test_killed_helper_is_restarted_with_one_warning_and_the_hang_stays_one_incident(bench, helper):
    run = bench.run(*bench.job("hangs.py", "lock"), env=SHORT_LIMITS | {"STALLWATCH_THRESHOLDS__QUIET_SECONDS": "20"})
    first = run.incident(severity="info", kind="hang")
    wait_for(lambda: first["id"] in bench.stallwatch("incidents", "--state-dir", bench.state).out, "the store")
    run.helper(helper).kill()
    assert run.incident(severity="page")["id"] == first["id"]
    assert gist(run.only_incident()) == ("hang", "user_code", "page", [1])
    assert run.err.count("warning") == 1


def test_fault_of_run_itself_costs_one_warning_and_the_job_keeps_its_status(bench):
    bug = "from stallwatch.launcher.sidecars import Sidecars; Sidecars.poll = lambda self: 1 / 0"
    job = ("sh", "-c", "until [ -e go ]; do sleep 0.05; done; exit 7")
    program = f"{bug}; from stallwatch.cli import main; main()"
    run = bench.start(sys.executable, "-c", program, "run", "--state-dir", bench.state, "--", *job)
    run.find(r"(watching has failed, and the job goes on \(ZeroDivisionError)")
    (bench.folder / "go").touch()
    assert run.wait() == 7, run.err
    assert "Traceback" not in run.err
    assert "no incident" not in run.err


def test_job_runs_to_its_end_with_one_warning_when_the_detector_is_dead(bench):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        flags = ("--detector", f"http://127.0.0.1:{unused.getsockname()[1]}")
        run = bench.run(*bench.job("healthy.py", "steady", steps=60), flags=flags)
        assert run.wait() == 0
    (line,) = run.err.splitlines()
    assert "warning: no answer from the detector" in line


def test_job_runs_when_there_is_no_room_for_rings(bench):
    run = bench.run("sh", "-c", "exit 5", env={"STALLWATCH_RING_DIR": "/dev/null/rings"})
    assert run.wait() == 5
    assert "the job is not watched" in run.err


@pytest.mark.thorough
def test_rank_may_name_its_job_node_and_gpu_after_the_rendezvous(bench):
    run = bench.run(*bench.job("hangs.py", "names_itself"), flags=("--on-hang", "stop"))
    assert run.wait() == 124
    incident = run.only_incident()
    assert incident["job"] == "pretrain"
    assert [(culprit["node"], culprit["gpu_uuid"]) for culprit in incident["culprits"]] == [("node-1", "GPU-1")]


def test_metrics_of_a_run_show_each_ranks_collectives(bench):
    run = bench.run(*bench.job("healthy.py", "steady", ranks=2, steps=5000))
    url = run.find(r"metrics at (\S+)")
    name = "stallwatch_collective_duration_seconds_count"
    wait_for(lambda: sum(scraped(url, name, rank="1", op="all_reduce")) > 5, "timed collectives")
    assert scraped(url, "stallwatch_rank_up") == [1, 1]


@pytest.mark.parametrize(
    ("scenario", "said"),
    [
        ("stopped", "HANG demo | rank 2 is stopped at train.py:"),
        ("loader", "HANG demo | rank 1 is stuck in its data loader at train.py:"),
        ("lock", "HANG demo | rank 3 is stuck in its own code at train.py:"),
        ("gil", "HANG demo | rank 2 holds the GIL at train.py:"),
        ("mismatch", "HANG demo | rank 1 called barrier, not all_reduce"),
        ("deadlock", "HANG demo | ranks 0-3 wait on each other"),
        ("exception", "CRASH demo | rank 3 raised ValueError at train.py:"),
        ("killed", "CRASH demo | rank 1 was killed by SIGKILL"),
        ("straggler", "SLOW demo | rank 2 is slow"),
        ("slow-loader", "SLOW demo | rank 1 is slow: its data loader"),
        ("imbalance", "IMBALANCE demo | the slowest rank keeps changing"),
        ("healthy", "step 160"),
    ],
)
@pytest.mark.thorough(but=("healthy",))
def test_demo(bench, scenario, said):
    assert scenario in bench.stallwatch("demo", "--list").out
    demo = bench.start(STALLWATCH, "demo", scenario, env={"STALLWATCH_THRESHOLDS__STALL_SECONDS": "4"})
    assert demo.wait() == 0, demo.err
    assert said in demo.out
    assert scenario != "healthy" or not any(word in demo.out for word in (": page", ": ticket"))


def test_run_that_is_suspended_sends_its_job_no_signal_and_goes_on(bench):
    run = bench.run("sh", "-c", "echo ready >&2; until [ -e end ]; do sleep 0.05; done")
    run.find("(ready)")
    for _ in range(5):
        for number in (signal.SIGSTOP, signal.SIGCONT):
            run.popen.send_signal(number)
            time.sleep(0.3)  # the fault itself: longer than one wait for a signal
    (bench.folder / "end").touch()
    assert run.wait() == 0, run.err

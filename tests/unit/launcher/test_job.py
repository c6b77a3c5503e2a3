"""The job's tree of processes. A Job adopts orphans and counts all children, so each test has a process of its own."""

import subprocess
import sys

LAUNCHER_EXITS_DURING_A_SCAN = """
import os, signal, psutil
from stallwatch.launcher.job import Job

job = Job(["sh", "-c", "sleep 100 & wait"], os.environ, [], lambda: [])
while len(found := job.processes()) < 2:
    pass
launcher, rank = found
children = psutil.Process.children

def scan_and_end_the_launcher(self, **options):
    found = children(self, **options)
    os.kill(launcher.pid, signal.SIGKILL)
    os.waitid(os.P_PID, launcher.pid, os.WEXITED | os.WNOWAIT)
    return found

psutil.Process.children = scan_and_end_the_launcher
print(job.processes() == [rank], job.end(), rank.status())
"""


def test_rank_is_found_and_ended_though_its_launcher_exits_during_the_scan():
    result = subprocess.run([sys.executable, "-c", LAUNCHER_EXITS_DURING_A_SCAN], capture_output=True, text=True)
    assert result.stdout == "True [] zombie\n", result.stderr

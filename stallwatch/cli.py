"""The table of commands. A component is imported only when its command runs."""

import atexit
import gc
import io
import os
import signal
import sys

from cyclopts import App, CycloptsError

from stallwatch import __version__
from stallwatch.errors import StallwatchError
from stallwatch.process_list import hide_secret_flags
from stallwatch.terminal import say

_ACTIONS = "stallwatch.detector.action_commands"
COMMANDS = {
    "demo": ("stallwatch.launcher.demo:demo", "Run real ranks with an injected fault and show the verdict."),
    "run": ("stallwatch.launcher.run:run", "Watch an unmodified job: stallwatch run -- torchrun train.py"),
    "analyze": ("stallwatch.detector.files.command:analyze", "Give a verdict from dumps, logs and traces."),
    "export": ("stallwatch.detector.replay.command:export", "Write an incident's raw evidence to one archive."),
    "incidents": ("stallwatch.detector.incidents_command:incidents", "List incidents, or show one."),
    "runbook": ("stallwatch.dashboards.runbook_command:runbook", "Say what a cause means, and what to do."),
    "approve": (f"{_ACTIONS}:approve", "Let a proposed action go ahead."),
    "dismiss": (f"{_ACTIONS}:dismiss", "Withdraw a wrong verdict, with its action and its strike."),
    "evict": (f"{_ACTIONS}:evict", "Take a node out and move its jobs."),
    "release": (f"{_ACTIONS}:release", "Put an evicted node back in service."),
    "pause": (f"{_ACTIONS}:pause", "Hold all actions."),
    "resume": (f"{_ACTIONS}:resume", "End a pause."),
    "silence": (f"{_ACTIONS}:silence", "Send no message about a node or a job for a while."),
    "notify-test": ("stallwatch.detector.notify.command:notify_test", "Send a sample to each route."),
    "top": ("stallwatch.dashboards.top:top", "Show jobs, their latest ranks and open incidents, live."),
    "explorer": ("stallwatch.dashboards.explorer.command:explorer", "Serve the incident explorer to a browser."),
    "doctor": ("stallwatch.exporters.doctor.command:doctor", "Check this node before a job."),
    "exporter": ("stallwatch.exporters.command:exporter", "Read this node's devices and ranks, and report them."),
    "detector": ("stallwatch.detector.command:detector", "Judge the jobs that exporters report."),
    "token": ("stallwatch.detector.access.command:token", "Make a token for a node, a job, a viewer or an operator."),
    "backup": ("stallwatch.detector.backup_commands:backup", "Copy the database to one file."),
    "restore": ("stallwatch.detector.backup_commands:restore", "Fill an empty database from a backup."),
    "install-hooks": ("stallwatch.launcher.hooks:install_hooks", "Put the hooks in a folder, for a site-wide attach."),
}


def main() -> None:
    hide_secret_flags()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a verdict must also print in an ASCII locale
    atexit.register(gc.freeze)  # collecting the libraries at exit would add half a second to every job
    app = App(name="stallwatch", help="Names the rank that stalls a distributed PyTorch job.", version=__version__)
    for name, (target, summary) in COMMANDS.items():
        app.command(target, name=name, help=summary)
    app.command("stallwatch.detector.reader:reader", name="_reader", show=False)
    try:
        app(exit_on_error=False)
    except CycloptsError:
        sys.exit(2)
    except StallwatchError as error:
        say(str(error))
        sys.exit(error.exit_status)
    except BrokenPipeError:
        os._exit(128 + signal.SIGPIPE)  # the reader has gone, as in `| head`; a normal exit would flush again

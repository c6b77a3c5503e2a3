"""Runs one job with an exporter and a detector beside it. Nothing that goes wrong with those two ends the job."""

import contextlib
import importlib.util
import os
import re
import secrets
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import SecretStr

from stallwatch import ring
from stallwatch.client import DetectorClient
from stallwatch.helpers import Helper
from stallwatch.incident import Incident
from stallwatch.settings import Settings, without_secrets
from stallwatch.sockets import listen_on
from stallwatch.terminal import say

from .hangs import HangPolicy
from .job import Job
from .moves import Moves
from .ring_folder import RingFolder
from .verdicts import ReportFile, Verdicts

STOPPED_STATUS = 124

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_SI_KERNEL = 0x80
_IMPATIENCE_SECONDS = 1.0
_RANKS_FINISH_SECONDS = 30.0  # Lightning's first rank is the launcher, and may exit before the others
_LEFTOVERS_SECONDS = 2.0

End = Literal["by itself", "stopped", "looping", "moved"]


@dataclass(frozen=True)
class Outcome:
    exit_status: int
    incidents: list[Incident]  # newest first
    has_had_ranks: bool
    was_judged: bool
    end: End
    was_cancelled: bool


class Watch:
    def __init__(
        self,
        settings: Settings,
        should_stop: Callable[[Incident], bool],
        display: Callable[[Incident], None] | None = None,
        report: ReportFile | None = None,
        nodes: Sequence[Mapping[str, str]] = ({},),
        detector_variables: Mapping[str, str] | None = None,
    ) -> None:
        """`nodes`: further variables for each exporter. The first reads the ranks; the demo has a second."""
        self._run_id = f"run-{secrets.token_hex(6)}"
        self._helpers: list[Helper] = []
        self._detector: Helper | None = None
        exporter_listener = listen_on(settings.exporter_listen or "127.0.0.1:0")
        if settings.detector is None:
            settings = settings.model_copy(update={"token": settings.token or SecretStr(secrets.token_urlsafe(24))})
        shared = {"STALLWATCH_TOKEN": settings.token.get_secret_value()} if settings.token else {}
        if settings.detector is None:
            variables = shared | {"STALLWATCH_STATE_DIR": str(settings.state_directory)}
            variables |= {
                "STALLWATCH_MODE": settings.mode,
                "STALLWATCH_BACKEND": settings.backend,
                "STALLWATCH_WEBHOOK": settings.webhook.get_secret_value() if settings.webhook else "",
                **(detector_variables or {}),
            }
            self._detector = Helper("detector", self._run_id, listen_on("127.0.0.1:0"), variables)
        url = self._detector.url if self._detector else str(settings.detector)
        self._rings = _ring_folder(settings.ring_dir)
        variables = shared | {"STALLWATCH_DETECTOR": url, ring.DIRECTORY_VARIABLE: str(self._rings.path)}
        variables["STALLWATCH_CHECKPOINT_SIGNAL"] = str(settings.checkpoint_signal or "")
        self._moves = Moves(self._rings, settings.checkpoint_signal)
        self._exporter = Helper("exporter", self._run_id, exporter_listener, {**variables, **nodes[0]})
        self._other_exporters = []
        for number, own in enumerate(nodes[1:]):
            (no_rings := self._rings.path / str(number)).mkdir()
            own = {**variables, ring.DIRECTORY_VARIABLE: str(no_rings), **own}
            self._other_exporters.append(Helper("exporter", f"{self._run_id}-{number}", listen_on("127.0.0.1:0"), own))
        # Our own detector answers late while it starts on a busy machine.
        client = DetectorClient(url, settings, timeout_seconds=20.0 if self._detector else 5.0)
        self._verdicts = Verdicts(client, self._run_id, report, display)
        self._verdicts.greeting = f"; metrics at {self._exporter.url}/metrics"
        self._has_lost_helper = False
        self._hangs = HangPolicy(settings, self._verdicts, should_stop)
        self._cancelled_at: float | None = None

    def run(self, command: Sequence[str], environment: Mapping[str, str]) -> Outcome:
        """Raises StallwatchError if the command cannot be started."""
        with _signals_held() as (held, original_mask):
            try:
                while True:
                    job = Job(command, self._job_environment(command, environment), original_mask, self._helper_pids)
                    try:
                        end = self._supervise(job, held)
                    finally:
                        self._clear_away(job)
                    if end != "stopped" or not self._hangs.restarts(_is_asked_to_end):
                        break
                    self._rings.mark_restarted()
                self._collect_verdict(job)
            finally:
                # Our own detector may yet have to drain a node for the fault that ended the job.
                patience = 0.0 if not self._rings.has_had_ranks else 20.0 if self._verdicts.is_reachable else 5.0
                for helper in list(self._helpers):
                    self._stop_helper(helper, patience)
                self._rings.remove()
        end = "moved" if self._moves.was_moved and self._cancelled_at is None else end
        own_status = {"stopped": STOPPED_STATUS, "looping": STOPPED_STATUS, "moved": ring.MOVED_STATUS}
        return Outcome(
            exit_status=own_status.get(end, 1 if job.exit_status is None else job.exit_status),
            incidents=self._verdicts.newest_first(),
            has_had_ranks=self._rings.has_had_ranks,
            was_judged=self._verdicts.is_reachable,
            end=end,
            was_cancelled=self._cancelled_at is not None,
        )

    def _job_environment(self, command: Sequence[str], environment: Mapping[str, str]) -> dict[str, str]:
        hooks = importlib.util.find_spec("stallwatch.trainer_hooks")
        assert hooks and hooks.origin
        paths = [str(Path(hooks.origin).parent / "boot"), environment.get("PYTHONPATH", "")]
        own = {"PYTHONPATH": os.pathsep.join(filter(None, paths)), ring.DIRECTORY_VARIABLE: str(self._rings.path)}
        own |= {ring.RESTARTS_VARIABLE: str(self._hangs.count)} if self._hangs.count else {}
        # With the agent's store, which keeps an earlier attempt's keys, two or more survivors never meet again.
        restarts = any(re.search(r"--max[-_]restarts", word) for word in command) or "PET_MAX_RESTARTS" in environment
        return {
            **({"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"} if restarts else {}),
            **without_secrets(environment),
            **own,
        }

    def _helper_pids(self) -> list[int | None]:
        return [helper.pid for helper in self._helpers]

    def _supervise(self, job: Job, held: set[int]) -> End:
        if not self._helpers:
            for helper in filter(None, (self._exporter, *self._other_exporters, self._detector)):
                self._helpers.append(helper)
                self._start(helper)
            self._verdicts.start()
        while job.exit_status is None:
            received = signal.sigtimedwait(held, 0.1)
            if received and received.si_signo != signal.SIGCHLD and self._pass_on(job, received):
                return "by itself"
            self._reap(job, restart_helpers=True)
            if not self._rings.has_had_ranks:
                self._rings.rank_pids()
            if end := self._directed_end(job):
                return end
            if job.exit_status is None and self._hangs.is_time_to_stop(self._cancelled_at is not None):
                return "stopped" if self._cancelled_at is None else "by itself"
        if job.exit_status and self._rings.has_had_ranks and self._verdicts.is_reachable:
            self._verdicts.refresh()
            self._moves.follow(self._verdicts.news.directives, job)
        return (
            "stopped" if job.exit_status and self._hangs.was_just_hung and self._cancelled_at is None else "by itself"
        )

    def _directed_end(self, job: Job) -> End | None:
        self._moves.follow(self._verdicts.news.directives, job)
        if self._moves.has_left:
            return "moved"
        is_looping = self._moves.was_halted or self._hangs.is_loop_to_stop
        return "looping" if is_looping and job.exit_status is None and self._cancelled_at is None else None

    def _start(self, helper: Helper) -> None:
        try:
            helper.start()
        except OSError as error:
            self._verdicts.warn_once(helper.command, f"cannot start the {helper.command}: {error}; the job goes on")

    def _pass_on(self, job: Job, received: signal.struct_siginfo) -> bool:
        """Returns whether the user has run out of patience with a job that does not end."""
        number, now = received.si_signo, time.monotonic()
        if number in _ENDING_SIGNALS:
            self._rings.mark_cancelled()
            if number == signal.SIGINT and self._cancelled_at and now - self._cancelled_at > _IMPATIENCE_SECONDS:
                return True
            self._cancelled_at = self._cancelled_at or now
        is_from_keyboard = received.si_code == _SI_KERNEL and number != signal.SIGHUP
        if not is_from_keyboard:  # the terminal has sent it to the job too
            job.send(number)
        if number in _ENDING_SIGNALS:
            job.signal_all(signal.SIGCONT)
        return False

    def _reap(self, job: Job, restart_helpers: bool) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, exit_code = ended[0], os.waitstatus_to_exitcode(ended[1])
                if pid == job.pid:
                    job.note_exit(exit_code)
                for helper in self._helpers:
                    if pid == helper.pid:
                        helper.pid = None
                        if restart_helpers:
                            self._revive(helper, exit_code)

    def _revive(self, helper: Helper, exit_code: int) -> None:
        try:
            is_back = helper.restart(exit_code)
        except OSError:
            is_back = False
        if self._cancelled_at is None:
            sequel = "it is started again" if is_back else "the job goes on unwatched"
            self._verdicts.warn_once(helper.command, f"the {helper.command} ended with status {exit_code}; {sequel}")
        self._has_lost_helper |= not is_back

    def _clear_away(self, job: Job) -> None:
        ranks = self._rings.rank_pids()
        if job.exit_status == 0 and self._cancelled_at is None:
            job.wait_until_gone(_RANKS_FINISH_SECONDS, among=ranks)
        if job.exit_status is None or not job.wait_until_gone(_LEFTOVERS_SECONDS):
            self._rings.mark_cancelled()
            if survivors := job.end():
                say(f"warning: these processes of the job cannot be killed: {', '.join(map(str, survivors))}")
        self._reap(job, restart_helpers=False)

    def _collect_verdict(self, job: Job) -> None:
        has_had_ranks = self._rings.has_had_ranks
        patience = 0.0 if not has_had_ranks else 20.0 if self._verdicts.is_reachable else 2.0
        self._stop_helper(self._exporter, patience)
        self._verdicts.finish(has_had_ranks, job_failed=job.exit_status != 0)
        self._moves.follow([item for item in self._verdicts.news.directives if item.verb != "signal"], job)
        self._verdicts.is_reachable &= not self._has_lost_helper

    def _stop_helper(self, helper: Helper, patience_seconds: float) -> None:
        self._helpers.remove(helper)
        helper.stop(patience_seconds)


def _is_asked_to_end() -> bool:
    return not signal.sigpending().isdisjoint(_ENDING_SIGNALS)


def _ring_folder(parent: Path) -> RingFolder:
    try:
        return RingFolder(parent)
    except OSError as error:
        raise CannotWatch(f"cannot make a folder for rings in {parent}: {error.strerror}") from error


class CannotWatch(Exception):
    """The job can run, but not under our eyes."""


@contextlib.contextmanager
def _signals_held() -> Iterator[tuple[set[int], set[int]]]:
    """Signals are fetched, not handled, because only that tells who sent them. Ignored ones (nohup) stay ignored."""
    passed_on = (*_ENDING_SIGNALS, signal.SIGUSR1, signal.SIGUSR2)
    held: set[int] = {signal.SIGCHLD, *(n for n in passed_on if signal.getsignal(n) != signal.SIG_IGN)}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    original_mask = signal.pthread_sigmask(signal.SIG_BLOCK, held)
    try:
        yield held, set(original_mask)
    finally:
        while signal.sigtimedwait(held, 0):
            pass  # the job has ended, so there is nobody to pass them on to
        signal.pthread_sigmask(signal.SIG_SETMASK, original_mask)

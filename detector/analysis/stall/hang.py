"""Decides from a wait-for graph which kind of hang a job has, and which ranks cause it."""

from dataclasses import replace

from stallwatch.config.thresholds import Thresholds
from stallwatch.protocol.batch import Operation
from stallwatch.ring import MAKE_WORLD, RENDEZVOUS, Lane

from ... import tuning
from ...state.job import JobState
from ..finding import Finding
from . import exit_status
from .frozen_gpu import frozen_gpus, with_frozen_gpus
from .hang_findings import HangFindings
from .hang_limits import HangLimits, Stall
from .mismatch import find_mismatch
from .rank_diagnosis import Diagnosis, State, diagnose, may_wait_unseen
from .silent_node import find_silent_nodes
from .wait_graph import PendingCollective, WaitGraph, counterparts


class HangDetector:
    """Tries each explanation of the waits in `graph`. With `timed_out`, a waiter has given up, so no limit applies."""

    def __init__(self, job: JobState, graph: WaitGraph, thresholds: Thresholds, timed_out: bool = False) -> None:
        self._job = job
        self._graph = graph
        self._thresholds = thresholds
        self._timed_out = timed_out
        self._limits = HangLimits(job, thresholds, timed_out)
        self._findings = HangFindings(job, graph, timed_out)

    def detect(self) -> Finding | None:
        """Return the most urgent explanation that holds, and among equally urgent ones, the best proven."""
        culprits = self._graph.culprits()
        seen = [rank for rank in culprits if rank in self._graph.positions]
        unseen = [rank for rank in culprits if rank not in self._graph.positions]
        candidates = [self.mismatch(), self._deadlock(), self.absent_ranks(seen)]
        is_proven = any(item and (item.cause != "unknown" and item.severity == "page") for item in candidates)
        if not (is_proven or unseen) and (finding := self._failed_communicator()):
            return finding
        if not any(candidates):
            candidates.append(self._unseen_ranks(unseen) if unseen else self._all_arrived())
        return max(filter(None, candidates), key=lambda finding: finding.urgency, default=None)

    def mismatch(self) -> Finding | None:
        """Return a finding if ranks disagree about an operation."""
        mismatch = find_mismatch(self._graph)
        if mismatch is None:
            return None
        stall = self._stall_around(mismatch.ranks)
        if not self._limits.has_passed(stall, self._thresholds.stuck_seconds):
            return None
        return self._findings.mismatch(stall, mismatch)

    def _deadlock(self) -> Finding | None:
        graph = self._graph
        ranks = sorted(rank for cycle in graph.deadlocks() for rank in cycle)
        if not ranks:
            return None
        # Reports come from different moments. The cycle is real only if all its waits held at the same time.
        positions = [graph.positions[rank] for rank in ranks]
        began = max(position.view.seen_at - position.waited_seconds for position in positions)
        together = min(position.view.seen_at for position in positions) - began
        stall = self._stall_around(ranks)
        if not self._limits.has_passed(stall, self._thresholds.stuck_seconds, together):
            return None
        return self._findings.deadlock(stall, ranks, graph.lone_rank_among(ranks))

    def absent_ranks(self, ranks: list[int]) -> Finding | None:
        """Return a finding about `ranks`, which are seen and which others wait for, once that has lasted."""
        if not ranks:
            return None
        graph, limits, stall = self._graph, self._limits, self._stall_behind(ranks)
        frozen = frozen_gpus([position.view for position in graph.positions.values()])
        diagnoses = [
            diagnose(graph.positions[rank].view, self._awaited(rank), stall.seconds, self._thresholds, rank in frozen)
            for rank in ranks
        ]
        # Among several, a rank that is still working while another is stuck is only late.
        if any(diagnosis.state >= State.QUIET for diagnosis in diagnoses):
            diagnoses = [diagnosis for diagnosis in diagnoses if diagnosis.state >= State.QUIET]
            diagnoses = list(filter(self._is_confirmed_absent, diagnoses)) or diagnoses
            stuck = [diagnosis.view.rank for diagnosis in diagnoses]
            stall = stall if stuck == ranks else self._stall_behind(stuck)
        diagnoses.sort(key=lambda diagnosis: (not limits.pages(diagnosis, stall), -diagnosis.state))
        lead = diagnoses[0]
        pages = limits.pages(lead, stall)
        if not pages and (lead.state == State.DECLARED or not limits.is_notable(stall, lead)):
            return None
        if self._are_indistinguishable(diagnoses, stall):
            return self._findings.unseen_gpus(stall, [diagnosis.view.rank for diagnosis in diagnoses], pages)
        return self._findings.absent_ranks(stall, diagnoses, pages)

    def _are_indistinguishable(self, diagnoses: list[Diagnosis], stall: Stall) -> bool:
        """Return whether the GPU of every suspect may only be waiting, so that none can be named.

        A single such suspect is still named, if none of the waiters' GPUs fails the probe.
        """
        if not all(d.state == State.QUIET and may_wait_unseen(d.view, self._awaited(d.view.rank)) for d in diagnoses):
            return False
        views = self._job.ranks
        return len(diagnoses) > 1 or any(views[rank].frontier.device_answers is False for rank in stall.waiters)

    def _awaited(self, rank: int) -> list[Operation]:
        """Return the operations in which others wait for this rank."""
        return [collective.operation for collective in self._graph.missed_by[rank]]

    def _is_confirmed_absent(self, diagnosis: Diagnosis) -> bool:
        """Return whether a report shows the rank stalled. After a lost batch, the last one shows it on its way."""
        is_proven = diagnosis.state == State.STUCK and not diagnosis.needs_long_stall
        if not is_proven and may_wait_unseen(diagnosis.view, self._awaited(diagnosis.view.rank)):
            return False
        return self._timed_out or is_proven or diagnosis.view.activity.idle_seconds >= self._thresholds.stuck_seconds

    def _unseen_ranks(self, ranks: list[int]) -> Finding | None:
        """Return a finding about a wait for `ranks`, whose state is not known."""
        stall, limits = self._stall_behind(ranks), self._limits
        if not limits.is_notable(stall):
            return None
        if not self._job.has_processes:
            return self._ranks_without_records(ranks, stall)
        missing = [rank for rank in ranks if rank not in self._job.ranks]
        # Until their nodes have had time to reconnect, they may as well be at work or in a declared phase.
        may_page = self._timed_out or not self._job.is_reconnecting
        if missing == ranks and all(map(self._is_at_start, stall.collectives)):
            pages = may_page and limits.has_passed(stall, self._thresholds.working_seconds)
            return self._findings.never_started(stall, ranks, pages)
        pages = may_page and limits.pages_without_culprit(stall, self._seconds_held_by_unseen(ranks, stall))
        finding = self._findings.unseen_ranks(stall, ranks, pages)
        silent = find_silent_nodes(self._job, self._graph, stall.waiters, self._thresholds)
        return silent.named_in(finding) if silent else finding

    def _seconds_held_by_unseen(self, ranks: list[int], stall: Stall) -> float:
        """Return how long only the unseen `ranks` can have held up the job.

        An exporter may fall silent during an evaluation, so the wait that a seen rank explained does not count.
        """
        views, positions = self._job.ranks, self._graph.positions
        groups = {collective.group.key: collective.group for collective in stall.collectives}
        near = {rank for group in groups.values() for rank in group.members}.union(self._graph.culprits())
        seen = [views[rank] for rank in near if rank in positions]
        now = max(view.seen_at for view in seen)
        reported = (views[r].seen_at if r in views and views[r].fixed.recording else float("-inf") for r in ranks)
        held = (min(view.activity.idle_seconds, view.seen_at - view.in_phase_at) for view in seen)
        return min(stall.seconds, now - min(reported), *held)

    def _ranks_without_records(self, ranks: list[int], stall: Stall) -> Finding:
        """Return the finding about `ranks` whose positions no file shows. They are blamed only if they are few.

        A rank that waits writes a dump or logs the timeout. One that is dead or frozen does neither.
        """
        views = self._job.ranks
        silent = [rank for rank in ranks if rank not in views or not exit_status.is_victim(views[rank])]
        are_few = len(silent) <= max(1, tuning.MAX_SHARE_WITHOUT_FILES * len(stall.waiters))
        if not (silent and are_few) or (self._job.origin and self._job.origin.logs.may_lack_ranks):
            return self._findings.files_missing(stall, ranks)
        return self._findings.no_record(stall, silent)

    def _is_at_start(self, collective: PendingCollective) -> bool:
        """Return whether this is where a rank that never started is missed.

        That is the rendezvous or, because NCCL connects lazily, the first collective on a GPU.
        """
        operation, view = collective.operation, self._job.ranks[collective.waiters[0]]
        is_first = operation.lane == Lane.COLLECTIVES and operation.seq == 1 and view.activity.starting_up
        return operation.name in (RENDEZVOUS, MAKE_WORLD) or (is_first and view.identity.gpu_model is not None)

    def _all_arrived(self) -> Finding | None:
        """Return a finding if every member is inside a collective that does not finish. A frozen GPU is blamed."""
        collectives = self._graph.stuck_together()
        if not collectives or self._graph.culprits():
            return None
        if (graph := with_frozen_gpus(self._graph)) and graph.culprits():
            return HangDetector(self._job, graph, self._thresholds, self._timed_out).absent_ranks(graph.culprits())
        stall = self._stall_around([rank for collective in collectives for rank in collective.waiters])
        stall = replace(stall, seconds=self._seconds_together(collectives[0]))
        if not self._limits.is_notable(stall):
            return None
        return self._findings.all_arrived(stall, collectives[0], self._limits.pages_without_culprit(stall))

    def _failed_communicator(self) -> Finding | None:
        """Return a finding if NCCL has reported an error. That shows whose connections failed, but not at which end.

        The error is final. Torch then aborts the communicator, whose operations seem to finish, so the ranks'
        positions say nothing more.
        """
        views = [position.view for position in self._graph.positions.values()]
        failed = sorted((view for view in views if view.fixed.comm_error), key=lambda view: view.rank)
        stall = self._stall_around(list(self._graph.collectives_of)) if failed else None
        if stall is None or not self._limits.has_passed(stall, self._thresholds.stuck_seconds):
            return None
        return self._findings.failed_communicator(stall, failed, are_blamed=2 * len(failed) <= len(views))

    def _seconds_together(self, collective: PendingCollective) -> float:
        """Return how long all members have been inside. Until the last one arrived, it was an ordinary wait."""
        positions = [self._graph.positions[rank] for rank in collective.waiters]
        seconds = [position.waited_seconds for position in positions]
        if self._timed_out:
            return min(seconds)
        # Where the operation's end is not marked, an evaluation after it looks the same. In a hang the hosts go quiet.
        seconds += [item.view.activity.quiet_seconds for item in positions if item.wait and item.wait.is_inexact]
        members, channel = counterparts(collective.waiters[0], collective.operation, collective.group)
        inside_at = max(position.view.seen_at for position in positions)  # the waiters may have left since
        for rank in set(members).difference(collective.waiters):  # one that has only just arrived is not yet a waiter
            if view := self._job.ranks.get(rank):
                seconds.append(min(view.seen_at, inside_at) - view.advanced_at.get(channel, float("-inf")))
        return min(seconds)

    def _stall_behind(self, ranks: list[int]) -> Stall:
        """Return the stall of those who wait for `ranks`."""
        return self._stall(*self._graph.held_up_by(ranks))

    def _stall_around(self, ranks: list[int]) -> Stall:
        """Return the stall of `ranks`, which are waiting themselves, and of those who wait for them."""
        inside = [rank for rank in ranks if rank in self._graph.collectives_of]
        behind, missed = self._graph.held_up_by(ranks)
        own = [collective for rank in inside for collective in self._graph.collectives_of[rank]]
        return self._stall([*inside, *behind], list({id(item): item for item in (*own, *missed)}.values()))

    def _stall(self, waiters: list[int], collectives: list[PendingCollective]) -> Stall:
        positions = self._graph.positions
        seconds = max([positions[rank].waited_seconds for rank in waiters], default=0.0)
        timeouts = [item.group.timeout_seconds for item in collectives if item.group.timeout_seconds]
        return Stall(list(dict.fromkeys(waiters)), collectives, seconds, min(timeouts, default=float("inf")))

"""Describes each kind of hang: its headline, culprits, evidence and next steps."""

from dataclasses import replace

from stallwatch.incident import Culprit
from stallwatch.ring import IN_GRAPH
from stallwatch.text import format

from ...state.job import JobState, shortened, shortened_from
from ...state.rank_view import RankView
from .. import advice
from ..finding import Finding
from .hang_limits import Stall
from .mismatch import Mismatch
from .rank_diagnosis import Diagnosis, State, describe_stacks
from .wait_graph import PendingCollective, WaitGraph

RANKS_ALIKE = "the GPUs do not advance, and the ranks cannot be told apart"


class HangFindings:
    """Makes the finding for a hang that `HangDetector` has decided on. With `timed_out`, its waiters have given up."""

    def __init__(self, job: JobState, graph: WaitGraph, timed_out: bool) -> None:
        self._job = job
        self._graph = graph
        self._timed_out = timed_out

    def mismatch(self, stall: Stall, mismatch: Mismatch) -> Finding:
        views = self._job.ranks
        stacks = [line for rank in mismatch.blamed for line in describe_stacks(views[rank])]
        return replace(
            self._finding(stall, "collective_mismatch", mismatch.headline(), pages=True),
            culprits=[views[rank].culprit(call.location) for rank, call in mismatch.blamed.items()],
            evidence=[*mismatch.evidence(), *shortened(stacks, most=2)],
        )

    def deadlock(self, stall: Stall, ranks: list[int], lone_rank: int | None) -> Finding:
        """Return the finding about a cycle of `ranks`. If it has a `lone_rank`, only that one is blamed."""
        if lone_rank is None:
            headline = f"{format.ranks(ranks)} wait on each other"
        else:
            ranks, collective = [lone_rank], self._graph.collectives_of[lone_rank][0]
            headline = f"rank {lone_rank} waits alone in {collective.describe()}, and the rest wait on it"
        positions = [self._graph.positions[rank] for rank in ranks]
        return replace(
            self._finding(stall, "deadlock", headline, pages=True),
            culprits=[item.view.culprit(item.wait.operations[0].location if item.wait else None) for item in positions],
        )

    def absent_ranks(self, stall: Stall, diagnoses: list[Diagnosis], pages: bool) -> Finding:
        """Return the finding about ranks that have not reached a collective. The first gives the cause."""
        lead = diagnoses[0]
        alike = [diagnosis.view.rank for diagnosis in diagnoses if diagnosis.phrase == lead.phrase]
        others = [diagnosis.view.rank for diagnosis in diagnoses if diagnosis.phrase != lead.phrase]
        headline = f"rank {lead.view.rank} {lead.phrase}" + (f" at {lead.location}" if lead.location else "")
        if rest := [*alike[1:], *others]:
            headline += f"; {format.ranks(rest)} too" if not others else f"; also {format.ranks(rest)}"
        finding = self._finding(stall, lead.cause, headline, pages, may_restart=lead.state >= State.QUIET)
        steps = advice.next_steps(lead.cause, lead.view, lead.location, lead.advice)
        if lead.state <= State.WORKING:
            steps = ["If this is expected, wrap it in stallwatch.trainer_hooks.phase(name, timeout_seconds=...)."]
        own = [line for diagnosis in diagnoses[:3] for line in diagnosis.evidence]
        return replace(
            finding,
            owner=lead.owner,
            culprits=[d.view.culprit(d.location) for d in sorted(diagnoses, key=lambda d: d.view.rank)],
            evidence=[*own, *finding.evidence, *self._step_drift(lead, stall)],
            next_steps=steps,
        )

    def unseen_gpus(self, stall: Stall, ranks: list[int], pages: bool) -> Finding:
        """Return the finding about suspects whose GPUs cannot be followed. It blames none of them."""
        finding = self._finding(stall, "unknown", RANKS_ALIKE, pages)
        evidence = f"The progress of the GPUs of {format.ranks(ranks)} is unknown: a native call holds the GIL."
        return replace(finding, owner="unknown", evidence=[evidence, *finding.evidence])

    def never_started(self, stall: Stall, ranks: list[int], pages: bool) -> Finding:
        finding = self._finding(stall, "never_started", f"{format.ranks_do(ranks, 'has', 'have')} not started", pages)
        return replace(finding, owner="unknown", culprits=[Culprit(rank=rank) for rank in ranks])

    def unseen_ranks(self, stall: Stall, ranks: list[int], pages: bool) -> Finding:
        """Return the finding about a wait for ranks that are not monitored. It blames none of them."""
        headline = f"the job waits on {format.ranks(ranks)}, which Stallwatch cannot see"
        finding = self._finding(stall, "unknown", headline, pages, may_restart=False)
        steps = [f"Check that the nodes of {format.ranks(ranks)} are up, and that their exporters reach the detector."]
        return replace(finding, owner="unknown", next_steps=steps)

    def files_missing(self, stall: Stall, ranks: list[int]) -> Finding:
        """Return the finding about a wait for some of `ranks`, where the files do not show which."""
        headline = f"the job waits on some of {format.ranks(ranks)}, and the files do not show which"
        return replace(self._finding(stall, "unknown", headline, pages=True), owner="unknown")

    def no_record(self, stall: Stall, ranks: list[int]) -> Finding:
        """Return the finding that blames `ranks`, because they alone left no dump and logged no timeout."""
        headline = f"the job waits on {format.ranks(ranks)}, which left no record of a wait"
        finding = self._finding(stall, "unknown", headline, pages=True)
        why = "A dead or frozen rank leaves no such record. If its files are merely missing here, it may be a victim."
        culprits = list(map(self._job.culprit, ranks))
        return replace(finding, owner="unknown", culprits=culprits, evidence=[*finding.evidence, why])

    def all_arrived(self, stall: Stall, collective: PendingCollective, pages: bool) -> Finding:
        """Return the finding about a collective that every member has entered, and that does not finish."""
        headline = f"every member is inside {collective.describe()}, and it does not finish"
        finding = self._finding(stall, "unknown", headline, pages)
        versions = sorted({self._job.ranks[rank].identity.torch_version for rank in stall.waiters})
        evidence = f"No rank is missing and their calls match, so the fault lies below PyTorch ({', '.join(versions)})."
        if not self._job.has_processes:
            evidence = "Every rank in the files was waiting."
        elif collective.operation.name.endswith(IN_GRAPH):
            evidence = (
                "Stallwatch cannot see inside a CUDA graph, so a rank stuck in a kernel looks like a waiting one."
            )
        elif any(wait and wait.is_inexact for wait in (self._graph.positions[rank].wait for rank in stall.waiters)):
            evidence += " Or every GPU is in a long kernel next to it: this step has too few events to tell."
        steps = ["Check the network between the group's nodes, their GPUs, and the NCCL log.", *finding.next_steps]
        return replace(finding, owner="unknown", evidence=[evidence, *finding.evidence], next_steps=steps)

    def failed_communicator(self, stall: Stall, failed: list[RankView], are_blamed: bool) -> Finding:
        """Return the finding about an error that NCCL has reported on the ranks `failed`."""
        ranks = format.ranks([view.rank for view in failed])
        finding = self._finding(stall, "unknown", f"NCCL reports an error on {ranks}", pages=True)
        evidence = (
            f"The communicator of {failed[0].fixed.comm_error} has failed on {ranks}. "
            "The fault may lie at either end of a connection, or between."
        )
        return replace(
            finding,
            owner="unknown",
            culprits=[view.culprit(None) for view in failed] if are_blamed else [],
            evidence=[evidence, *finding.evidence],
            next_steps=[f"Read NCCL's error in the log of {ranks}, and check the network.", *finding.next_steps],
        )

    def _finding(self, stall: Stall, cause: str, headline: str, pages: bool, may_restart: bool = True) -> Finding:
        evidence = shortened_from(stall.collectives, lambda item: format.sentence(self._graph.describe_wait(item)))
        if not self._timed_out and stall.is_near_timeout:
            left = format.duration(max(0.0, stall.timeout_seconds - stall.seconds))
            evidence.append(f"The operation times out in {left}, which will end the job.")
        restarts = pages and may_restart and not self._timed_out
        return Finding(
            kind="hang",
            cause=cause,
            owner="job",
            severity="page" if pages else "info",
            action="restart" if restarts else "none",
            headline=headline,
            impact=self._impact(stall),
            lasted_seconds=stall.seconds,
            evidence=evidence,
            next_steps=advice.next_steps(cause),
            involved=frozenset(rank for item in stall.collectives for rank in (*item.waiters, *item.absent)),
            while_ending=self._timed_out,
        )

    def _impact(self, stall: Stall) -> str:
        who, seconds = format.count(len(stall.waiters), "rank"), stall.seconds
        if self._timed_out and (seconds > 0 or self._job.has_durations):
            return f"{who} failed waiting" + (f" after {format.duration(seconds)}" if seconds >= 1 else "")
        return f"{who} waiting" + (f" for {format.duration(seconds)}" if seconds else "")

    def _step_drift(self, lead: Diagnosis, stall: Stall) -> list[str]:
        """Return a hint for a rank that has run out of steps before its peers. A skipped batch shows only like this."""
        if lead.cause != "exited_early" or not stall.collectives or not self._job.has_processes:
            return []
        step = stall.collectives[0].operation.step + 1
        return [f"Its peers are in step {step}. It had less data than they had, or it skipped a batch earlier."]

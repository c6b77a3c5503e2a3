"""Explains the end of a job by what only its logs show: a stop from outside, a silent peer, or a kernel's message."""

from dataclasses import replace

import msgspec

from stallwatch.incident import FAULT_FAMILIES, Culprit
from stallwatch.text import format

from ... import log_signatures, tuning
from ...state.job import JobState
from ...state.log_evidence import LogEvidence, LoggedLine, SilentPeer, Stop
from .. import advice
from ..finding import Finding
from .signature_causes import as_signature_says
from .stack_dumps import compare_stack_dumps

_UNEXPLAINED = ("unknown", "process_died", "rendezvous", "network_error")
_ODD_ZONE_HOURS = (2.5, 3.5, 4.5, 5.5, 5.75, 6.5, 9.5, 10.5)  # the offsets from UTC that are not whole hours
_SLACK_SECONDS = 60
_LATER_STEPS = "The steps after that line are taken for its last output, since nothing shows that it was started again."
_UNKNOWN_END = Finding("crash", "unknown", "unknown", "ticket", "", "the job failed", 0.0, while_ending=True)


def explain_by_logs(finding: Finding | None, job: JobState) -> Finding | None:
    """Return the job's hang, crash or stop. `finding` is what its ranks' exits and positions show, if anything."""
    if job.origin is None:
        return finding
    logs = job.origin.logs
    if finding is None or (finding.cause == "unknown" and not finding.culprits):
        from_dumps = compare_stack_dumps(logs.stack_dumps, job)
        finding = from_dumps if from_dumps and (finding is None or from_dumps.culprits) else finding
    if finding:
        finding = replace(finding, evidence=[*finding.evidence, *map(format.sentence, logs.timeouts), *logs.quotes])
        finding = _from_timeouts(finding, logs, job) if logs.has_waits else finding
        finding = _with_silent_peer(finding, logs.silent_peer, job) if logs.silent_peer else finding
        finding = _with_missing_ranks(finding, logs.missing_at_barrier, job) if logs.missing_at_barrier else finding
    finding = _with_kernel_lines(finding, logs, job)
    if logs.collapsed_scale and not logs.non_finite:  # a NaN loss has a verdict of its own, which gives the step
        if finding is None or logs.had_recovered or job.origin.had_finished:
            finding = _collapsed_scale(logs.collapsed_scale)
            return _with_stop(finding, logs.stop, logs) if logs.stop else finding
        note = f"Before that, the loss scale had collapsed, so the gradients were not finite: {logs.collapsed_scale}"
        finding = finding if finding.cause == "non_finite" else replace(finding, evidence=[*finding.evidence, note])
    if logs.stop:
        finding = _with_stop(finding, logs.stop, logs)
    if finding and finding.kind == "hang" and logs.has_crashed_first:
        finding = _as_crash(finding)
    if logs.stop:
        return finding
    if finding and logs.had_recovered and finding.cause not in FAULT_FAMILIES:
        return replace(finding, severity="info", impact="the job was restarted, and trained on")
    if finding and job.origin.had_finished:  # ranks that lose each other as they exit are not worth a note
        return replace(finding, severity="info", impact="its training had finished") if finding.culprits else None
    return finding


def _as_crash(finding: Finding) -> Finding:
    """Return a wait for a dead rank as that rank's crash. The job has ended, so only a broken device still pages."""
    severity = finding.severity if finding.cause in FAULT_FAMILIES else "ticket"
    return replace(finding, kind="crash", severity=severity, impact="the job failed when its other ranks timed out")


def _collapsed_scale(line: str) -> Finding:
    return Finding(
        kind="corruption",
        cause="non_finite",
        owner="job",
        severity="page",
        headline="the gradients are NaN or infinite: the loss scale has collapsed to its minimum",
        impact="its last steps were all skipped",
        lasted_seconds=0.0,
        evidence=[f"The last overflow says: {line}"],
        next_steps=["Go back to a checkpoint from before the overflows. Use bf16, or lower the learning rate."],
        lost_share=0.0,
    )


def _with_missing_ranks(finding: Finding, ranks: list[int], job: JobState) -> Finding:
    """Blame the ranks that never reached the store-based barrier in which the others waited."""
    if finding.culprits or finding.cause != "rendezvous":
        return finding
    who = format.ranks(ranks)
    why = f"The barrier's count equals the number of ranks that logged their arrival, which leaves {who}."
    step = f"Read the last lines of {who}. If there are none, check that the node started and that WORLD_SIZE is right."
    return replace(
        finding,
        culprits=list(map(job.culprit, ranks)),
        headline=f"{who} did not reach the store-based barrier: {finding.headline}",
        evidence=[why, *finding.evidence],
        next_steps=[step, *finding.next_steps],
    )


def _from_timeouts(finding: Finding, logs: LogEvidence, job: JobState) -> Finding:
    """Claim no more than time-outs show: not who was absent from a part of the logs, nor who is wrong in a tie."""
    if logs.timeouts and finding.cause == "unknown" and not finding.culprits:
        if logs.may_lack_ranks:
            ending, step = "the logs do not show who held it up", "If a rank logged no time-out, read its last lines."
        else:
            ending, step = "no rank is missing", "Check `dmesg -T` on the nodes for a fault of a GPU or the network."
        evidence = [*map(format.sentence, logs.timeouts), *logs.quotes]
        return replace(finding, headline=f"{logs.timeouts[0]}; {ending}", evidence=evidence, next_steps=[step])
    waiters = {view.rank for view in job.ranks.values() if view.frontier.wait}
    is_tie = finding.cause == "collective_mismatch" and waiters <= finding.ranks
    return replace(finding, culprits=[]) if is_tie else finding


def _with_silent_peer(finding: Finding, peer: SilentPeer, job: JobState) -> Finding:
    known = log_signatures.table().get(peer.signature)
    if known is None or finding.culprits or finding.cause not in _UNEXPLAINED:
        return finding
    culprit = Culprit(node=peer.host) if peer.rank is None else job.culprit(peer.rank)
    name = f"rank {peer.rank}" if peer.rank is not None else peer.host
    address = f", which NCCL's own lines give as {name}," if peer.address not in (None, name) else ","
    why = f"All these errors are about {peer.address or name}{address} and it logged none itself."
    finding = as_signature_says(finding, known)
    steps = [] if peer.rank is not None else [f"Check whether {name} is up, and read its log and its `dmesg -T`."]
    return replace(
        finding,
        culprits=[culprit],
        headline=f"{name} did not answer: {finding.headline}",
        evidence=[why, *finding.evidence],
        next_steps=[*steps, *finding.next_steps],
    )


def _with_kernel_lines(finding: Finding | None, logs: LogEvidence, job: JobState) -> Finding | None:
    """Let a kernel's message explain a death that has no other cause. Without a job's log, it is the verdict."""
    lines = sorted((line for line in logs.kernel_lines if line.known), key=lambda line: line.precedence)
    if finding is None:
        return _by_kernel_line(_UNKNOWN_END, lines[0]) if lines and not logs.has_job_log else None
    for line in (line for line in lines if _fits(line, finding, job)):
        if line.known and line.known.cause == finding.cause:
            quote = f"The kernel logged: {line.text}"
            return replace(finding, evidence=[*finding.evidence[:1], quote, *finding.evidence[1:]])
        if finding.cause in ("unknown", "process_died", "data_loader"):
            return replace(_by_kernel_line(finding, line), kind=finding.kind)
    return finding


def _fits(line: LoggedLine, finding: Finding, job: JobState) -> bool:
    """Return whether the line can be about the culprits: nothing that is known of both contradicts it."""
    views = [job.ranks[rank] for rank in finding.ranks if rank in job.ranks]
    is_workers = finding.cause == "data_loader"  # the process that was killed is not the rank's own
    if is_workers and line.pid is None:
        return False
    places = (
        (line.host, {culprit.node for culprit in finding.culprits}),
        (line.pci_bus_id, {culprit.pci_bus_id for culprit in finding.culprits}),
        (None if is_workers else line.pid, {view.fixed.pid for view in views}),
    )
    return all(own is None or own in theirs or not any(theirs) for own, theirs in places)


def _by_kernel_line(finding: Finding, line: LoggedLine) -> Finding:
    assert line.known
    place = Culprit(node=line.host, pci_bus_id=line.pci_bus_id)
    named = [msgspec.structs.replace(culprit, node=culprit.node or line.host) for culprit in finding.culprits]
    finding = as_signature_says(finding, line.known)
    return replace(
        finding,
        culprits=named or ([place] if place != Culprit() else []),
        headline=(f"{format.ranks(finding.ranks)} failed: " if finding.ranks else "") + finding.headline,
        impact="" if finding.kind == "device_fault" and not finding.evidence else finding.impact,
        evidence=[f"The kernel logged: {line.text}", *finding.evidence],
    )


def _with_stop(finding: Finding | None, stop: Stop, logs: LogEvidence) -> Finding | None:
    """Return the verdict on a job that was ended from outside. An earlier hang or failure stays the cause."""
    known = stop.line.known
    if known is None:
        return finding
    quote = f"The log says: {stop.line.text}"
    is_lost_node = known.cause == "node_failure"
    # The ranks that get the scheduler's signal last can log their lost peers before it logs its reason.
    is_echo = finding and finding.cause in _UNEXPLAINED and (finding.kind == "crash" or is_lost_node)
    if finding and not (is_echo and known.cause != "cancelled"):
        return replace(finding, evidence=[*finding.evidence, f"Afterwards, {known.says}."])
    step = "" if logs.last_step is None else f" after step {logs.last_step:,}"
    stopped = as_signature_says(replace(_UNKNOWN_END, impact=f"it was stopped{step}", evidence=[quote]), known)
    if stop.has_later_steps:
        stopped = replace(stopped, evidence=[quote, _LATER_STEPS])
    if is_lost_node:
        host = stop.line.host
        headline = f"node {host} failed, which ended the job" if host else known.says
        return replace(
            stopped, culprits=[Culprit(node=host)] if host else [], headline=headline, impact=f"the job failed{step}"
        )
    return _by_idle_time(stopped, stop, step)


def _by_idle_time(stopped: Finding, stop: Stop, step: str) -> Finding:
    """Return the verdict on a stopped job, by how long it had made no step. `step` has the words for its last one."""
    seconds, is_on_one_clock = stop.idle_seconds, stop.is_on_one_clock
    if seconds is None or seconds < -tuning.LOGGED_HANG_SECONDS:  # a stop long before the last step is in another zone
        return replace(stopped, blind_spots=["the log's times do not show whether the job was still making steps"])
    if seconds <= max(tuning.LOGGED_HANG_SECONDS, tuning.LOGGED_HANG_MULTIPLE * stop.step_seconds):
        return stopped
    idle, usual = format.duration(seconds), format.duration(stop.step_seconds)
    watch = "Next time, start it with `stallwatch run`, which names the rank."
    if not is_on_one_clock and _may_be_zone_offset(seconds, stop.step_seconds):
        readings = (
            f"Its last step is dated {idle} before the stop. Either it hung for that long, or it trained to the end "
            "and writes its times in another time zone than the scheduler."
        )
        check = f"Compare the log's first time with `sacct -j JOB -o Start`. If they agree, the job had hung. {watch}"
        return replace(
            stopped,
            headline=f"{stopped.headline}; either it had hung for {idle}, or its log is in another time zone",
            evidence=[readings, *stopped.evidence],
            blind_spots=["the log does not show whether the job and the scheduler use the same time zone"],
            next_steps=[check, *stopped.next_steps],
        )
    return replace(
        stopped,
        kind="hang",
        cause="unknown",
        owner="unknown",
        headline=f"the job had hung{step}, and then {stopped.headline}",
        impact=f"no step for {idle}",
        lasted_seconds=seconds,
        evidence=[f"It logged a step at least every {usual}, and then none in its last {idle}.", *stopped.evidence],
        next_steps=advice.next_steps("unknown", instead=watch),
    )


def _may_be_zone_offset(idle_seconds: float, step_seconds: float) -> bool:
    """Return whether a job that trained up to its stop would show this gap, if its clock were in another time zone."""
    offsets = (*range(3600, int(tuning.MAX_ZONE_SECONDS) + 1, 3600), *(3600 * hours for hours in _ODD_ZONE_HOURS))
    # A job may log a step or two after the scheduler's signal.
    return any(-_SLACK_SECONDS <= idle_seconds - offset <= 2 * step_seconds + _SLACK_SECONDS for offset in offsets)

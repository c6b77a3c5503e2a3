"""Applies the site's settings to a finding: its overrides, and whether an eviction is worth a restart."""

from dataclasses import replace

from msgspec.structs import replace as replace_fields

from stallwatch.config.settings import Settings
from stallwatch.config.tables import Override
from stallwatch.devices import xids
from stallwatch.devices.status import Devices, Fault, Grade
from stallwatch.incident import EVICTIONS, RecommendedAction, Severity
from stallwatch.text import format

from ..state.job import JobState
from . import checkpoints
from .finding import Finding

_GRADES: dict[RecommendedAction, Grade] = {"evict": Grade.FATAL, "checkpoint_and_evict": Grade.FATAL}


def regraded(devices: Devices, settings: Settings) -> Devices:
    """Return the devices with the site's Xid overrides applied to the grades of their faults.

    This must come before the analysis, which ignores mild faults and takes the worst one as the cause.
    """

    def regrade(fault: Fault) -> Fault:
        symptom = fault.symptom
        override = None if symptom.xid is None else settings.xids.get(symptom.xid)
        if override is None:
            return fault
        grade = _GRADES.get(override.action, min(symptom.grade, Grade.SERIOUS)) if override.action else symptom.grade
        grade = max(grade, Grade.WARNING) if override.severity else grade
        cause = "xid" if grade and symptom.cause == xids.APPLICATION else symptom.cause
        return replace_fields(fault, symptom=replace_fields(symptom, grade=grade, cause=cause))

    return replace_fields(devices, faults=list(map(regrade, devices.faults))) if settings.xids else devices


def apply(finding: Finding, job: JobState | None, settings: Settings) -> Finding:
    """Return the finding with the site's overrides, and with what a restart of the job would cost."""
    by_xid = None if finding.xid is None else settings.xids.get(finding.xid)
    for subject, override in ((finding.cause, settings.causes.get(finding.cause)), (f"Xid {finding.xid}", by_xid)):
        finding = _overridden(finding, subject, override) if override else finding
    if job is None or not (job.has_processes and job.has_durations):  # the cost needs its checkpoints and its age
        return finding
    if finding.action in EVICTIONS and finding.slowdown:
        return _with_eviction_weighed(finding, job, settings, by_xid or settings.causes.get(finding.cause))
    if finding.kind in ("hang", "crash") and finding.severity != "info":
        lost_work = checkpoints.lost_work(job)
        return replace(finding, evidence=[*finding.evidence, lost_work], lost_work=lost_work)
    return finding


def _overridden(finding: Finding, subject: str, override: Override) -> Finding:
    """Return the finding with an override applied. An early warning gets no action, and only a node is evicted."""
    is_early = finding.severity == "info" and finding.kind != "device_fault"  # it may well be nothing
    action = override.action or finding.action
    has_node = any(culprit.node for culprit in finding.culprits) and not finding.rests_on_silence
    can_evict = finding.owner != "infrastructure" and has_node
    if (is_early and action != "none") or (action in EVICTIONS and not can_evict):
        action = finding.action
    severity: Severity = (
        finding.severity if is_early and finding.kind == "hang" else override.severity or finding.severity
    )
    if (action, severity) == (finding.action, finding.severity):
        return finding
    note = f"This site's settings for {subject} set the severity to {severity} and the action to {action}."
    return replace(finding, action=action, severity=severity, evidence=[*finding.evidence, note])


def _with_eviction_weighed(finding: Finding, job: JobState, settings: Settings, override: Override | None) -> Finding:
    """Keep a slow job's eviction only if staying slow would cost more than a restart."""
    rules, views = settings.remediation, job.distinct_views()
    # The job's remaining time is unknown. One that has run for long is likely to go on for long.
    horizon = max(rules.horizon_seconds, *(view.report.age for view in views))
    loss = finding.lost_share * horizon
    saving = max((view.saver.save_seconds or 0.0 for view in views if view.saver), default=0.0)
    restart = rules.restart_seconds + saving + job.start_up_seconds
    line = (
        f"Staying slow loses {format.duration(loss)} of the next {format.duration(horizon)}; "
        f"a restart costs about {format.duration(restart)}."
    )
    if loss > restart:
        lost = (
            [] if checkpoints.can_save(job) else [f"It cannot be asked for a checkpoint. {checkpoints.lost_work(job)}"]
        )
        return replace(finding, evidence=[*finding.evidence, line, *lost])
    severity = override.severity if override and override.severity else "ticket"
    evidence = [*finding.evidence, f"{line} An eviction would cost more than it saves."]
    return replace(finding, action="none", severity=severity, evidence=evidence)

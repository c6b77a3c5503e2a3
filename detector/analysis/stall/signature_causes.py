"""Explains a hang or a crash by the signatures of its ranks' errors, where no device has explained it."""

from dataclasses import replace

from stallwatch.incident import FAULT_FAMILIES

from ...log_signatures import Signature
from ...state.job import JobState
from ...state.rank_view import RankView
from .. import advice
from ..finding import Finding
from . import exit_status


def explain_by_signatures(finding: Finding, job: JobState) -> Finding:
    """Return the finding with what the table of signatures adds to it."""
    if finding.cause == "unknown" and not finding.culprits:
        return _by_victims(finding, job)
    if not job.is_final:  # a live job's rank stays its culprit, and only its node's hardware gets a node evicted
        return finding
    culprit_ranks = {culprit.rank for culprit in finding.culprits}
    blamed = (view for view in job.ranks.values() if view.culprit(None).rank in culprit_ranks)
    known = next((found for view in blamed if (found := _signature(view)) and found.role != "consequence"), None)
    if known is None:
        return finding
    if known.cause in FAULT_FAMILIES and finding.cause == known.cause:
        return replace(finding, severity="page", action="evict")
    if known.blames == "nobody":
        return replace(as_signature_says(finding, known), culprits=[])
    return replace(finding, kind="corruption") if known.kind == "corruption" else finding


def as_signature_says(finding: Finding, known: Signature) -> Finding:
    """Return the finding with a signature's cause, words and advice."""
    is_hang = finding.kind == "hang" and known.kind == "crash"  # its ranks went on waiting
    steps = advice.next_steps(known.cause, instead=known.next) or finding.next_steps
    kind = finding.kind if is_hang else known.kind
    return replace(finding, kind=kind, cause=known.cause, owner=known.owner, headline=known.says, next_steps=steps)


def _signature(view: RankView) -> Signature | None:
    return exit_status.signature_of(view.ending.raised) if view.ending and view.ending.raised else None


def _by_victims(finding: Finding, job: JobState) -> Finding:
    """Say what the victims lost, if only victims failed. For a plain time-out, the ranks' positions say more."""
    errors = [(known, view) for view in job.ranks.values() if (known := _signature(view)) and known.says]
    known, view = min(errors, key=lambda error: error[0].precedence, default=(None, None))
    if known is None or view is None or known.role != "consequence":
        return finding
    if known.cause == "unknown" and (finding.kind == known.kind == "hang" or not job.is_final):
        return finding
    assert view.ending and view.ending.raised
    quote = f"{view.title}: {exit_status.quote(exit_status.own_exception(view.ending.raised))}"
    explained = replace(as_signature_says(finding, known), evidence=[quote, *finding.evidence[:1]])
    return explained if job.is_final else replace(explained, kind=finding.kind)

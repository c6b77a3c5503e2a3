"""Evaluates an export again, with the settings of the site that it came from."""

from typing import Any

from msgspec.structs import replace
from pydantic import ValidationError

from stallwatch.config.settings import Settings
from stallwatch.config.tables import Override
from stallwatch.config.thresholds import Thresholds
from stallwatch.errors import StallwatchError
from stallwatch.incident import Incident

from ..evidence.restore import restored_hardware, restored_job
from ..evidence.snapshot import Export
from ..incidents.tracked import fault_scopes_of, topic_of
from ..incidents.tracker import IncidentTracker
from ..state.cluster import ClusterState
from .evaluate import evaluate


def replay_export(export: Export, settings: Settings) -> list[Incident]:
    """Return the incidents that the export's snapshot gives about the same job or devices as the original.

    Whatever else the snapshot shows belongs to another incident. Raises StallwatchError if its settings are damaged.
    """
    snapshot, original = export.snapshot, export.incident
    settings = _settings_of(snapshot.settings, settings)
    tracker = IncidentTracker(settings.gpu_hour_price)
    subject = restored_job(snapshot.subject) if snapshot.subject else None
    if subject is None:
        # A fault may be too recent to open an incident and yet have changed an open one, so start with one open.
        blank = replace(original, status="open", severity="info", cost=None, remediation=[], timeline=[])
        tracker.adopt(blank, "", [], snapshot.now)
        tracker[blank.id].seeks_attempt = False
    jobs = [job for job in (subject, *map(restored_job, snapshot.other_jobs)) if job and job.ranks]
    cluster = ClusterState(restored_hardware(snapshot.nodes, snapshot.now), jobs, snapshot.now, settings.thresholds)
    found = [item.tracked for item in evaluate(cluster, subject, settings, tracker, snapshot.memory)]
    found = [item for item in found if item.proven_verdict and (item.attempt is None) == (subject is None)]
    if subject is None and (parts := fault_scopes_of(original.cause, original.culprits)):
        return [item.incident for item in found if item.fault_scopes & parts]
    return [item.incident for item in found if item.topic == topic_of(original.kind, original.cause)]


def verdict_key(incident: Incident) -> tuple[object, ...]:
    """Return the parts of a verdict that must be equal for a replay to count as the same verdict."""
    ranks = [culprit.rank for culprit in incident.culprits]
    return incident.kind, incident.cause, incident.owner, incident.severity, incident.action, ranks


def _settings_of(exported: dict[str, Any], local: Settings) -> Settings:
    """Return the local settings with the export's thresholds, remediation rules and overrides in their place."""
    try:
        thresholds = {name: value for name, value in exported["thresholds"].items() if name in Thresholds.model_fields}
        rules = {name: value for name, value in exported["remediation"].items() if hasattr(local.remediation, name)}
        return local.model_copy(
            update={
                "thresholds": Thresholds(**thresholds),
                "remediation": type(local.remediation)(**rules),
                "causes": {cause: Override(**override) for cause, override in exported["causes"].items()},
                "xids": {int(code): Override(**override) for code, override in exported["xids"].items()},
            }
        )
    except (KeyError, TypeError, ValueError, AttributeError, ValidationError) as error:
        raise StallwatchError(f"the export's settings are damaged: {error}") from None

"""Prometheus alert rules.

Most are about Stallwatch itself. The detector notifies of incidents, but cannot report that it is down.
"""

from typing import Final

from stallwatch import metrics as m
from stallwatch.text.links import RUNBOOK_PAGE

from .copies import without_copies

_ACTIVE = f"{m.DETECTOR_ACTIVE.name} == 1"
_KNOWN = f"max_over_time({m.DETECTOR_ACTIVE.name}[1d])"
_STUCK = f"{m.OUTBOX_AGE.name} > 300"
_PAGES = f'{m.INCIDENT_INFO.name}{{severity="page"}}'
# The rules are the same at every site, so they ask the alert's own detector where its explorer is.
_EXPLORER = f"{m.EXPLORER_INFO.name}{{job=%q,instance=%q}}"
_RUNBOOK = (
    '{{ with printf "' + _EXPLORER + '" $labels.job $labels.instance | query }}'
    '{{ . | first | label "url" }}/' + RUNBOOK_PAGE + "?cause={{ $labels.cause }}{{ end }}"
)


def _alert(name: str, severity: str, duration: str, expression: str, summary: str, **notes: str) -> dict[str, object]:
    about = {"labels": {"severity": severity}, "annotations": {"summary": summary, **notes}}
    return {"alert": f"Stallwatch{name}", "expr": without_copies(expression), "for": duration, **about}


RULES: Final = [
    _alert(
        "DetectorAbsent",
        "page",
        "2m",
        f"absent({_ACTIVE})",
        "Prometheus finds no active Stallwatch detector, so jobs may not be monitored. Check that one is running.",
    ),
    _alert(
        "DetectorDown",
        "page",
        "2m",
        f"(max by (job, partition) ({_KNOWN}) unless on (job, partition) {_ACTIVE}) and on () {_ACTIVE}",
        "Partition {{ $labels.partition }} has no active detector, so its jobs are not monitored.",
    ),
    _alert(
        "StandbyDown",
        "ticket",
        "15m",
        f"{_KNOWN} and on (job, instance) up == 0 and on (job, partition) {_ACTIVE}",
        "The detector at {{ $labels.instance }} is down. Another is active, so jobs are still monitored.",
    ),
    _alert(
        "ExportersAbsent",
        "ticket",
        "5m",
        f"absent({m.NODE_INFO.name})",
        "Prometheus finds no Stallwatch exporter, so the dashboards are empty. Check its scrape targets.",
    ),
    _alert(
        "DetectorFailing",
        "page",
        "2m",
        f'increase({m.DETECTOR_ERRORS.name}{{part!="exhibits"}}[2m]) > 0',
        "The detector's {{ $labels.part }} keeps failing. Its log has the cause.",
    ),
    _alert(
        "DetectorUnreachable",
        "page",
        "5m",
        f"avg({m.DETECTOR_UP.name}) < 0.5 and on () {m.WATCHED_TIME.name}",
        "The detector is running, but most exporters cannot report to it. Check their detector URL and token.",
    ),
    _alert(
        "ExporterSilent",
        "ticket",
        "5m",
        f"{m.EXPORTER_UP.name} == 0",
        "No report from the exporter on {{ $labels.node }}. Check that the node and its exporter are up.",
    ),
    _alert(
        "NodeBlind",
        "ticket",
        "15m",
        f"{m.NODE_BLIND.name} == 1 unless {m.EXPORTER_UP.name} == 0",
        "{{ $labels.node }} is not fully monitored. `stallwatch top` says what cannot be read.",
    ),
    _alert(
        "RanksBlind",
        "ticket",
        "10m",
        f"{m.BLIND_RANKS.name} > 0",
        "Some ranks of {{ $labels.training_job }} are not monitored. `stallwatch top` says why.",
    ),
    _alert(
        "RouteStuck",
        "page",
        "0m",
        _STUCK,
        "Route {{ $labels.route }} has had a notification waiting for over 5 minutes. Check its receiver.",
    ),
    _alert(
        "MessageDropped",
        "ticket",
        "0m",
        f'increase({m.NOTIFICATIONS.name}{{result="dropped"}}[15m]) > 0',
        "Route {{ $labels.route }} has given up on a notification. The detector's log has the cause.",
    ),
    _alert(
        "PageUntold",
        "page",
        "0m",
        f"({_PAGES} unless on (job, instance) max by (job, instance) ({m.OUTBOX_AGE.name}) <= 300) "
        f"or ({_PAGES} and on (job, instance, incident) {m.UNROUTED.name})",
        "A page may have reached nobody: {{ $labels.kind }}, with cause {{ $labels.cause }}. "
        "Run: stallwatch incidents {{ $labels.incident }}",
        runbook_url=_RUNBOOK,
    ),
    _alert(
        "ActionsPaused",
        "ticket",
        "12h",
        f"{m.ACTIONS_PAUSED.name} == 1",
        "Evictions have been paused for 12 hours. To end the pause: stallwatch resume",
    ),
]

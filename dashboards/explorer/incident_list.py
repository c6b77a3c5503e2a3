"""The list of incidents, with its filters."""

from datetime import datetime, timedelta, timezone
from typing import Final, get_args

import streamlit as st

from stallwatch import wording
from stallwatch.incident import SEVERITIES, Incident, Kind, Owner

from .markup import Html, badge, heading, joined, link, note, table, tag, time_of, write

_MOST_ROWS = 200
_IN_URL: Final = "query-params"  # so that the back button and a shared link keep the filters
_PERIODS = {"Any time": None, "Last hour": 1, "Last 24 hours": 24, "Last 7 days": 168, "Last 30 days": 720}


def show(incidents: list[Incident]) -> None:
    if not incidents:
        _show_empty_state()
        return
    found = _filtered(incidents)
    hours = sum(item.cost.gpu_hours for item in found if item.cost and item.cost.has_gpus)
    lost = f", {wording.amount(hours)} GPU-hours lost" if hours else ""
    write(note(f"{len(found):,} of {wording.count(len(incidents), 'incident')}{lost}. Open ones come first."))
    write(incident_table(found) if found else note("No incident matches these filters."))


def incident_table(incidents: list[Incident]) -> Html:
    ordered = sorted(incidents, key=lambda item: -(item.status == "open") * (1 + SEVERITIES.index(item.severity)))
    rows = [
        (
            badge(item.severity, item.severity if item.status == "open" else "info"),
            item.status,
            link(item.summary, incident=item.id),
            item.owner,
            time_of(item.opened_at),
        )
        for item in ordered[:_MOST_ROWS]
    ]
    rest = note(f"The first {_MOST_ROWS} are shown. Filters reach the rest.") if len(ordered) > _MOST_ROWS else ""
    return joined([table(("Severity", "Status", "Incident", "Owner", "Opened"), rows, wide="Incident"), rest])


def _filtered(incidents: list[Incident]) -> list[Incident]:
    columns = st.columns([3, 2, 2, 2, 2, 2])
    words = columns[0].text_input("Search", placeholder="job, node, GPU, user, cause", key="search", bind=_IN_URL)
    status = columns[1].selectbox("Status", ("Any", "open", "resolved"), key="status", bind=_IN_URL)
    severities = columns[2].multiselect("Severity", SEVERITIES[::-1], placeholder="Any", key="severity", bind=_IN_URL)
    owners = columns[3].multiselect("Owner", get_args(Owner), placeholder="Any", key="owner", bind=_IN_URL)
    kinds = columns[4].multiselect("Kind", get_args(Kind), placeholder="Any", key="kind", bind=_IN_URL)
    hours = _PERIODS[columns[5].selectbox("Period", _PERIODS, key="period", bind=_IN_URL)]
    start = datetime.now(timezone.utc) - timedelta(hours=hours) if hours else None
    return [
        item
        for item in incidents
        if status in ("Any", item.status)
        and item.severity in (severities or SEVERITIES)
        and item.owner in (owners or [item.owner])
        and item.kind in (kinds or [item.kind])
        and not (start and item.resolved_at and item.resolved_at < start)
        and all(word in _searchable(item) for word in (words or "").lower().split())
    ]


def _searchable(incident: Incident) -> str:
    culprits = map(wording.culprit_line, incident.culprits)
    return " ".join(
        (incident.id, incident.job or "", incident.summary, incident.cause, *incident.labels.values(), *culprits)
    ).lower()


def _show_empty_state() -> None:
    write(
        heading("No incidents yet"),
        tag(
            "p",
            "They appear here as they open. To watch a job of your own, with this page's --state-dir or --detector:",
        ),
        tag("div", "stallwatch run -- torchrun --nproc-per-node 4 train.py", class_="sw-command"),
        tag("p", "To see what one looks like:"),
        tag("div", "stallwatch demo --explore", class_="sw-command"),
    )

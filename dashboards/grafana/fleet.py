"""The Fleet dashboard."""

from grafana_foundation_sdk.builders.dashboard import Dashboard
from grafana_foundation_sdk.builders.table import Panel as Table

from stallwatch import metrics as m

from . import panels
from . import recordings as r
from .panels import lines, listing, number, worst

_LOST_HOURS = f"sum(increase({m.LOST_TIME.name}[$__range])) / 3600"
_INCIDENT_COLUMNS = {"incident": "Incident", "severity": "Severity", "kind": "Kind", "cause": "Cause", "owner": "Owner"}


def open_incidents(selector: str = "") -> Table:
    columns = _INCIDENT_COLUMNS | {"training_job": "Job", "node": "Node", "Value": "Opened"}
    query = f"topk(100, {m.INCIDENT_INFO.name}{selector}) * 1000"
    return listing("Open incidents", "An id opens its verdict in the explorer.", query, columns, "dateTimeFromNow", 24)


def _goodput(window: str) -> str:
    lost, watched = (f"sum(increase({metric.name}[{window}]))" for metric in (m.LOST_TIME, m.WATCHED_TIME))
    return f"clamp_min(1 - {lost} / ({watched} > 0), 0)"


def _open(severity: str) -> str:
    return f'sum({m.OPEN_INCIDENTS.name}{{severity="{severity}"}})'


def board() -> Dashboard:
    board = panels.board("Fleet", "Incidents, losses and nodes, over all jobs.")
    goodput = "The share of the watched jobs' time that no incident cost. Queues and restarts are not in it."
    away = f"absent({m.WATCHED_TIME.name}) or vector(0)"
    unhealthy, blind = m.NODE_UNHEALTHY.name, m.NODE_BLIND.name
    for panel in (
        number("Detector away", "While it is, the other figures are unknown.", f"max({away})", "bool_yes_no", "purple"),
        number("Open pages", "Incidents that need a person now.", _open("page"), alarm="red"),
        number("Open tickets", "Incidents that can wait for the morning.", _open("ticket"), alarm="orange"),
        number("Unhealthy nodes", "A page or a ticket blames their hardware.", f"sum({unhealthy})", alarm="red"),
        number("Blind nodes", "Their exporter is silent, or cannot read something.", f"sum({blind})", alarm="purple"),
        number("Goodput", goodput, _goodput("$__range"), "percentunit", absent="no job seen"),
        number("GPU-hours lost", "In the chosen time, at one GPU to a rank.", _LOST_HOURS),
        number(
            "Money lost",
            "At the detector's gpu_hour_price.",
            f"{_LOST_HOURS} * max({m.PRICE.name})",
            "locale",
            absent="no price",
        ),
        open_incidents(),
        lines("Goodput", goodput, {"goodput": _goodput("5m")}, "percentunit").min(0).max(1),
        lines(
            "GPUs' worth of time being lost",
            "By whose fault it is.",
            {"{{owner}}": f"sum by (owner) (rate({m.LOST_TIME.name}[$__rate_interval]))"},
            "short",
        ),
        listing(
            "Unhealthy nodes",
            "The first 50.",
            f"topk(50, {unhealthy} == 1)",
            {"node": "Node", "Value": "Unhealthy"},
            "bool_yes_no",
            8,
        ),
        listing(
            "Blind nodes",
            "The first 50. `stallwatch top` says why.",
            f"topk(50, {blind} == 1)",
            {"node": "Node", "Value": "Blind"},
            "bool_yes_no",
            8,
        ),
        listing(
            "Largest jobs",
            "The first 50.",
            f"topk(50, sum by (training_job) ({r.JOB_NODES}))",
            {"training_job": "Job", "Value": "Ranks"},
            span=8,
        ),
        lines("Step time", "Of the ten jobs with the longest steps.", {"{{training_job}}": worst(r.STEP_SECONDS)}, "s"),
        lines(
            "Nodes",
            "Out: evicted by Stallwatch and not yet released.",
            {
                "unhealthy": f"sum({unhealthy})",
                "blind": f"sum({blind})",
                "out": f"sum({m.NODE_EVICTED.name}) or 0 * sum({blind})",
            },
            "short",
        ),
    ):
        board.with_panel(panel)
    return board

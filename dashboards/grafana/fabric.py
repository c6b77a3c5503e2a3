"""The Fabric dashboard."""

from grafana_foundation_sdk.builders.dashboard import Dashboard
from grafana_foundation_sdk.builders.timeseries import Panel

from stallwatch import metrics as m

from . import panels
from . import recordings as r
from .panels import lines, listing, number, worst

_PORT = "{{node}} {{device}}:{{port}}"
_COLUMNS = {"node": "Node", "device": "Device", "port": "Port"}


def _worst_ports(title: str, meaning: str, series: str, unit: str = "ops") -> Panel:
    return lines(title, f"{meaning} The ten worst ports.", {_PORT: worst(series)}, unit)


def board() -> Dashboard:
    board = panels.board("Fabric", "The RDMA ports of all nodes.")
    downed = r.on_node(f"increase({m.PORT_COUNTERS['link_downed'].name}[$__range])", "node, device, port")
    gone = f"sum(max_over_time({r.PORT_UP}[$__range]) - {r.PORT_UP})"
    figures = (
        number("Ports up", "Active now.", f"sum({r.PORT_UP})"),
        number("Ports gone down", "Active in the chosen time, and not now.", gone, alarm="red"),
        number("Ports that flapped", "In the chosen time.", f"sum({downed} > bool 0)", alarm="orange"),
        number("Retransmissions", "On all ports.", f"sum({r.RETRANSMISSIONS})", "ops"),
    )
    for panel in (
        *(figure.span(6) for figure in figures),
        lines(
            "Traffic against line rate",
            "The sum of all active ports.",
            {
                "sent": f"sum({r.SENT})",
                "received": f"sum({r.RECEIVED})",
                "line rate": f"sum({r.LINE_RATE} * {r.PORT_UP})",
            },
            "Bps",
        ),
        _worst_ports("Busiest ports", "The busier direction, as a share of the line rate.", r.LOAD, "percentunit"),
        _worst_ports("Retransmissions", "A victim's port shows them too.", r.RETRANSMISSIONS),
        _worst_ports("Congestion marks", "RoCE's ECN marks and notifications.", r.CONGESTION),
        _worst_ports("Waiting to transmit", "InfiniBand's sign of congestion, in ticks.", r.WAITS),
        _worst_ports("Link errors", "Of the cable and the link.", r.ERRORS),
        _worst_ports("Discards", "Packets dropped.", r.DISCARDS),
        _worst_ports("Flaps", "Times that a link went down.", r.DROPS),
        listing("Most flaps", "In the chosen time.", f"topk(20, round({downed}))", _COLUMNS | {"Value": "Flaps"}),
        listing(
            "Slowest links",
            "Of the active ports.",
            f"bottomk(20, {r.LINE_RATE} and {r.PORT_UP} == 1)",
            _COLUMNS | {"Value": "Rate"},
            "Bps",
        ),
    ):
        board.with_panel(panel)
    return board

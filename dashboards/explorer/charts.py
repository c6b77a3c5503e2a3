"""An exhibit as Graphviz and Vega-Lite. Only `wait_graph` is given users' text."""

import html
import textwrap
from typing import Any

from stallwatch.exhibit import Heatmap, Party, Series, Waits
from stallwatch.terminal import printable

Spec = dict[str, Any]

_CULPRIT, _PEERS = "#d62d2d", "#6e7887"
_FILLS = {"culprit": ("#fbe0e0", _CULPRIT), "waiting": ("#e3ecfb", "#2f6fde"), "unseen": ("#ece3f8", "#8454c4")}
_LABEL_CHARACTERS = 36
_AXIS_PIXELS = 110
_LEAST_LATE_RATIO = 0.2  # of a step; with a scale that always fits, noise would look like a fault


def wait_graph(waits: Waits) -> str:
    nodes = [f"p{index} {_box(party)};" for index, party in enumerate(waits.parties)]
    edges = [f"p{source} -> p{target};" for source, target in waits.edges]
    style = (
        'graph [rankdir=LR, bgcolor=transparent, nodesep=0.2, ranksep=0.6]; edge [color="#8a93a2", penwidth=1.4];'
        'node [shape=box, style="rounded,filled", fontname=Helvetica, fontsize=10, fontcolor="#1c2330"];'
        'node [margin="0.25,0.1"];'
    )
    return f"digraph {{ {style} {' '.join((*nodes, *edges))} }}"


def _box(party: Party) -> str:
    fill, line = _FILLS.get(party.role, ("#eceef1", _PEERS))
    title = party.ranks if party.count <= 2 else f"{party.count:,} ranks"
    lines = [*_wrapped(party.doing), *(_wrapped(party.ranks.removeprefix("ranks ")) if party.count > 2 else ())]
    title += " (culprit)" if party.role == "culprit" else ""
    return f'[label=<<b>{title}</b><br/>{"<br/>".join(lines)}>, fillcolor="{fill}", color="{line}", tooltip=" "]'


def _wrapped(text: str) -> list[str]:
    lines = textwrap.wrap(printable(text), _LABEL_CHARACTERS, max_lines=3, placeholder=" …", break_on_hyphens=False)
    return [html.escape(line).replace("\\", "\\\\") for line in lines]


def heatmap(table: Heatmap) -> Spec:
    names = [band.ranks + " ▶" * band.is_culprit for band in table.bands]
    ends = [*table.steps[1:], 2 * table.steps[-1] - table.steps[-2]]
    cells = [
        {"ranks": name, "step": step, "end": end, "late": round(late * 1000, 1)}
        for name, band in zip(names, table.bands, strict=True)
        for step, end, late in zip(table.steps, ends, band.late_seconds, strict=True)
        if late is not None
    ]
    ordered = sorted(float(str(cell["late"])) for cell in cells)
    top = max(ordered[-1 - len(ordered) // 500], _LEAST_LATE_RATIO * table.step_seconds * 1000)
    scale = {"domain": [0, top], "range": ["#eef1f5", _CULPRIT], "clamp": True, "interpolate": "rgb"}
    steps = {"domain": [table.steps[0], ends[-1]], "nice": False}
    return {
        "data": {"values": cells},
        "height": {"step": 24 if len(names) <= 8 else 13},
        "mark": {"type": "rect", "aria": False},
        "encoding": {
            "x": {
                "field": "step",
                "type": "quantitative",
                "title": "step",
                "scale": steps,
                "axis": {"grid": False, "format": ",d"},
            },
            "x2": {"field": "end"},
            "y": {
                "field": "ranks",
                "type": "ordinal",
                "scale": {"domain": names},
                "title": None,
                "axis": {"minExtent": _AXIS_PIXELS, "labelOverlap": False},
            },
            "color": {"field": "late", "type": "quantitative", "title": "ms late", "scale": scale},
            "tooltip": [{"field": "ranks"}, {"field": "step"}, {"field": "late", "title": "ms late"}],
        },
        "usermeta": {"embedOptions": {"renderer": "canvas"}},
    }


def comparison(panels: list[Series]) -> Spec:
    """One under the other, on one time axis."""
    times = [0.0, *(second for panel in panels for second in panel.seconds)]
    domain = [min(times), max(times)]
    return {"vconcat": [_panel(panel, domain, panel is panels[-1]) for panel in panels], "spacing": 14}


def _panel(series: Series, domain: list[float], is_last: bool) -> Spec:
    rows = [
        {"s": second, "culprit": own, **dict(zip(("low", "median", "high"), spread or (None,) * 3, strict=True))}
        for second, own, spread in zip(series.seconds, series.culprit, series.peers, strict=True)
    ]
    axis = {"labels": is_last, "title": "seconds from the incident's opening" if is_last else None}
    x = {"field": "s", "type": "quantitative", "scale": {"domain": domain, "nice": False}, "axis": axis}
    highest = max((value for row in rows for name in ("culprit", "high") if (value := row[name])), default=1.0)

    def layer(mark: Spec, field: str, **more: Spec) -> Spec:
        y = {
            "field": field,
            "type": "quantitative",
            "title": None,
            "scale": {"domain": [0, 1.1 * highest], "nice": False},
        }
        y["axis"] = {"minExtent": 50, "tickCount": 3}
        return {"mark": {**mark, "aria": False}, "encoding": {"x": x, "y": y, **more}}

    return {
        "title": {"text": series.title, "anchor": "start", "fontSize": 13, "offset": 2},
        "height": 64,
        "data": {"values": rows},
        "layer": [
            layer({"type": "area", "color": _PEERS, "opacity": 0.2}, "low", y2={"field": "high"}),
            layer({"type": "line", "color": _PEERS, "strokeWidth": 1.5}, "median"),
            layer({"type": "line", "color": _CULPRIT, "strokeWidth": 2, "tooltip": True}, "culprit"),
            {
                "data": {"values": [{"s": 0}]},
                "mark": {"type": "rule", "color": _PEERS, "strokeDash": [3, 3]},
                "encoding": {"x": x},
            },
        ],
    }

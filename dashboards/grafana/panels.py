"""Builders for the four kinds of panel, and for the parts that every dashboard has."""

from collections.abc import Mapping
from typing import Any, Final

from grafana_foundation_sdk.builders import common as options
from grafana_foundation_sdk.builders import dashboard, heatmap, prometheus, stat, table, timeseries
from grafana_foundation_sdk.models import common
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.heatmap import HeatmapColorMode, HeatmapColorScale
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from stallwatch import metrics

from .copies import without_copies

TO_JOB: Final = "/d/stallwatch-job?var-job=${VALUE:percentencode}&${__url_time_range}&${source:queryparam}"
TO_NODE: Final = "/d/stallwatch-node?var-node=${VALUE:percentencode}&${__url_time_range}&${source:queryparam}"
TO_INCIDENT: Final = "${explorer:raw}/?incident=${VALUE:percentencode}"

_SOURCE = common.DataSourceRef(type_val="prometheus", uid="${source}")
_LINKS = {"training_job": TO_JOB, "node": TO_NODE, "incident": TO_INCIDENT}
_AXIS_PIXELS = 80  # the same on every panel, so that their time axes line up


def worst(series: str, most: int = 10) -> str:
    """Return a query for the `most` series with the highest peaks in the dashboard's time range.

    A plain `topk` chooses again at every point, and ends up drawing them all.
    """
    return f"{series} and topk({most}, max_over_time({series}[$__range] @ end()))"


def board(name: str, description: str, explorer_path: str = "") -> dashboard.Dashboard:
    """Return an empty dashboard with the common links, variables and annotations."""
    others = dashboard.DashboardLink("Dashboards").type(model.DashboardLinkType.DASHBOARDS).tags(["stallwatch"])
    explorer = dashboard.DashboardLink("Explorer").type(model.DashboardLinkType.LINK).icon("external link")
    incidents = (
        dashboard.AnnotationQuery()
        .name("Incidents")
        .datasource(common.DataSourceRef(type_val="grafana", uid="-- Grafana --"))
        .icon_color("red")
        .target(dashboard.AnnotationTarget().type("tags").tags(["stallwatch"]).limit(100))  # type: ignore[arg-type]
    )
    return (
        dashboard.Dashboard(f"Stallwatch: {name}")
        .uid(f"stallwatch-{name.lower()}")
        .description(description)
        .tags(["stallwatch"])
        .time("now-1h", "now")
        .refresh("30s")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .link(others.keep_time(True))
        .link(explorer.url(f"${{explorer:raw}}/{explorer_path}").target_blank(True))
        .annotation(incidents)
        .with_variable(dashboard.DatasourceVariable("source").label("Data source").type("prometheus"))
        .with_variable(
            label_variable("explorer", metrics.EXPLORER_INFO.name, "url").hide(model.VariableHide.HIDE_VARIABLE)
        )
    )


def label_variable(name: str, metric: str, label: str) -> dashboard.QueryVariable:
    """Return a dashboard variable that offers the values of a metric's label."""
    return (
        dashboard.QueryVariable(name)
        .label(name.capitalize())
        .datasource(_SOURCE)
        .query(f"label_values({metric}, {label})")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.NATURAL_ASC)
    )


def stat_panel(
    title: str, description: str, query: str, unit: str = "short", alarm: str = "", absent: str = "not seen"
) -> stat.Panel:
    """Return a panel with one number, which turns the colour `alarm` from 1 up.

    It is never green, since zero may only mean that nothing is monitored.
    """
    steps = [model.Threshold(None, "text"), *([model.Threshold(1, alarm)] if alarm else [])]
    return (
        stat.Panel()
        .title(title)
        .description(description)
        .datasource(_SOURCE)
        .with_target(_query(query).instant())
        .unit(unit)
        .no_value(absent)
        .thresholds(dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps))
        .graph_mode(common.BigValueGraphMode.NONE)
        .reduce_options(options.ReduceDataOptions().calcs(["lastNotNull"]))
        .span(3)
        .height(4)
    )


def line_panel(
    title: str, description: str, queries: Mapping[str, str], unit: str, span: int = 12, height: int = 7
) -> timeseries.Panel:
    """Return a chart over time. `queries` maps each legend to its query."""
    legend = options.VizLegendOptions().show_legend(True).placement(common.LegendPlacement.BOTTOM)
    tooltip = options.VizTooltipOptions().mode(common.TooltipDisplayMode.MULTI).sort(common.SortOrder.DESCENDING)
    panel = (
        timeseries.Panel()
        .title(title)
        .description(description)
        .datasource(_SOURCE)
        .unit(unit)
        .span(span)
        .height(height)
    )
    for ref_id, (name, query) in zip("ABCDEF", queries.items(), strict=False):
        panel.with_target(_query(query, ref_id).legend_format(name).range())
    for label, url in _LINKS.items():
        if any(f"{{{{{label}}}}}" in name for name in queries):
            link = dashboard.DashboardLink(f"Open this {label.removeprefix('training_')}").type(
                model.DashboardLinkType.LINK
            )
            panel.data_links([link.url(url.replace("VALUE", f"__field.labels.{label}"))])
    return (
        panel.legend(legend.display_mode(common.LegendDisplayMode.LIST))
        .tooltip(tooltip)
        .show_points(common.VisibilityMode.NEVER)
        .axis_width(_AXIS_PIXELS)
    )


def table_panel(
    title: str, description: str, query: str, columns: Mapping[str, str], unit: str = "short", span: int = 12
) -> table.Panel:
    """Return a table, highest value first. `columns` maps labels to titles, with `Value` for the sample."""
    layout: dict[str, Any] = {"renameByName": columns, "indexByName": {name: at for at, name in enumerate(columns)}}
    panel = (
        table.Panel()
        .title(title)
        .description(description)
        .datasource(_SOURCE)
        .with_target(_query(query).instant().format(PromQueryFormat.TABLE))
        .with_transformation(
            model.DataTransformerConfig("filterFieldsByName", options={"include": {"names": list(columns)}})
        )
        .with_transformation(model.DataTransformerConfig("organize", options=layout))
        .cell_options(common.TableAutoCellOptions())
        .sort_by([options.TableSortByFieldState().display_name(columns["Value"]).desc(True)])
        .override_by_name(columns["Value"], [model.DynamicConfigValue("unit", unit)])
        .span(span)
        .height(8)
    )
    for label in filter(_LINKS.__contains__, columns):
        link = {
            "title": "Open",
            "url": _LINKS[label].replace("VALUE", "__value.raw"),
            "targetBlank": label == "incident",
        }
        panel.override_by_name(columns[label], [model.DynamicConfigValue("links", [link])])
    return panel


def heatmap_panel(title: str, description: str, query: str, legend: str, unit: str) -> heatmap.Panel:
    """Return a heatmap with a row for each series."""
    return (
        heatmap.Panel()
        .title(title)
        .description(description)
        .datasource(_SOURCE)
        .with_target(_query(query).legend_format(legend).range())
        .max_data_points(200)
        .calculate(False)
        .rows_frame(heatmap.RowsHeatmapOptions().layout(common.HeatmapCellLayout.UNKNOWN))
        .color(
            heatmap.HeatmapColorOptions()
            .mode(HeatmapColorMode.OPACITY)
            .scale(HeatmapColorScale.LINEAR)
            .exponent(1)
            .fill("red")
            .scheme("Reds")
            .steps(64)
            .min(0)
        )
        .cell_values(heatmap.CellValues().unit(unit))
        .y_axis(heatmap.YAxisConfig().axis_width(_AXIS_PIXELS))
        .show_legend()
        .span(24)
        .height(11)
    )


def _query(expression: str, name: str = "A") -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(_SOURCE).expr(without_copies(expression)).ref_id(name)

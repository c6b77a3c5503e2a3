"""The Node dashboard."""

from grafana_foundation_sdk.builders.dashboard import Dashboard

from stallwatch import metrics as m

from . import panels
from . import recordings as r
from .fleet import open_incidents
from .panels import lines, listing, number

_NODE = '{node="$node"}'
_GPU = "GPU {{gpu}}"
_PORT = "{{device}}:{{port}}"


def _by_gpu(expression: str, by: str = "gpu") -> str:
    """Its GPUs' series, with their index in place of their UUID."""
    gpus = f"{m.GPU_INFO.name} and on (job, instance) {m.NODE_INFO.name}{_NODE}"
    return f"max by ({by}) ({expression} * on (job, instance, gpu_uuid) group_left (gpu) ({gpus}))"


def _level(name: str, selector: str = "", by: str = "gpu") -> str:
    return _by_gpu(m.GPU_VALUES[name].name + selector, by)


def _rate(name: str, by: str = "gpu") -> str:
    return _by_gpu(f"rate({m.GPU_VALUES[name].name}[$__rate_interval])", by)


def board() -> Dashboard:
    board = panels.board("Node", "One node's GPUs and ports.", "nodes?node=${node:percentencode}")
    board.with_variable(panels.choice("node", m.NODE_INFO.name, "node"))
    is_read = f"0 * sum({_by_gpu(m.GPU_UP.name)})"
    xids = r.on_node(m.GPU_XIDS.name, "gpu_uuid, xid", _NODE)
    throttled = _level("throttled", '{reason!~"idle|application_clocks|display_clocks"}', "gpu, reason")
    figures = (
        number("GPUs not answering", "NVML cannot read them.", f"sum(1 - {_by_gpu(m.GPU_UP.name)})", alarm="red"),
        number(
            "Unhealthy",
            "A page or a ticket blames its hardware.",
            f"max({m.NODE_UNHEALTHY.name}{_NODE})",
            "bool_yes_no",
            "red",
        ),
        number(
            "Blind",
            "Its exporter is silent, or cannot read something.",
            f"max({m.NODE_BLIND.name}{_NODE})",
            "bool_yes_no",
            "purple",
        ),
        number("Hottest GPU", "Of the chips.", f"max({_level('temperature_celsius')})", "celsius"),
    )
    for panel in (
        *(figure.span(6) for figure in figures),
        lines("Temperature", "Of the chip.", {_GPU: _level("temperature_celsius")}, "celsius"),
        lines(
            "Memory temperature", "Not every model reports it.", {_GPU: _level("memory_temperature_celsius")}, "celsius"
        ),
        lines(
            "SM clock",
            "A starved GPU clocks down too, so this alone proves nothing.",
            {_GPU: _level("sm_clock_hertz")},
            "hertz",
        ),
        lines(
            "Throttle reasons",
            "How many GPUs each reason holds down. The power cap is normal under load.",
            {"{{reason}}": f"sum by (reason) ({throttled})"},
            "short",
        ),
        lines(
            "Power",
            "It falls when a GPU waits.",
            {_GPU: _level("power_watts"), "limit": f"min({_level('power_limit_watts')})"},
            "watt",
        ),
        lines(
            "ECC errors",
            "Since the driver was loaded.",
            {
                f"{_GPU} {{{{type}}}}": f"{_level('ecc_errors_total', by='gpu, type')} > 0",
                "all": f"sum({_level('ecc_errors_total', by='gpu, type')})",
            },
            "short",
        ),
        lines(
            "Xids",
            "Since the exporter began. A burst counts once.",
            {"Xid {{xid}} on {{gpu_uuid}}": xids, "all": f"sum({xids}) or {is_read}"},
            "short",
        ),
        lines(
            "Remapped rows",
            "In the GPU's life.",
            {_GPU: f"sum by (gpu) ({_level('remapped_rows_total', by='gpu, type')})"},
            "short",
        ),
        lines("NVLink traffic", "Sent over all links.", {_GPU: _rate("nvlink_transmit_bytes_total")}, "Bps", 8),
        lines(
            "NVLinks up",
            "Like GPUs have the same number.",
            {_GPU: f"sum by (gpu) ({_level('nvlink_up', by='gpu, link')})"},
            "short",
            8,
        ),
        lines(
            "NVLink errors",
            "Of all types.",
            {_GPU: f"sum by (gpu) ({_rate('nvlink_errors_total', 'gpu, type')})"},
            "ops",
            8,
        ),
        lines("PCIe width", "Lanes in use. It may fall when idle.", {_GPU: _level("pcie_link_width")}, "short", 8),
        lines("PCIe generation", "It may fall when idle.", {_GPU: _level("pcie_link_generation")}, "short", 8),
        lines("PCIe replays", "Packets sent again.", {_GPU: _rate("pcie_replays_total")}, "ops", 8),
        lines("Port traffic against line rate", "The busier direction.", {_PORT: r.LOAD + _NODE}, "percentunit"),
        lines("Port retransmissions", "Signs of packets sent again.", {_PORT: r.RETRANSMISSIONS + _NODE}, "ops"),
        listing("Jobs", "That run here.", r.JOB_NODES + _NODE, {"training_job": "Job", "Value": "Ranks"}, span=24),
        open_incidents(_NODE),
    ):
        board.with_panel(panel)
    return board

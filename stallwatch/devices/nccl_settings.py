"""A job's NCCL settings, checked against the hardware that is there."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from .status import PortStatus


class Conflict(NamedTuple):
    cause: str
    text: str
    fix: str


def selects(setting: str, name: str, port: str | None = None) -> bool:
    """NCCL's lists: `^` excludes, `=` asks for whole names, and otherwise `mlx5_1` also matches `mlx5_10`."""
    excludes = setting.startswith("^")
    setting = setting.removeprefix("^")
    is_exact = setting.startswith("=")
    entries = [entry.split(":") for entry in setting.removeprefix("=").split(",") if entry]
    if not entries:
        return True
    return excludes != any(
        (name == entry[0] if is_exact else name.startswith(entry[0]))
        and (port is None or entry[1:2] in ([], [""], [port]))
        for entry in entries
    )


def is_on(value: str | None) -> bool:
    try:
        return int((value or "").strip(), 0) != 0
    except ValueError:
        return False


def chosen_ports(settings: Mapping[str, str], ports: Collection[PortStatus]) -> list[PortStatus]:
    choice = settings.get("NCCL_IB_HCA", "")
    return [port for port in ports if selects(choice, *port.name.rsplit(":", 1))]


def turns_rdma_off(settings: Mapping[str, str]) -> str | None:
    """The setting that does, as it is written."""
    if settings.get("NCCL_NET", "").lower() == "socket":
        return "NCCL_NET=Socket"
    return f"NCCL_IB_DISABLE={settings['NCCL_IB_DISABLE']}" if is_on(settings.get("NCCL_IB_DISABLE")) else None


def rdma_conflict(settings: Mapping[str, str], ports: Collection[PortStatus]) -> Conflict | None:
    """Matters only to a job on several nodes."""
    active = [port for port in ports if port.is_active]
    # EFA is reached through a plug-in, to which the IB settings may mean nothing.
    verbs = [port for port in active if port.link_layer != "Unknown"]
    setting = turns_rdma_off(settings)
    if setting and (verbs or (active and setting.startswith("NCCL_NET"))):
        text = f"{setting} turns RDMA off, although {_names(verbs or active)} active"
        return Conflict("socket_fallback", text, f"Unset {setting.partition('=')[0]}.")
    if verbs and not settings.get("NCCL_NET") and not chosen_ports(settings, verbs):
        text = f"NCCL_IB_HCA={settings['NCCL_IB_HCA']} selects no active port, although {_names(verbs)} active"
        return Conflict("socket_fallback", text, "Name active adapters in NCCL_IB_HCA, or unset it.")
    return None


def nvlink_conflict(settings: Mapping[str, str]) -> Conflict | None:
    """Matters only where NVLink joins two of the job's GPUs."""
    is_local = settings.get("NCCL_P2P_LEVEL", "").upper() in ("LOC", "0")
    name = "NCCL_P2P_DISABLE" if is_on(settings.get("NCCL_P2P_DISABLE")) else "NCCL_P2P_LEVEL" if is_local else None
    if name is None:
        return None
    return Conflict(
        "nvlink_unused", f"{name}={settings[name]} keeps GPUs off the NVLinks between them", f"Unset {name}."
    )


def interface_conflict(settings: Mapping[str, str], interfaces: Collection[str]) -> Conflict | None:
    choice = settings.get("NCCL_SOCKET_IFNAME")
    if not choice or not interfaces or any(selects(choice, name) for name in interfaces):
        return None
    text = f"NCCL_SOCKET_IFNAME={choice} matches none of the interfaces {', '.join(sorted(interfaces)[:8])}"
    return Conflict("nccl_setting", text, "Name an interface that exists in NCCL_SOCKET_IFNAME, or unset it.")


def _names(ports: list[PortStatus]) -> str:
    return f"{ports[0].name} is" if len(ports) == 1 else f"{len(ports)} ports are"

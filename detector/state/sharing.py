"""Lets the reports of a large job share what they have in common. As they are decoded, each has its own copy."""

from functools import lru_cache
from sys import intern
from typing import TypeVar

from msgspec.structs import replace

from stallwatch.devices.status import Devices
from stallwatch.protocol.batch import Frontier, Identity, Operation, Wait

_Value = TypeVar("_Value")

_KEPT = 4096  # the ranks that have something in common mostly report one after another


@lru_cache(maxsize=_KEPT)
def shared(value: _Value) -> _Value:
    """Return one object for all equal values, which must be hashable and never change."""
    return value


def shared_texts(texts: dict[str, str]) -> dict[str, str]:
    return _texts(tuple(texts.items()))


@lru_cache(maxsize=_KEPT)
def _texts(items: tuple[tuple[str, str], ...]) -> dict[str, str]:
    return {intern(key): intern(text) for key, text in items}


def shared_identity(identity: Identity) -> Identity:
    texts = ("job", "node", "launch", "gpu_uuid", "gpu_model", "torch_version", "name", "rendezvous")
    same = {name: intern(text) for name in texts if (text := getattr(identity, name))}
    return replace(identity, labels=shared_texts(identity.labels), seat=shared(identity.seat), **same)


def shared_devices(devices: Devices) -> Devices:
    """Return the devices with one copy of the names that all nodes have."""
    gpus = [
        replace(
            gpu,
            uuid=gpu.uuid and intern(gpu.uuid),
            pci_bus_id=shared(gpu.pci_bus_id),
            nvlink_domain=shared(gpu.nvlink_domain),
            nics=_names(*gpu.nics),
            slices=_names(*gpu.slices),
        )
        for gpu in devices.gpus
    ]
    ports = [
        replace(
            port,
            name=shared(port.name),
            pci_bus_id=shared(port.pci_bus_id),
            model=shared(port.model),
            link_layer=shared(port.link_layer),
        )
        for port in devices.ports
    ]
    return replace(devices, gpus=gpus, ports=ports)


@lru_cache(maxsize=_KEPT)
def _names(*names: str) -> list[str]:
    return list(names)


def shared_frontier(frontier: Frontier, earlier: Frontier) -> Frontier:
    """Return the frontier of a rank that has paused, with the parts of its `earlier` one that have not changed."""
    wait = frontier.wait
    return replace(
        frontier,
        reached=earlier.reached if frontier.reached == earlier.reached else frontier.reached,
        wait=Wait(_shared_operations(wait.operations), wait.age, wait.is_inexact) if wait else None,
        recent=_shared_operations(frontier.recent),
        groups=earlier.groups if frontier.groups == earlier.groups else frontier.groups,
    )


def _shared_operations(operations: list[Operation]) -> list[Operation]:
    return [
        replace(
            item,
            group=intern(item.group),
            lane=intern(item.lane),
            name=intern(item.name),
            dtype=intern(item.dtype),
            location=item.location and intern(item.location),
        )
        for item in operations
    ]

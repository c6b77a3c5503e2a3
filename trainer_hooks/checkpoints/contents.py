"""What a checkpoint holds, and how it gets out of the job's objects and back in.

Modules and their optimizers are *shared*: stored once, in shards that fit any world size. The rest is a rank's *own*.
"""

import inspect
import io
import random
import sys
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as states
from torch.optim import Optimizer

from . import tensors

_OWN = "_ranks"
_OWN_BUFFER_BYTES = 1 << 20


@dataclass(frozen=True)
class Snapshot:
    state: dict[str, Any]
    may_be_infinite: set[str]
    own_nan: str | None

    def non_finite(self) -> str | None:
        return self.own_nan or tensors.first_non_finite(self.state, self.may_be_infinite)


class Contents:
    def __init__(self, objects: Mapping[str, Any]) -> None:
        for name, item in objects.items():
            is_stateful = hasattr(item, "state_dict") and hasattr(item, "load_state_dict")
            if not is_stateful and not isinstance(item, torch.Generator):
                raise TypeError(
                    f"Checkpointer: {name}= needs state_dict() and load_state_dict(), and {item!r:.60} has not"
                )
        self._objects = dict(objects)
        self._modules = {name: item for name, item in objects.items() if isinstance(item, nn.Module)}
        self._optimizers = {name: item for name, item in objects.items() if isinstance(item, Optimizer)}
        self._owners = {
            name: owner for name, item in self._optimizers.items() if (owner := self._owner_of(item)) is not None
        }
        self._others = {
            name: _Stateful(item) for name, item in objects.items() if name not in (*self._modules, *self._owners)
        }
        self._may_be_infinite = tensors.with_infinities(self._module_states())

    def snapshot(self, rank: int) -> Snapshot:
        """Call it on the training thread. The result shares nothing with the job."""
        shared = self._module_states()
        for name, owner in self._owners.items():
            if self._optimizers[name].state:  # torch fills an empty one by taking a step
                shared[name] = {"state": states.get_optimizer_state_dict(owner, self._optimizers[name])["state"]}
        objects: dict[str, Any] = {}
        for name, item in self._others.items():
            state = item.get()
            (shared if _has_shards(state) else objects)[name] = state
        own = {
            "names": sorted(self._objects),
            "objects": objects,
            "random": _random_state(),
            "buffers": {name: _small_buffers(module) for name, module in self._modules.items()},
            "groups": {
                name: [{key: value for key, value in group.items() if key != "params"} for group in item.param_groups]
                for name, item in self._optimizers.items()
            },
        }
        torch.save(own, packed := io.BytesIO())
        state = tensors.copied_to_host(shared)
        state[_OWN] = {str(rank): torch.frombuffer(bytearray(packed.getbuffer()), dtype=torch.uint8)}
        return Snapshot(state, self._may_be_infinite, tensors.first_non_finite(objects, only_nan=True))

    def restore(self, path: Path, rank: int, world_size: int, saved_world_size: int) -> None:
        stored = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
        own = _read_own(path, stored, rank % saved_world_size)
        if missing := sorted(self._objects.keys() - set(own["names"])):
            raise ValueError(f"{path} holds no {missing[0]!r}, only {', '.join(own['names'])}")
        shared = {name: item.get() for name, item in self._others.items() if name not in own["objects"]}
        templates = {name: self._template(name) for name in self._owners if _holds(stored, f"{name}.state.")}
        for name, template in templates.items():
            had_state = {
                parameter: entries
                for parameter, entries in template["state"].items()
                if any(f"{name}.state.{parameter}.{key}" in stored for key in entries)
            }
            shared[name] = {"state": had_state}
        shared |= self._module_states()
        _load(shared, path)
        for name, module in self._modules.items():
            states.set_model_state_dict(module, shared[name])
            if world_size == saved_world_size:
                for key, buffer in _small_buffers(module).items():
                    buffer.copy_(own["buffers"][name].get(key, buffer))
        for name, template in templates.items():
            self._restore_optimizer(name, template, shared[name]["state"])
        for name, item in self._others.items():
            item.set(shared[name] if name in shared else own["objects"][name])
        for name, optimizer in self._optimizers.items():
            for group, saved in zip(optimizer.param_groups, own["groups"][name], strict=True):
                group.update(saved)
        if rank < saved_world_size:  # a new rank must not draw the same numbers as another
            _set_random_state(own["random"])

    def _module_states(self) -> dict[str, Any]:
        return {name: states.get_model_state_dict(module) for name, module in self._modules.items()}

    def _owner_of(self, optimizer: Optimizer) -> nn.Module | None:
        if hasattr(optimizer, "consolidate_state_dict"):
            return None  # ZeRO: each rank has a part of its own
        wanted = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        candidates = (*self._modules.values(), nn.ModuleList(self._modules.values()))
        return next((module for module in candidates if wanted <= set(map(id, module.parameters()))), None)

    def _template(self, name: str) -> dict[str, Any]:
        # With gradients left over, as from DDP's warm-up, torch would make no state to load into.
        self._optimizers[name].zero_grad(set_to_none=True)
        return dict(states.get_optimizer_state_dict(self._owners[name], self._optimizers[name]))

    def _restore_optimizer(self, name: str, template: dict[str, Any], loaded: dict[str, Any]) -> None:
        optimizer, groups = self._optimizers[name], template["param_groups"]
        unused = [
            parameter
            for group, named in zip(optimizer.param_groups, groups, strict=True)
            if len(group["params"]) == len(named["params"])
            for parameter, key in zip(group["params"], named["params"], strict=True)
            if key not in loaded
        ]
        states.set_optimizer_state_dict(self._owners[name], optimizer, template | {"state": template["state"] | loaded})
        for parameter in unused:  # it had never had a gradient
            optimizer.state.pop(parameter, None)


class _Stateful:
    def __init__(self, item: Any) -> None:
        item = item.optim if hasattr(item, "consolidate_state_dict") else item
        is_generator = isinstance(item, torch.Generator)
        self.get = item.get_state if is_generator else item.state_dict
        self.set = item.set_state if is_generator else item.load_state_dict


def _holds(stored: Mapping[str, Any], prefix: str) -> bool:
    return any(key.startswith(prefix) for key in stored)


def _has_shards(state: Any) -> bool:
    return any(tensors.is_sharded(tensor) for _, tensor in tensors.tensors_in(state))


def _small_buffers(module: nn.Module) -> dict[str, torch.Tensor]:
    """Under FSDP each rank has running statistics of its own."""
    return {
        f"{number}.{key}": buffer.detach()
        for number, part in enumerate(part for part in module.modules() if part._buffers)
        for key, buffer in part.named_buffers(recurse=False)
        if type(buffer) is torch.Tensor and buffer.numel() * buffer.element_size() <= _OWN_BUFFER_BYTES
        if key not in part._non_persistent_buffers_set
    }


def _load(state: dict[str, Any], path: Path) -> None:
    alone: dict[str, Any] = {"no_dist": True} if "no_dist" in inspect.signature(dcp.load).parameters else {}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            dcp.load(state, storage_reader=dcp.FileSystemReader(path), **alone)
    except dcp.CheckpointException as error:  # not an Exception, and its text is a page of tracebacks
        raise ValueError(f"{path} does not fit this job: {next(iter(error.failures.values()))[0]}") from None


def _read_own(path: Path, stored: Mapping[str, Any], rank: int) -> Any:
    packed = bytearray(stored[f"{_OWN}.{rank}"].size[0])
    _load({_OWN: {str(rank): torch.frombuffer(packed, dtype=torch.uint8)}}, path)

    def place(storage: Any, location: str) -> Any:
        return storage.cuda() if location.startswith("cuda") else storage  # this rank may have another GPU now

    return torch.load(io.BytesIO(packed), map_location=place, weights_only=False)


def _random_state() -> dict[str, Any]:
    state: dict[str, Any] = {"python": random.getstate(), "torch": torch.get_rng_state()}
    if numpy := sys.modules.get("numpy"):
        state["numpy"] = numpy.random.get_state()
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state()
    return state


def _set_random_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    torch.set_rng_state(state["torch"])
    if "numpy" in state:
        sys.modules["numpy"].random.set_state(state["numpy"])
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])

"""Prints, as JSON, the GPUs that torch sees and the versions of its libraries."""

import contextlib
import json
import platform
from importlib import metadata

import torch


def describe(index):
    gpu = torch.cuda.get_device_properties(index)
    return {"name": gpu.name, "uuid": f"GPU-{gpu.uuid}", "bytes": gpu.total_memory}


versions = {"Python": platform.python_version(), "torch": torch.__version__}
if torch.version.cuda:
    versions |= {"CUDA": torch.version.cuda, "NCCL": ".".join(map(str, torch.cuda.nccl.version()))}
with contextlib.suppress(metadata.PackageNotFoundError):
    versions["Triton"] = metadata.version("triton")
print(json.dumps({"gpus": [describe(index) for index in range(torch.cuda.device_count())], "versions": versions}))

"""Starts jobs on the CUDA stand-in, with and without Stallwatch."""

import os
from pathlib import Path

from tests.rigs import ROOT, SHORT_LIMITS, private_network, unavailable

CUDASIM = ROOT / "tests" / "cudasim"
EXAMPLES = CUDASIM / "examples"
CUDA_PYTHON = os.environ.get("TEST_CUDA_PYTHON", str(ROOT / ".venv-cuda" / "bin" / "python"))


def uuid_of(gpu):
    digit = f"{gpu:x}"
    return "GPU-" + "-".join(digit * length for length in (8, 4, 4, 4, 12))


class Gpus:
    """One test's stand-in GPUs."""

    def __init__(self, bench):
        if not (Path(CUDA_PYTHON).exists() and (CUDASIM / "lib" / "libcuda.so.1").exists()):
            unavailable("`make test-cuda` installs the CUDA build of torch and builds the stand-in")
        self.bench = bench
        self.faults = bench.folder / "faults"
        self.environment = {
            "CUDASIM_FAULTS": str(self.faults),
            # After a time-out, torch's watchdog lingers for a minute and writes its dumps to the home folder.
            "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1000",
            "TORCH_FR_DUMP_TEMP_FILE": str(bench.folder / "dump_"),
        }

    def command(self, script, *arguments, ranks=4):
        torchrun = [CUDA_PYTHON, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        return [*private_network(), CUDASIM / "simulate", *torchrun, script, *arguments]

    def plain(self, script, *arguments, ranks=4, env=None):
        return self.bench.start(*self.command(script, *arguments, ranks=ranks), env=self.environment | (env or {}))

    def watched(self, script, *arguments, ranks=4, env=None, limits=SHORT_LIMITS, flags=()):
        variables = self.environment | limits | (env or {})
        return self.bench.run(*self.command(script, *arguments, ranks=ranks), env=variables, flags=flags)

import contextlib

import pytest

from tests.gpu.machine import machine
from tests.gpu.rig import Probes
from tests.support.rigs import Bench

_NCCL_SETTINGS = {
    "NCCL_SOCKET_IFNAME": "lo",  # the machine may have no other interface
    # After an error, torch's watchdog lingers for a minute and writes its dumps to the home folder.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1000",
    "TORCH_FR_DUMP_TEMP_FILE": "dump_",
}


@pytest.fixture(scope="package", autouse=True)
def some_gpu():
    if not machine().gpus:
        pytest.skip(machine().problem)


@pytest.fixture
def bench(bench):
    bench.environment |= _NCCL_SETTINGS | {"TEST_GPU_COUNT": str(len(machine().gpus))}
    return bench


@pytest.fixture(scope="package")
def probe(some_gpu, tmp_path_factory):
    with contextlib.closing(Bench(tmp_path_factory.mktemp("probes"))) as bench:
        bench.environment |= _NCCL_SETTINGS
        yield Probes(bench)


@pytest.fixture
def figure(request):
    """Puts a measured value in the report. Call it before asserting, so that a failure has its figures too."""
    return lambda name, value: request.node.user_properties.append((name, str(value)))

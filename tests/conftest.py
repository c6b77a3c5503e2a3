import pytest

from tests.rigs import Bench, need
from tests.stand_ins import StandInNode, build_nvml


@pytest.fixture
def bench(tmp_path):
    bench = Bench(tmp_path)
    yield bench
    bench.close()


@pytest.fixture(scope="session")
def nvml_libraries(tmp_path_factory):
    """By whether the driver is old: the folder that holds libnvidia-ml.so.1."""
    return {is_old: build_nvml(need("cc"), tmp_path_factory.mktemp("nvml"), is_old) for is_old in (False, True)}


@pytest.fixture
def make_node(bench, nvml_libraries):
    def make(name="node-0", gpus=4, ports=1, old_driver=False):
        return StandInNode(bench.folder, name, nvml_libraries[old_driver], gpus, ports)

    return make

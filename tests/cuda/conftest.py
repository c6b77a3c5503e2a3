import pytest

from tests.cuda.rig import Gpus


@pytest.fixture
def gpus(bench):
    return Gpus(bench)

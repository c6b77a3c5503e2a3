"""A rank that has gone is reported for as long as others of its attempt may come to wait for it."""

import pytest
from msgspec.structs import replace

from stallwatch.exporters.ranks.monitor import may_be_awaited
from stallwatch.protocol.batch import ExitInfo
from tests.support.model import report


@pytest.mark.parametrize(
    ("was_starting", "rank", "world_size", "age", "is_awaited"),
    [
        pytest.param(False, 3, 4, 100, True, id="a peer lives"),
        pytest.param(True, 3, 4, 20, True, id="a peer has started late"),
        pytest.param(False, 2, 4, 20, False, id="it was replaced"),
        pytest.param(True, 0, 2, 20, False, id="the job has shrunk"),
        pytest.param(False, 0, 4, 20, False, id="the restart has other ranks on this node"),
    ],
)
def test_gone_rank_is_awaited_only_by_its_own_attempt(was_starting, rank, world_size, age, is_awaited):
    gone = report(2, 4, ending=ExitInfo(30, 30, signal=9), starting_up=was_starting)
    assert may_be_awaited(gone, [replace(report(rank, world_size), age=age)]) == is_awaited

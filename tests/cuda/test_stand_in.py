"""The stand-in itself, without Stallwatch."""

import pytest

from tests.cuda.rig import EXAMPLES

pytestmark = pytest.mark.cuda


@pytest.mark.alone
def test_stand_in_behaves_as_it_claims(gpus):
    process = gpus.plain(EXAMPLES / "check.py", ranks=2)
    assert (process.wait(), process.out.count(" ok")) == (0, 2), process.err

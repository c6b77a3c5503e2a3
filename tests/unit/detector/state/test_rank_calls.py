import tracemalloc

from stallwatch.detector.state.history import StepHistory
from stallwatch.protocol.batch import StepSummary, Transfer
from stallwatch.ring import StepSource


def add(history, number, name="all_reduce", size=8, rank=0):
    transfers = [Transfer("g/all", name, size, history.world_size, 1, number, 0.01)]
    history.add(rank, StepSummary(number, StepSource.OPTIMIZER, 1.0, 0.4, transfers=transfers), 0.0)
    return history.calls


def test_another_size_is_counted_and_only_another_call_is_a_change():
    history = StepHistory(2)
    add(history, 10)
    calls = add(history, 11, size=100)
    assert not calls.have_changed
    assert (calls.counts(0), calls.elements(0)) == ({("g/all", "all_reduce", 2): 2}, {"g/all": 108})
    assert add(history, 12, name="all_gather").have_changed


def test_copy_of_a_pattern_is_no_change_and_takes_no_memory():
    history = StepHistory(256)
    for rank in range(256):
        add(history, 10, rank=rank)
    history._patterns._last.clear()  # as after a summary, each rank's calls are decoded again
    tracemalloc.start()
    for rank in range(256):
        calls = add(history, 11, rank=rank)
    kept = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/rank_calls.py")])
    tracemalloc.stop()
    assert not calls.have_changed and calls.counts(5) == {("g/all", "all_reduce", 256): 2}
    assert sum(trace.size for trace in kept.traces) < 256 * 16

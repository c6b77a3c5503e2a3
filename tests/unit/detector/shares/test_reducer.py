"""What a share sends at intervals is spread over them, so the leader never gets it from all nodes at once."""

import itertools
from collections import Counter

import pytest
from msgspec.structs import replace

from stallwatch.detector.shares.reducer import ReceivedBatch, Reducer
from stallwatch.devices.status import Devices
from stallwatch.protocol.batch import BATCH_VERSION, Batch
from stallwatch.protocol.tokens import Principal
from tests.support.model import report

NODES, PACE_SECONDS = 64, 6


def summaries(started_at, seconds):
    """Yield the summaries of a job that starts on all nodes at once, from its second round on."""
    reducer, ranks = Reducer("share", most_whole_ranks=0), [report(node, NODES) for node in range(NODES)]
    for now in range(0, started_at + seconds + 1, PACE_SECONDS):
        batches = []
        for node, rank in enumerate(ranks):
            own = [replace(rank, ring=f"earlier-{node}") if now < started_at else rank]
            batch = Batch(BATCH_VERSION, f"node-{node}", f"node-{node}", "", now, own, devices=Devices(is_site=True))
            batches.append(ReceivedBatch(batch, b"", Principal("root"), now))
        summary, _ = reducer.summarise(batches, now)
        if now > started_at:
            yield summary


@pytest.mark.parametrize("started_at", [0, 30], ids=["on new nodes", "on known nodes"])
def test_each_node_sends_a_whole_batch_every_15_minutes_at_its_own_time(started_at):
    rounds = [[item.exporter for item in summary.whole] for summary in summaries(started_at, 1800)]
    assert Counter(itertools.chain(*rounds)) == {f"node-{node}": 2 for node in range(NODES)}
    assert max(map(len, rounds)) <= 4


@pytest.mark.parametrize("started_at", [0, 30], ids=["on new nodes", "on known nodes"])
def test_each_node_sends_its_readings_every_minute_at_its_own_time(started_at):
    rounds = [
        [brief.exporter for part in summary.parts for brief in part.nodes if brief.devices]
        + [item.exporter for item in summary.whole]
        for summary in summaries(started_at, 120)
    ]
    counts = Counter(itertools.chain(*rounds))
    assert len(counts) == NODES and set(counts.values()) <= {2, 3}
    assert max(map(len, rounds)) <= NODES / 4

"""The counts of silent exporters and nodes, which hold back evictions, are those that a look at each would give."""

import random

import pytest

from stallwatch.detector.state.exporters import ExporterRegistry
from stallwatch.detector.state.hardware import Hardware
from stallwatch.devices.status import Devices
from stallwatch.protocol.batch import BATCH_VERSION, Batch

NODES = {
    name: f"node-{number}" for number in range(4) for name in (f"node-{number}", f"run-{number}", f"run-j{number}")
}


@pytest.mark.parametrize("seed", range(5))
def test_counts_follow_reports_summaries_last_batches_and_forgetting(seed):
    chance, hardware = random.Random(seed), Hardware()
    exporters, seen = ExporterRegistry(hardware), set()
    for now in range(400):
        name, taken_at = chance.choice(list(NODES)), now - chance.choice((0, 0, 30))
        event = chance.choice(("batch", "batch", "brief", "last", "forget")) if name in exporters else "batch"
        if event == "brief":
            exporters.hear_from(name, exporters[name], now)
            hardware.hear_from(name, taken_at)
        elif event == "forget":
            exporters.forget(name)
            hardware.forget_unused()
        else:
            devices = chance.choice((Devices(is_site=name == NODES[name]), None))
            sent = Batch(BATCH_VERSION, name, NODES[name], "life", now, [], devices=devices, last=event == "last")
            exporters.update(sent, taken_at, now)
        away = sum(state.reported_at < now - 10 for state in exporters.of_nodes)
        behind = sum(node.seen_at < now - 10 and bool(node.reports) for node in hardware.nodes.values())
        assert (exporters._heard.count_before(now - 10), hardware.heard.count_before(now - 10)) == (away, behind)
        seen.add((away, behind))
    assert len(seen) > 10
    assert len(exporters._heard._times) <= len(NODES)

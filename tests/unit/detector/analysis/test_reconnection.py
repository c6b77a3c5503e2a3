"""After an outage a job's nodes report again one by one. Those that have yet to are no reason to page."""

import numpy as np
import pytest
from msgspec.structs import replace

from stallwatch.config.settings import Settings
from stallwatch.detector.pipeline import Pipeline
from stallwatch.protocol.batch import Phase
from stallwatch.ring import RENDEZVOUS
from tests.support.model import batch, report, waiting

WORLD = 4
BACK_AT = 700
OUTAGES = ["a new detector", "a frozen detector", "a lost network"]


def evaluating(rank, now):
    """The others wait while rank 3 is in a declared phase."""
    phase = Phase("evaluation", now, 3600)
    return report(3, WORLD, idle=now, phase=phase) if rank == 3 else waiting(rank, WORLD, now, timeout=7200)


def stopped(rank, now):
    seconds = now - 100
    if seconds <= 0:
        return report(rank, WORLD)
    return report(3, WORLD, idle=seconds, stopped_seconds=seconds) if rank == 3 else waiting(rank, WORLD, seconds)


def starting(rank, now):
    return waiting(rank, WORLD, now, RENDEZVOUS, starting_up=True)


def first_page(outage, state_of, delays):
    """Return when the first page comes and whom it blames. Each rank reports again `delays[rank]` after the outage."""
    pipeline = Pipeline(Settings())

    def hear(rank, now):
        own = replace(state_of(rank, now), age=100.0 + now)
        pipeline.ingest(batch([own], f"exporter-{rank}"), 0.0, now)

    for now in range(1, 4) if outage != "a new detector" else ():
        for rank in range(WORLD):
            hear(rank, now)
        pipeline.tick(now)
    if outage == "a lost network":
        for now in range(4, BACK_AT, 2):
            pipeline.tick(now)
    for since in np.arange(0, 45, 0.5).tolist():
        for rank in (rank for rank, delay in enumerate(delays) if since >= delay):
            hear(rank, BACK_AT + since)
        pipeline.tick(BACK_AT + since)
        for incident in (item for item in pipeline.incidents() if item.severity == "page"):
            return since, [culprit.rank for culprit in incident.culprits]
    assert not pipeline.errors
    return None


@pytest.mark.parametrize("outage", OUTAGES)
@pytest.mark.parametrize("delays", [(0, 0, 0, 3), (0, 12, 24, 36)], ids=["at once", "slowly"])
def test_job_in_a_long_evaluation_does_not_page(outage, delays):
    assert first_page(outage, evaluating, delays) is None


@pytest.mark.parametrize("outage", OUTAGES)
def test_first_page_for_a_hang_that_began_meanwhile_names_its_culprit(outage):
    assert first_page(outage, stopped, (0, 0, 0, 3)) == (3, [3])


@pytest.mark.parametrize("outage", OUTAGES)
def test_node_that_does_not_come_back_pages_15_s_after_the_last_one_that_did(outage):
    assert first_page(outage, stopped, (0, 0, 4, np.inf)) == (19, [])


def test_rank_has_not_started_only_once_its_node_has_had_time_to_report():
    assert first_page("a new detector", starting, (0, 0, 0, np.inf)) == (15, [3])

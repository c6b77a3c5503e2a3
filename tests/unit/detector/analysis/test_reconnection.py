"""After an outage a job's nodes report again one by one. No verdict may rest on which of them came first."""

import numpy as np
import pytest
from msgspec.structs import replace

from stallwatch.config.settings import Settings
from stallwatch.detector.pipeline import Pipeline
from stallwatch.protocol.batch import ExceptionInfo, ExitInfo, Phase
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
    return (
        report(3, WORLD, idle=seconds, stopped_seconds=seconds)
        if rank == 3
        else waiting(rank, WORLD, seconds, timeout=900)
    )


def starting(rank, now):
    return waiting(rank, WORLD, now, RENDEZVOUS, starting_up=True)


def ended(how, at=100, lingers=False):
    """Rank 3 raises, and a second later the others end like this. One that lingers has not gone."""

    def state_of(rank, now):
        if now <= at + (rank != 3):
            return report(rank, WORLD)
        own = {"exit_code": 1, "raised": ExceptionInfo("ValueError", "bad")} if rank == 3 else how
        seconds = now - at - (rank != 3)
        return report(rank, WORLD, ending=ExitInfo(seconds, None if lingers else seconds, **own))

    return state_of


def after_outage(outage, state_of, delays, is_restarted=False):
    """Yield the time and the incidents at each tick. Each rank reports again `delays[rank]` after the outage."""
    pipeline = Pipeline(Settings())

    def hear(rank, now):
        reports = [replace(state_of(rank, now), age=100.0 + now)]
        if is_restarted and now >= BACK_AT:
            reports.append(replace(report(rank, WORLD, ring=f"new-{rank}"), age=now - 200.0))
        placed = [replace(item, identity=replace(item.identity, rendezvous="node-0")) for item in reports]
        pipeline.ingest(batch(placed, f"exporter-{rank}"), 0.0, now)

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
        assert not pipeline.errors
        yield since, pipeline.incidents()


def blamed(incident):
    return [culprit.rank for culprit in incident.culprits]


def first_page(*arguments):
    """Return when the first page comes, and whom it blames."""
    ticks = after_outage(*arguments)
    return next(((since, blamed(item)) for since, found in ticks for item in found if item.severity == "page"), None)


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


ENDINGS = {
    "terminated": {"signal": 15},
    "killed": {"signal": 9},
    "cut off": {"exit_code": 1, "raised": ExceptionInfo("RuntimeError", "Connection closed by peer")},
}


@pytest.mark.parametrize("outage", OUTAGES)
@pytest.mark.parametrize("how", ENDINGS.values(), ids=ENDINGS)
@pytest.mark.parametrize("is_restarted", [False, True])
def test_crash_during_the_outage_is_one_incident_that_only_ever_blames_the_first_to_fail(outage, how, is_restarted):
    ticks = list(after_outage(outage, ended(how), (0, 3, 6, 9), is_restarted))
    verdicts = {(item.id, item.cause, *blamed(item)) for _, found in ticks for item in found}
    assert [verdict[1:] for verdict in verdicts] == [("exception", 3)]
    assert next(since for since, found in ticks if found) == 9


@pytest.mark.parametrize("outage", OUTAGES)
def test_crash_during_the_outage_is_reported_although_a_node_stays_away(outage):
    ticks = after_outage(outage, ended(ENDINGS["killed"]), (np.inf, 0, 0, 3))
    assert next((since, blamed(found[0])) for since, found in ticks if found) == (18, [3])


@pytest.mark.parametrize(("back_at", "expected"), [(106, (106, [3])), (np.inf, (113, []))])
def test_crash_waits_up_to_15_s_for_the_nodes_of_a_lost_share(back_at, expected):
    pipeline, state_of = Pipeline(Settings()), ended(ENDINGS["killed"])
    for now in range(60, 130):
        for rank in range(WORLD - (93 <= now < back_at)):
            pipeline.ingest(batch([replace(state_of(rank, now), age=100.0 + now)], f"exporter-{rank}"), 0.0, now)
        if now >= 95:
            pipeline.note_lost_share(now)
        pipeline.tick(now)
        if pipeline.incidents():
            break
    assert (now, *map(blamed, pipeline.incidents())) == expected


def verdicts_while(state_of, is_heard, seconds, ticks=lambda now: True):
    """Return when each verdict first appears, as (severity, cause, whom it blames). A rank reports if it `is_heard`."""
    pipeline, found = Pipeline(Settings()), {}
    for now in filter(ticks, range(1, seconds)):
        for rank in (rank for rank in range(WORLD) if is_heard(rank, now)):
            pipeline.ingest(batch([replace(state_of(rank, now), age=float(now))], f"exporter-{rank}"), 0.0, now)
        pipeline.tick(now)
        for item in pipeline.incidents():
            whom = (culprit.node if culprit.rank is None else culprit.rank for culprit in item.culprits)
            found.setdefault((item.severity, item.cause, *whom), now)
    assert not pipeline.errors
    return found


def test_crash_during_a_short_freeze_of_the_detector_waits_for_all_nodes():
    found = verdicts_while(
        ended(ENDINGS["killed"]), lambda rank, now: not 96 <= now < 108 + rank, 130, lambda now: not 96 <= now < 108
    )
    assert found == {("ticket", "exception", 3): 111}


def test_crash_while_nodes_reconnect_waits_for_the_rest():
    found = verdicts_while(ended(ENDINGS["killed"]), lambda rank, now: not 60 <= now < 98 + 10 * (rank == 3), 130)
    assert found == {("ticket", "exception", 3): 108}


def test_old_batch_of_a_backlog_that_shows_a_victim_is_no_verdict_yet():
    pipeline, victim = Pipeline(Settings()), ended(ENDINGS["cut off"], lingers=True)(0, 103)
    pipeline.ingest(batch([victim]), 30.0, 133.0)
    pipeline.tick(133.0)
    assert pipeline.incidents() == []
    for now in range(134, 149):
        pipeline.tick(now)
    assert [(item.kind, blamed(item)) for item in pipeline.incidents()] == [("crash", [])]


def all_wait(rank, now):
    return waiting(rank, WORLD, now - 100) if now > 100 else report(rank, WORLD)


def test_node_that_reconnects_last_is_not_named_for_its_silence():
    found = verdicts_while(all_wait, lambda rank, now: not 100 <= now < 120 + 5 * (rank > 1), 140)
    assert set(found) == {("info", "unknown")}


def test_exporters_that_come_and_go_hold_up_a_page_for_two_minutes_at_most():
    found = verdicts_while(all_wait, lambda rank, now: now < 100 or (rank < 2 and now % 14 >= 7), 400)
    assert 160 < min(now for (severity, *_), now in found.items() if severity == "page") < 100 + 14 + 120 + 14


def test_new_job_is_not_waited_for():
    found = verdicts_while(ended(ENDINGS["killed"], at=4), lambda rank, now: rank > 0, 30)
    assert found == {("ticket", "exception", 3): 5}


@pytest.mark.parametrize("noticed_at", [102, 107])
@pytest.mark.parametrize(("back_at", "expected"), [(114, [3]), (np.inf, [None])], ids=["rank", "silent node"])
def test_page_waits_for_the_rest_after_an_outage_of_the_bus_too_short_to_silence_all(noticed_at, back_at, expected):
    pipeline = Pipeline(Settings(thresholds={"stall_seconds": 5, "quiet_seconds": 8}))
    for now in range(60, 125):
        for rank in (rank for rank in range(WORLD) if not 100 < now < (104 if rank < 2 else back_at)):
            pipeline.ingest(batch([replace(stopped(rank, now), age=100.0 + now)], f"exporter-{rank}"), 0.0, now)
        if now == noticed_at:
            pipeline.note_lost_share(now)
        pipeline.tick(now)
        if pages := [item for item in pipeline.incidents() if item.severity == "page"]:
            break
    assert (now, *map(blamed, pages)) == (min(back_at, max(106, noticed_at) + 15), expected)

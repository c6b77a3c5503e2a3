"""What a detector keeps through its own restart, an outage of its database, and a step of the clock."""

import asyncio
import time
from datetime import datetime, timedelta, timezone

import pytest
from msgspec.structs import replace

from stallwatch.config.settings import Settings
from stallwatch.detector.remediation.action_log import change_action
from stallwatch.detector.remediation.commands import Refused
from stallwatch.detector.server.service import Service
from stallwatch.detector.store import Database, NodeStore, OutboxStore, retention
from stallwatch.detector.store.spool import Spool
from stallwatch.errors import StallwatchError
from stallwatch.protocol.commands import Command
from tests.support.actions import action_on
from tests.support.databases import ids, put, record
from tests.support.hung_job import hung
from tests.support.incidents import OVER
from tests.support.model import batch
from tests.support.rigs import wait_for

DAY = 86400


def serve(service, *steps):
    """Each step is a condition to wait for, while the service runs. It is then killed."""

    async def run():
        service.start()
        for step in steps:
            await asyncio.to_thread(wait_for, step, step)
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()

    asyncio.run(run())


def unwritable(database):
    def refuse(connection):
        raise StallwatchError("the database is down")

    return database.fenced(refuse)


@pytest.mark.parametrize("successor", ["on this machine", "on another", "after a full disk"])
def test_incident_and_page_that_the_database_did_not_take_outlive_a_kill(location, tmp_path, monkeypatch, successor):
    monkeypatch.setattr("stallwatch.detector.store.spool._MEMORY", tmp_path / "shm")
    database, settings = Database(location), Settings(state_dir=tmp_path / "a", webhook="http://127.0.0.1:1/")
    if successor == "after a full disk":
        (tmp_path / "a").write_text("nothing can be made in it")
    first = Service(settings, unwritable(database))
    first.ingest(batch(hung(10)), 0.0, time.monotonic())
    serve(first, lambda: any(b'"opened"' in path.read_bytes() for path in tmp_path.glob("*/*spool*/[!.]*.json")))
    (incident,), (notification,) = first.current(), first.notifier.workers[0].waiting
    assert ids(database) == []

    if successor == "on another":
        second = Service(settings.model_copy(update={"state_dir": tmp_path / "b"}), database)
        Spool(database, settings.state_dir).upload()
    else:
        second = Service(settings, database)
    serve(second, lambda: ids(database), lambda: not Spool(database, settings.state_dir).leftovers(bool))
    assert (ids(database), [item.status for item in second.current()]) == ([incident.id], ["open"])
    assert [item.id for thread in OutboxStore(database).load() for item in thread.waiting] == [notification.id]


def test_unnotified_incident_of_a_replaced_detector_is_dropped_if_its_successor_has_found_the_fault(location, tmp_path):
    database, settings = Database(location), Settings(state_dir=tmp_path / "a", webhook="http://127.0.0.1:1/")
    first, second = Service(settings, unwritable(database)), Service(settings, database)
    for service in (first, second):
        service.ingest(batch(hung(10)), 0.0, time.monotonic())
        service.pipeline.tick(time.monotonic())
    serve(first, lambda: list(tmp_path.glob("a/spool/[!.]*.json")))
    serve(second, lambda: ids(database), lambda: not Spool(database, settings.state_dir).leftovers(bool))
    assert len(ids(database)) == len(second.current()) == len(second.notifier.workers[0].waiting) == 1


def states(service):
    return {row.node: row.state for row in asyncio.run(service.queries.overview()).nodes}


def test_dead_exporter_stays_unmonitored_until_it_is_back_or_a_person_says_that_it_has_gone(location):
    database, now = Database(location), time.monotonic()
    first = Service(Settings(), database)
    for name in ("n1", "n2", "run-1"):
        first.ingest(batch([], name), 0.0, now - 30 * DAY)
    serve(first, lambda: len(NodeStore(database).load()) == 2)
    assert states(first) == {"n1": "blind", "n2": "blind"}

    second = Service(Settings(), database)
    second.ingest(batch([], "n1"), 0.0, now + DAY)
    assert states(second) == {"n1": "ok", "n2": "blind"}
    assert second.queries.status(None).blind_spots == ["no report from the exporter of n2 since this detector started"]
    with pytest.raises(Refused, match="no exporter of a node named 'n3'"):
        asyncio.run(second.queries.command(Command("forget", "kim", "n3")))
    for name in ("n1", "n2"):
        asyncio.run(second.queries.command(Command("forget", "kim", name)))
    serve(
        second,
        lambda: not second.pipeline.registry.exporters.missing_nodes,
        lambda: list(NodeStore(database).load()) == ["n1"],
    )
    assert second.queries.status(None).blind_spots == []


def test_silent_node_is_forgotten_only_if_a_scheduler_that_knew_it_no_longer_does(location, monkeypatch):
    monkeypatch.setattr("stallwatch.detector.server.known_nodes._ASK_AGAIN_SECONDS", 0.0)
    database, scheduled = Database(location), {"n1", "n2"}
    service = Service(Settings(), database)
    service.controller.backend.knows = scheduled.__contains__
    for name in ("n1", "n2", "otherwise-named"):
        service.ingest(batch([], name), 0.0, time.monotonic() - DAY)
    stored = NodeStore(database).load
    serve(service, lambda: stored().get("n2"), lambda: scheduled.remove("n2") or True, lambda: "n2" not in stored())
    assert states(service) == {"n1": "blind", "otherwise-named": "blind"}


@pytest.mark.parametrize("is_running", [True, False], ids=["while it runs", "between two detectors"])
@pytest.mark.parametrize("step", [400 * DAY, -400 * DAY])
def test_step_of_the_clock_expires_and_prunes_nothing(location, monkeypatch, step, is_running):
    database, settings, real_time = Database(location), Settings(mode="approve"), time.time
    yesterday = datetime.now(timezone.utc) - timedelta(days=1)
    put(database, replace(OVER, opened_at=yesterday, resolved_at=yesterday))
    action = replace(action_on("n1", owner="run-elsewhere"), proposed_at=real_time(), deadline=real_time() + 900)
    record(database, change_action(action, real_time(), "proposed", "Waits."))
    services = [Service(settings, database), Service(settings, database)]
    asyncio.run(services[0].queries.command(Command("silence", "kim", "n1", seconds=3600)))
    for service in services:
        asyncio.run(service.act())

    monkeypatch.setattr(time, "time", lambda: real_time() + step)
    for service in services if is_running else [Service(settings, database)]:
        assert service.queries.status(None).notices[0].startswith("kim has silenced n1 for another")
        asyncio.run(service.act())
        action_log = service.controller.action_log
        left = [moment - time.time() for moment in (action_log.live[0].deadline, action_log.silences[0].until)]
        assert left == pytest.approx([900, 3600], abs=60)
        retention.prune(database, action_log, settings, time.time())
        assert ids(database) == [OVER.id]

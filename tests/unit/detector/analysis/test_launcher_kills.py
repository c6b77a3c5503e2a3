"""A rank that a launcher killed is not blamed, also when the first to fail is on a node that does not report."""

import pytest
from msgspec.structs import replace

from stallwatch.config.settings import Settings
from stallwatch.detector.pipeline import Pipeline
from stallwatch.protocol.batch import ExceptionInfo, ExitInfo
from tests.support.model import batch, report

WORLD = 6  # two ranks on each node
AT = 100
KILLED, TERMINATED = {"signal": 9}, {"signal": 15}
RAISED = {"exit_code": 1, "raised": ExceptionInfo("ValueError", "bad")}
VICTIM = {"exit_code": 1, "raised": ExceptionInfo("RuntimeError", "Connection closed by peer")}


def verdicts(endings, is_heard, seconds=140):
    """Return each verdict in the order of its first tick. `endings` has each rank's time after `AT`, and its exit."""
    pipeline, found = Pipeline(Settings()), {}

    def state_of(rank, now):
        after, how = endings[rank]
        since = now - AT - after
        item = report(rank, WORLD)
        if since >= 0:
            item = report(rank, WORLD, idle=since, pulse_age=since, ending=ExitInfo(since, since, **how))
        return replace(item, age=float(now))

    for now in range(50, seconds):
        for node in (node for node in range(WORLD // 2) if is_heard(node, now)):
            pipeline.ingest(batch([state_of(2 * node + own, now) for own in (0, 1)], f"exporter-{node}"), 0.0, now)
        pipeline.tick(now)
        for item in pipeline.incidents():
            found.setdefault((item.cause, *(culprit.rank for culprit in item.culprits)), item)
    assert not pipeline.errors
    return found


def placed(unheard, on_unheard_node, on_others):
    """Return the endings of all ranks, with the first two on the node `unheard`."""
    return [*on_others[: 2 * unheard], *on_unheard_node, *on_others[2 * unheard :]]


CLEAN_UPS = {
    "srun kills all": [(1.5, KILLED)] * 4,
    "srun kills one node before the other": [(1.5, KILLED)] * 2 + [(1.8, KILLED)] * 2,
    "exit statuses are lost": [(1.5, {})] * 4,
    "a shell passes on the signal": [(1.5, {"exit_code": 137})] * 4,
    "torchrun ends the neighbours of victims": [(0.5, VICTIM), (0.52, TERMINATED), (0.9, VICTIM), (0.92, TERMINATED)],
    "srun kills all after a victim": [(0.5, VICTIM), *[(0.52, KILLED)] * 3],
}
FIRST_TO_FAIL = [(0.0, RAISED), (0.5, KILLED)]


@pytest.mark.parametrize("unheard", range(3))
@pytest.mark.parametrize("lost_at", [0, 70, AT - 1], ids=["never heard", "long silent", "just cut off"])
@pytest.mark.parametrize("others", CLEAN_UPS.values(), ids=CLEAN_UPS)
def test_nobody_is_blamed_while_the_first_to_fail_is_cut_off(others, lost_at, unheard):
    found = verdicts(placed(unheard, FIRST_TO_FAIL, others), lambda node, now: node != unheard or now < lost_at)
    assert list(found) == [("unknown",)]
    incident = found["unknown",]
    assert (incident.kind, incident.severity, incident.action) == ("crash", "ticket", "none")
    assert f"ranks {2 * unheard}, {2 * unheard + 1}" in incident.next_steps[0]


@pytest.mark.parametrize("unheard", range(3))
@pytest.mark.parametrize("others", CLEAN_UPS.values(), ids=CLEAN_UPS)
def test_same_incident_names_the_first_to_fail_once_its_node_is_back(others, unheard):
    found = verdicts(placed(unheard, FIRST_TO_FAIL, others), lambda node, now: node != unheard or not 70 <= now < 125)
    assert list(found) == [("unknown",), ("exception", 2 * unheard)]
    assert len({incident.id for incident in found.values()}) == 1


OWN_FAILURES = {
    "an exception": ("exception", [(0.0, RAISED), *[(0.5, KILLED)] * 3]),
    "a segmentation fault": ("process_died", [(0.0, {"signal": 11}), *[(0.02, KILLED)] * 3]),
    "out of memory": ("out_of_memory", [(0.0, KILLED | {"oom_killed": True}), *[(0.02, KILLED)] * 3]),
    "killed before its neighbour": ("process_died", [(0.0, KILLED), *[(1.5, KILLED)] * 3]),
    "killed, and torchrun ends the rest": ("process_died", [(0.0, KILLED), *[(0.1, TERMINATED)] * 3]),
    "terminated before its victims": ("process_died", [(0.0, TERMINATED), *[(0.7, VICTIM)] * 3]),
}


@pytest.mark.parametrize("unheard", [1, 2])
@pytest.mark.parametrize(("cause", "others"), OWN_FAILURES.values(), ids=OWN_FAILURES)
def test_rank_that_failed_on_its_own_is_named_although_a_node_is_cut_off(cause, others, unheard):
    found = verdicts(placed(unheard, [(2.0, KILLED)] * 2, others), lambda node, now: node != unheard or now < 70)
    assert list(found) == [(cause, 0)]


def test_killed_node_is_named_if_all_others_have_reported():
    found = verdicts([(0.0, KILLED)] * 2 + [(1.5, KILLED)] * 4, lambda node, now: True)
    assert list(found) == [("process_died", 0, 1)]

"""Each fault of `python -m benchmarks.chaos`, once. Those that are joined by `+` overlap."""

import pytest

from tests.chaos.trial import play

ROUNDS = {
    "processes": ("postgres", "database_killed+exporter_killed+detector_killed batches_mangled"),
    "disks": ("sqlite", "disk_full+shared_memory_full+detector_killed"),
    "time": ("sqlite", "clock_stepped+job_suspended+partition"),
    "takeovers": ("postgres", "database_killed+detector_stopped detector_frozen"),
    "bus": ("bus", "bus_restarted+share_killed slow_consumer+database_killed"),
    "crowds": ("postgres", "thousand_short_jobs exporters_reconnecting"),
}


@pytest.mark.parametrize("kind", ROUNDS)
@pytest.mark.thorough(but=("processes", "disks", "time"))
@pytest.mark.guard
def test_no_job_is_harmed_and_nothing_is_lost_or_done_twice(tmp_path, kind):
    store, names = ROUNDS[kind]
    wrong, _ = play(tmp_path, store, [part.split("+") for part in names.split()], seed=0, longest_seconds=4)
    assert wrong == {name: [] for name in ("lost", "told_twice", "false_pages", "wrong_actions", "harmed")}

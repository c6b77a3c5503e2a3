"""Each fault of `python -m benchmarks.chaos`, once."""

import pytest

from tests.chaos.trial import play

ROUNDS = {
    "processes": ("postgres", "database_killed exporter_killed batches_mangled"),
    "disks": ("sqlite", "detector_killed disk_full shared_memory_full"),
    "time": ("sqlite", "clock_stepped job_suspended partition"),
    "takeovers": ("postgres", "detector_killed detector_frozen"),
    "crowds": ("postgres", "thousand_short_jobs exporters_reconnecting"),
}


@pytest.mark.parametrize("kind", ROUNDS)
@pytest.mark.thorough(but=("processes", "disks", "time"))
def test_no_job_is_harmed_and_nothing_is_lost_or_done_twice(tmp_path, kind):
    store, names = ROUNDS[kind]
    wrong, _ = play(tmp_path, store, names.split(), seed=0, longest_seconds=4)
    assert wrong == {name: [] for name in ("lost", "told_twice", "false_pages", "wrong_actions", "harmed")}

"""A ring from its writer to its reader, whole and damaged."""

import os
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from stallwatch import ring
from stallwatch.exporters.ranks.monitor import RankMonitor
from stallwatch.exporters.ranks.notes import Notes
from stallwatch.exporters.ranks.reduction import RankReduction
from stallwatch.exporters.ranks.ring_reader import RingReader
from stallwatch.ring import Kind
from stallwatch.trainer_hooks.recording.ring_writer import remove_stale_rings
from tests.support.rings import make


def write(writer, numbers):
    for number in numbers:
        writer.write(Kind.COUNT, seq=number)


def read(reader, now=0.0):
    """Sequence numbers, with a negative number for each loss."""
    runs = reader.read_records(now)
    return [item for run in runs for item in ([-run] if isinstance(run, int) else [record.seq for record in run])]


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def test_record_of_an_operation_reads_like_any_other(tmp_path):
    writer, path = make(tmp_path)
    writer.step = 9
    writer.write(Kind.ISSUE, 8, channel=1, seq=2, op=3, size=4, dtype=5, site=6)
    writer.write_operation(Kind.ISSUE, 8, ring.OPERATION_FIELDS.pack(2, 4, 1, 3, 5, 6))
    ((first, second),) = RingReader(path, Counter()).read_records(0.0)
    assert second == first._replace(number=2, time=second.time)


def test_ring_of_the_first_releases_hooks_is_read(tmp_path, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(ring, "VERSION", 1)
        writer, path = make(tmp_path)
    write(writer, [7])
    assert read(RingReader(path, Counter())) == [7]


def test_record_fills_one_cache_line():
    assert ring.RECORD.size == 64


@pytest.mark.parametrize(("gc_began_at", "inside"), [(1.0, "gc"), (59.9, None)])
def test_brief_garbage_collection_does_not_explain_a_long_pause(gc_began_at, inside):
    reduction = RankReduction(Notes(), 0.0, lambda *_: None)
    reduction.add([ring.Record(1, gc_began_at, 0.0, 0, 0, 0, ring.Span.GC, 0, 0, 0, Kind.BEGIN, 0)])
    assert reduction.activity(60.0, ring.Pulse(60.0, 0.0, 0, 0)).inside == inside


def test_records_arrive_once_and_in_order_across_the_wrap(tmp_path):
    writer, path = make(tmp_path)
    reader = RingReader(path, lost := Counter())
    for first in range(0, 500, 50):
        write(writer, range(first, first + 50))
        assert read(reader) == list(range(first, first + 50))
    assert (read(reader), lost) == ([], {})


def test_overrun_is_counted_and_reading_goes_on_from_what_is_left(tmp_path):
    writer, path = make(tmp_path)
    reader = RingReader(path, lost := Counter())
    write(writer, range(1000))
    assert read(reader) == [-944, *range(944, 1000)]
    assert lost == {"overrun": 944}


def test_torn_record_is_waited_for_then_skipped_and_counted(tmp_path):
    writer, path = make(tmp_path)
    reader = RingReader(path, lost := Counter())
    write(writer, range(1, 6))
    overwrite(path, ring.RECORDS_OFFSET + 3 * ring.RECORD.size + 24, b"\xff")
    assert read(reader, now=0.0) == [1, 2]
    assert read(reader, now=2.0) == [-1, 4, 5]
    assert lost == {"torn": 1}


@pytest.mark.parametrize("seed", range(20))
def test_ranges_give_back_the_ranks(seed):
    ranks = sorted(random.Random(seed).sample(range(40), seed + 1))
    assert [rank for part in ring.to_ranges(ranks) for rank in range(*part)] == ranks


def test_strided_group_of_thousands_is_one_range():
    assert ring.to_ranges(list(range(3, 16384, 8))) == [(3, 16380, 8)]


def make_stale(path):
    overwrite(path, ring.PULSE_OFFSET, ring.with_crc(ring.PULSE.pack(time.monotonic() - 61, 0, 0, 0)))


def replace_with(path, create):
    path.unlink()
    create(path)


DAMAGE = {
    "empty": ("truncated", lambda path: os.truncate(path, 0)),
    "cut in its records": ("truncated", lambda path: os.truncate(path, ring.RECORDS_OFFSET + 100)),
    "another format": ("foreign", lambda path: path.write_bytes(b"SQLite format 3\0" * 100)),
    "a link": ("foreign", lambda path: replace_with(path, lambda path: path.symlink_to(__file__))),
    "a pipe": ("foreign", lambda path: replace_with(path, os.mkfifo)),
    "a folder": ("foreign", lambda path: replace_with(path, os.mkdir)),
    "endless": ("foreign", lambda path: os.truncate(path, 1 << 32)),
    "a newer version": ("version", lambda path: overwrite(path, 8, b"\x09")),
    "a damaged header": ("torn", lambda path: overwrite(path, 13, b"\x01")),
    "a damaged note": ("torn", lambda path: overwrite(path, ring.notes_offset(64) + 3, b'"')),
    "long dead": ("stale", make_stale),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_bad_ring_is_skipped_and_counted_once_and_its_neighbour_is_read(tmp_path, damage):
    reason, spoil = DAMAGE[damage]
    spoil(make(tmp_path)[1])
    make(tmp_path, job="neighbour")
    ranks = RankMonitor(tmp_path, "node")
    for later in (0, 5):
        ranks.discover(time.monotonic() + (later if reason != "stale" else 0))
        assert [report.identity.job for report in ranks.reports(time.monotonic())] == ["neighbour"]
    assert ranks.skipped_rings == {reason: 1}
    assert bool(ranks.blind_spots()) == (reason != "stale")


@pytest.mark.parametrize("removes_files", [True, False], ids=["a service", "one scrape"])
def test_rank_that_ended_half_a_minute_ago_is_kept_only_for_a_single_scrape(tmp_path, removes_files):
    _, path = make(tmp_path)
    overwrite(path, ring.PULSE_OFFSET, ring.with_crc(ring.PULSE.pack(time.monotonic() - 30, 0, 0, 0)))
    ranks = RankMonitor(tmp_path, "node", removes_files)
    ranks.discover(time.monotonic())
    ranks.reports(time.monotonic())
    assert bool(ranks.watched) == path.exists() == (not removes_files)


def test_ring_that_is_cut_while_it_is_read_is_dropped(tmp_path):
    _, path = make(tmp_path)
    ranks = RankMonitor(tmp_path, "node")
    ranks.discover(time.monotonic())
    os.truncate(path, 10)
    assert ranks.reports(time.monotonic()) == []
    assert ranks.skipped_rings == {"truncated": 1}


@pytest.mark.parametrize("seed", range(30))
def test_well_formed_nonsense_never_gets_past_the_exporter_as_an_error(tmp_path, seed):
    dice = random.Random(seed)
    writer, _ = make(tmp_path, capacity=256)
    writer.note(group={"key": "g", "title": "", "ranges": [[0, 1, 1]]}, channel={"id": 1, "group": "g", "lane": "all"})
    for _ in range(200):
        numbers = [dice.choice([0, 1, 2, 2**16 - 1]) for _ in range(6)]
        writer.write(dice.randrange(14), dice.randrange(128), *numbers, dice.choice([0, 1, -1, float("nan"), 1e300]))
    ranks = RankMonitor(tmp_path, "node")
    ranks.discover(time.monotonic())
    assert len(ranks.reports(time.monotonic())) + ranks.skipped_rings["torn"] == 1


def test_rank_removes_old_dead_rings_and_no_others(tmp_path):
    old, fresh = (make(tmp_path)[1].rename(tmp_path / f"stallwatch-1-{name}.ring") for name in ("old", "fresh"))
    make_stale(old)
    remove_stale_rings(tmp_path)
    assert list(tmp_path.iterdir()) == [fresh]


def test_text_that_two_threads_note_at_once_has_one_id(tmp_path, monkeypatch):
    """Writing a note releases the GIL, and the side thread may then sample the line that is being noted."""
    writer, _ = make(tmp_path)
    both_are_noting, note = threading.Barrier(2), writer.note
    monkeypatch.setattr(writer, "note", lambda **fields: (both_are_noting.wait(timeout=60), note(**fields)))
    with ThreadPoolExecutor(2) as threads:
        ids = set(threads.map(writer.text, ["train.py:12"] * 2))
    assert [writer.text_of(text_id) for text_id in ids] == ["train.py:12"]

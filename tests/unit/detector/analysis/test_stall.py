"""When a stall is named and when it pages, at the default limits."""

import signal

import pytest
from msgspec.structs import replace

from stallwatch.config.settings import Settings
from stallwatch.config.thresholds import Thresholds
from stallwatch.detector.analysis.stall.detect import find_stall
from stallwatch.detector.pipeline import Pipeline
from stallwatch.protocol.batch import ExceptionInfo, ExitInfo, Frontier, Group, Operation, Phase, Wait
from tests.support.model import batch, job_of, report, waiting


def stall_in(reports, now=0.0):
    return find_stall(job_of(reports), now, Thresholds())


def outcome(finding):
    return finding and (finding.severity, finding.action)


def stall(seconds, timeout=1800, **culprit):
    peers = [waiting(rank, 3, seconds, timeout=timeout) for rank in (0, 2)]
    return [*peers, report(1, 3, idle=seconds, **culprit)]


@pytest.mark.parametrize("is_gpu_behind", [False, True])
@pytest.mark.parametrize(("idle", "culprits"), [(0.3, {1}), (1.6, {1}), (3, {1, 3})])
def test_rank_whose_last_report_is_from_before_the_stall_is_not_blamed_with_the_culprit(idle, culprits, is_gpu_behind):
    other = report(3, 4, idle=idle)
    other = replace(other, frontier=replace(other.frontier, device_behind=is_gpu_behind))
    finding = stall_in([waiting(0, 4, 3), report(1, 4, idle=3, stopped_seconds=3), waiting(2, 4, 3), other])
    assert (finding.severity, finding.ranks) == ("page", culprits)


@pytest.mark.parametrize(("heard_at", "is_hung"), [(0, False), (4.5, True)])
def test_collective_that_others_have_left_is_stuck_only_if_a_later_report_still_shows_a_rank_inside(heard_at, is_hung):
    job = job_of([waiting(0, 3, 12), waiting(1, 3, 12), report(2, 3, idle=12)])
    for now in (0.5, 4.5):
        job.update(report(1, 3, reached=10), now)
        job.update(report(2, 3, reached=10), now)
    job.update(waiting(0, 3, 12 + heard_at), heard_at)
    finding = find_stall(job, 4.5, Thresholds(stall_seconds=3))
    assert (finding and finding.headline.startswith("every member is inside")) == (is_hung or None)


NAMED, PAGED, WARNED = ("info", "none"), ("page", "restart"), ("page", "none")


@pytest.mark.parametrize(
    ("seconds", "culprit", "expected"),
    [
        (1.9, {"stopped_seconds": 1.9}, None),
        (2.1, {"stopped_seconds": 2.1}, PAGED),
        (9, {"stopped_seconds": 0.5}, None),
        (9.9, {}, None),
        (10.1, {}, NAMED),
        (59, {}, NAMED),
        (61, {}, PAGED),
        (61, {"pulse_age": 61}, PAGED),
        (599, {"quiet_seconds": 20}, NAMED),
        (601, {"quiet_seconds": 20}, WARNED),
        (200, {"quiet_seconds": 61}, PAGED),
        (599, {"inside": "compile"}, NAMED),
        (599, {"starting_up": True}, NAMED),
        (601, {"starting_up": True}, WARNED),
        (700, {"phase": Phase("evaluation", 700, 3600)}, None),
        (901, {"phase": Phase("evaluation", 901, 3600)}, WARNED),
        (31, {"phase": Phase("evaluation", 31, 30)}, PAGED),
    ],
)
def test_limits(seconds, culprit, expected):
    assert outcome(stall_in(stall(seconds, **culprit))) == expected


@pytest.mark.parametrize(("since", "quiet", "expected"), [(0.3, 0.1, None), (15, 0.1, NAMED), (61, 61, PAGED)])
def test_time_in_a_declared_phase_does_not_count_once_it_is_left(since, quiet, expected):
    job = job_of(stall(700, quiet_seconds=0.1, phase=Phase("evaluation", 700, 3600)))
    for item in stall(700 + since, quiet_seconds=quiet):
        job.update(item, since)
    assert outcome(find_stall(job, since, Thresholds())) == expected


@pytest.mark.parametrize("arrived", [waiting(1, 3, 0.01), report(1, 3, reached=10)], ids=["inside", "through"])
def test_late_rank_that_has_just_come_does_not_turn_the_wait_into_a_fault_of_the_network(arrived):
    job = job_of(stall(120, quiet_seconds=0.1))
    job.update(arrived, 0.1)
    assert find_stall(job, 0.1, Thresholds()) is None
    for item in (waiting(0, 3, 190), waiting(2, 3, 190), report(1, 3, reached=10, idle=70)):
        job.update(item, 70)
    assert outcome(find_stall(job, 70, Thresholds())) == PAGED


@pytest.mark.parametrize("arrived", [waiting(1, 3, 0.01), report(1, 3, reached=10)], ids=["inside", "through"])
def test_late_rank_whose_first_report_shows_that_it_has_just_come_is_no_fault_of_the_network(arrived):
    assert stall_in([waiting(0, 3, 120), arrived, waiting(2, 3, 120)]) is None
    assert outcome(stall_in([waiting(0, 3, 120), report(1, 3, reached=10, idle=70), waiting(2, 3, 120)])) == PAGED


@pytest.mark.parametrize(("pulse_age", "cause"), [(1.8, "user_code"), (60, "gil_held")])
def test_one_late_pulse_is_not_a_held_gil(pulse_age, cause):
    assert stall_in(stall(61, pulse_age=pulse_age)).cause == cause


def test_no_limit_exceeds_half_the_timeout():
    assert outcome(stall_in(stall(14, timeout=30))) == NAMED
    assert outcome(stall_in(stall(16, timeout=30))) == PAGED


def test_pause_that_a_rank_has_survived_at_a_line_raises_the_limit_there_only():
    job = job_of(stall(50))
    job.update(report(1, 3), 0.0)
    for location, expected in [("train.py:7", None), ("train.py:99", PAGED)]:
        for item in stall(100, location=location):
            job.update(item, 0.0)
        assert outcome(find_stall(job, 0.0, Thresholds())) == expected


def test_rank_of_a_silent_exporter_is_never_blamed():
    job = job_of([report(1, 3, stopped_seconds=0.1)], seen_at=0.0)
    for rank in (0, 2):
        job.update(waiting(rank, 3, 70), 70.0)
    finding = find_stall(job, 70.0, Thresholds())
    assert (finding.cause, finding.culprits, outcome(finding)) == ("unknown", [], WARNED)
    assert "exporter of node-0" in job.blind_spots(70.0, 5.0)[0]


EXCUSES = {"phase": {"phase": Phase("evaluation", 120, 3600)}, "work": {}}


@pytest.mark.parametrize("excuse", EXCUSES.values(), ids=EXCUSES)
@pytest.mark.parametrize("silent", [1, 2], ids=["the late rank", "a waiter"])
def test_exporter_that_falls_silent_in_a_harmless_pause_pages_only_when_the_silence_lasts(excuse, silent):
    job = job_of(stall(120, quiet_seconds=0.1, **excuse))
    for since, pages in [(6, False), (61, silent == 1)]:
        for item in stall(120 + since, quiet_seconds=0.1, **excuse):
            if item.identity.rank != silent:
                job.update(item, since)
        assert (find_stall(job, since, Thresholds()).severity == "page") == pages


def test_wait_on_an_unseen_rank_counts_from_when_the_last_seen_one_came():
    job = job_of([waiting(2, 3, 1)])
    for now, late_for, expected in [(120, 0.1, NAMED), (179, 59, NAMED), (181, 61, WARNED)]:
        job.update(waiting(0, 3, now), now)
        job.update(waiting(1, 3, late_for), now)
        assert outcome(find_stall(job, now, Thresholds())) == expected


@pytest.mark.parametrize("is_awaited", [True, False])
@pytest.mark.parametrize("state", [{"starting_up": True}, {"inside": "compile"}, EXCUSES["phase"]])
def test_long_queue_on_a_gpu_is_no_proof_in_start_up_a_compile_or_a_phase(is_awaited, state):
    behind = [replace(report(rank, 3, idle=90, **state), frontier=Frontier(device_behind=True)) for rank in range(3)]
    finding = stall_in([waiting(0, 3, 90), behind[1], waiting(2, 3, 90)] if is_awaited else behind)
    assert outcome(finding) in (None, NAMED)


def test_unreported_rank_that_has_taken_part_is_unseen_and_not_never_started():
    finding = stall_in([waiting(rank, 3, 20) for rank in (0, 2)])
    assert (finding.cause, finding.culprits) == ("unknown", [])


def test_all_inside_one_operation_is_an_honest_unknown():
    finding = stall_in([waiting(rank, 3, 61) for rank in range(3)])
    assert (finding.cause, finding.owner, finding.culprits, finding.severity) == ("unknown", "unknown", [], "page")
    assert "the default group" in finding.headline


@pytest.mark.parametrize(
    ("name", "is_fault"), [("all_to_all_single", False), ("all_gather", False), ("broadcast", True)]
)
def test_uneven_sizes_are_a_mismatch_only_where_they_are_illegal(name, is_fault):
    finding = stall_in([waiting(rank, 3, 5, name, size=9 if rank == 2 else 8) for rank in range(3)])
    assert (finding and (finding.cause, finding.ranks)) == (("collective_mismatch", {2}) if is_fault else None)


def test_one_absent_rank_among_thousands():
    finding = stall_in([*(waiting(rank, 4096, 11) for rank in range(4096) if rank != 91), report(91, 4096, idle=11)])
    assert finding.ranks == {91}
    assert max(map(len, finding.evidence)) < 120


def terminated(rank, gone, last_alive):
    return report(rank, 3, idle=last_alive, pulse_age=last_alive, ending=ExitInfo(gone, gone, signal=signal.SIGTERM))


def test_cancelled_job_is_no_incident():
    assert stall_in([terminated(rank, gone=5 - rank / 50, last_alive=5.02) for rank in range(3)]) is None


def test_one_rank_terminated_while_its_peers_ran_on_is_a_crash():
    finding = stall_in([terminated(0, 4.97, 4.99), terminated(1, 5, 5.02), terminated(2, 4.96, 4.99)])
    assert (finding.kind, finding.cause, finding.ranks) == ("crash", "process_died", {1})


@pytest.mark.parametrize(("terminated_ago", "cause", "rank"), [(4.99, "exited_early", 1), (5.3, "process_died", 2)])
def test_rank_that_a_quick_launcher_ends_is_not_blamed_for_one_that_left(terminated_ago, cause, rank):
    closed = ExceptionInfo("RuntimeError", "gloo: Connection closed by peer")
    victim = waiting(0, 3, 5.4, ending=ExitInfo(5.1, 5, 1, raised=closed))
    leaver = report(1, 3, idle=5.2, ending=ExitInfo(5.2, 5.15, 0))
    ended = waiting(2, 3, 5.4, ending=ExitInfo(terminated_ago, terminated_ago, signal=signal.SIGTERM))
    finding = stall_in([victim, leaver, ended])
    assert (finding.cause, finding.ranks) == (cause, {rank})


def test_ranks_that_nccls_watchdog_aborts_are_victims_of_the_one_that_ran_out_of_memory():
    aborted = [waiting(rank, 3, 605, timeout=600, ending=ExitInfo(5, 5, signal=signal.SIGABRT)) for rank in (0, 2)]
    raised = ExceptionInfo("OutOfMemoryError", "CUDA out of memory", "train.py:3")
    finding = stall_in([*aborted, report(1, 3, idle=606, ending=ExitInfo(606, None, 1, raised=raised))])
    assert (finding.kind, finding.cause, finding.ranks) == ("hang", "out_of_memory", {1})


def test_cuda_error_that_surfaces_through_nccl_is_the_ranks_own():
    own = ExceptionInfo("DistBackendError", "NCCL watchdog: CUDA error: an illegal memory access was encountered")
    echo = ExceptionInfo("DistBackendError", "NCCL error: remote process exited")
    reports = [report(rank, 3, ending=ExitInfo(5, 4, 1, raised=own if rank == 2 else echo)) for rank in range(3)]
    assert stall_in(reports).ranks == {2}


def test_rank_that_exited_cleanly_is_a_culprit_only_if_somebody_waits_on_it():
    done = report(1, 3, idle=30, ending=ExitInfo(30, 30, 0))
    assert stall_in([report(0, 3, idle=100), done, report(2, 3, idle=100)]) is None
    assert stall_in([waiting(0, 3, 30), done, waiting(2, 3, 30)]).cause == "exited_early"


@pytest.mark.parametrize("was_suspended", [True, False])
def test_node_that_its_scheduler_resumes_first_has_not_waited_for_the_others_all_that_time(was_suspended):
    """A `run`'s exporter is suspended with its ranks, so nobody sees them stopped."""
    pipeline = Pipeline(Settings())
    for rank in range(2):
        pipeline.ingest(batch([report(rank, 2)], f"run-1-n{rank}"), 0.0, 1000.0)
    pipeline.ingest(batch([waiting(0, 2, 600)], "run-1-n0", was_suspended=was_suspended), 0.0, 1600.0)
    pipeline.tick(1600.2)
    assert [item.severity for item in pipeline.incidents()] == ([] if was_suspended else ["info"])


@pytest.mark.parametrize(("idle", "culprits"), [(0.1, None), (30, {1})])
def test_rank_whose_report_is_older_than_the_end_of_a_long_pause_is_not_left_behind(idle, culprits):
    """Rank 0 has finished the collective in which rank 1 was last seen, and rank 2 waits for rank 1 in another."""
    pair = waiting(1, 3, 30)
    pair = replace(pair, frontier=replace(pair.frontier, groups={"g": Group("g", "a pair", [(0, 2, 1)], 1800)}))
    receive = Operation("p", "from1", 1, "recv", 30)
    behind = Frontier({"p/from1": 1}, Wait([receive], 30), groups={"p": Group("p", "a pipeline", [(1, 3, 1)], 1800)})
    reports = [report(0, 3, reached=10, idle=idle), pair, replace(report(2, 3, idle=30), frontier=behind)]
    finding = stall_in([report(0, 3), *reports])
    assert (finding and finding.ranks) == culprits

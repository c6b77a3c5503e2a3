"""The slowness tests, on simulated compute times."""

import numpy as np
import pytest
from msgspec.structs import replace

from stallwatch.detector.analysis.slow.cusum import median_bound
from stallwatch.detector.state.history import StepHistory
from stallwatch.ring import is_sampled
from tests.support.model import noisy, slowness, summary


def tickets(findings):
    return ((steps, finding) for steps, finding in findings if finding.severity == "ticket")


@pytest.mark.parametrize(("slower", "within"), [(0.3, 20), (0.1, 100)])
@pytest.mark.parametrize("world", [2, 3, 4, 64])
@pytest.mark.parametrize("onset", [0, 50])
def test_straggler_is_named_in_time(slower, within, world, onset):
    for seed in range(3):
        own = noisy(seed, onset + within, world)
        own[onset:, seed % world] *= 1 + slower
        _, finding = next(tickets(slowness(own)))
        assert (finding.kind, finding.ranks, finding.action) == ("straggler", {seed % world}, "none")


def test_cost_is_the_step_with_the_culprit_at_its_peers_level():
    own = noisy(0, 100, 8, noise=0.001)
    own[:, 5] *= 1.5
    *_, (_, finding) = slowness(own, every=100)
    assert finding.slowdown == pytest.approx(0.152 / 0.102, rel=0.01)


@pytest.mark.parametrize("world", [2, 4, 32])
def test_heavy_tailed_noise_and_cards_five_percent_apart_raise_no_ticket(world):
    dice = np.random.default_rng(world)
    own = 0.1 * np.exp(0.03 * dice.standard_t(3, (1500, world))) * np.linspace(1, 1.05, world)
    own[dice.random(own.shape) < 0.01] *= 5
    assert list(tickets(slowness(own, every=10))) == []


def test_small_change_counts_on_a_gpu_but_the_same_offset_from_the_start_is_only_mentioned():
    for onset, expected in [(80, "ticket"), (0, "info")]:
        own = noisy(1, 280, 16)
        own[onset:, 3] *= 1.05
        found = [finding for _, finding in slowness(own, 10, lambda step, rank: {"device_timed": True})]
        assert {(finding.severity, finding.ranks) for finding in found[-3:]} == {(expected, frozenset({3}))}


def test_both_ranks_of_a_slow_node_are_named():
    own = noisy(2, 40, 4)
    own[:, 2:] *= 1.4
    assert next(tickets(slowness(own, every=40)))[1].ranks == {2, 3}


def test_finding_ends_soon_after_the_rank_recovers():
    own = noisy(3, 160, 4)
    own[20:100, 1] *= 1.5
    assert 100 <= max(steps for steps, _ in tickets(slowness(own))) <= 110


@pytest.mark.parametrize("others_pause", [False, True])
@pytest.mark.parametrize("every", [1, 3])
@pytest.mark.parametrize(("field", "cause"), [("gc", "gc"), ("loader", "data_loader")])
def test_rank_that_pauses_most_often_gets_a_ticket_only_if_that_costs_time(field, cause, every, others_pause):
    steps, pauses = np.arange(96), np.zeros((96, 64))
    pauses[steps % every == 0, 3] = 0.1
    pauses[steps, 8 + steps % 48] = 0.11 * others_pause
    found = slowness(noisy(6, 96, 64) + pauses, 96, lambda step, rank: {field: pauses[step, rank]})
    assert [(item.cause, item.ranks) for _, item in tickets(found)] == ([] if others_pause else [(cause, {3})])


def test_rank_that_waits_for_a_cpu_is_only_an_info():
    own = noisy(4, 60, 4)
    own[:, 2] += 0.05
    found = list(slowness(own, 20, lambda step, rank: {"cpu_queue_own": 0.05 * (rank == 2)}))
    assert {(finding.severity, finding.headline) for _, finding in found} == {
        ("info", "rank 2 is slow: waiting for a CPU")
    }


@pytest.mark.parametrize(("input_after", "expected"), [(128, ["slowdown"]), (256, [])])
def test_everyone_slower_is_a_slowdown_unless_the_work_has_grown(input_after, expected):
    own = noisy(5, 140, 4)
    own[70:] *= 2
    found = slowness(own, 5, lambda step, rank: {"input_size": 128 if step < 70 else input_after})
    assert sorted({finding.kind for _, finding in found}) == expected


def test_slower_transfers_are_a_slow_network_and_a_stragglers_waiting_time_is_not():
    own = noisy(6, 120, 4)
    found = slowness(own, 10, lambda step, rank: {"transfer": 0.002 if step < 60 else 0.05})
    assert {(finding.kind, finding.ranks) for _, finding in found} == {("slow_network", frozenset())}
    own[60:, 0] *= 1.5
    assert {finding.kind for _, finding in slowness(own, 10)} == {"straggler"}


@pytest.mark.parametrize(
    ("queued_before", "queued_after", "expected"),
    [(0.0002, 0.006, set()), (0.0002, 0.001, {"slow_network"}), (0.006, 0.006, {"slow_network"})],
    ids=["the CPUs became busy", "too little to explain it", "they were as busy before"],
)
def test_gloo_transfers_that_wait_for_cpus_are_no_slow_network(queued_before, queued_after, expected):
    before, after = {"transfer": 0.002, "cpu_queue": queued_before}, {"transfer": 0.03, "cpu_queue": queued_after}
    found = slowness(noisy(6, 120, 4), 10, lambda step, rank: before if step < 60 else after)
    assert {finding.kind for _, finding in found} == expected


@pytest.mark.parametrize(
    ("is_on_gpus", "before", "after", "more_compute", "expected"),
    [
        (True, 0.001, 0.005, 1, {"slow_network"}),
        (False, 0.001, 0.005, 1, set()),
        (True, 0.0002, 0.001, 1, set()),
        (True, 0.006, 0.01, 1, set()),
        (True, 0.001, 0.005, 1.1, set()),
    ],
    ids=["plain", "on CPUs", "costs under 2%", "not doubled", "compute grew too"],
)
def test_slow_path_that_costs_little_is_a_ticket_only_with_clear_proof(
    is_on_gpus, before, after, more_compute, expected
):
    own = noisy(6, 120, 4, noise=0.003)
    own[60:] *= more_compute
    found = list(
        slowness(own, 5, lambda step, rank: {"transfer": before if step < 60 else after, "device_timed": is_on_gpus})
    )
    assert {finding.kind for _, finding in found} == expected
    assert all(step >= 90 and finding.slowdown == pytest.approx(1.04, abs=0.005) for step, finding in found)


def lossy_history(is_lost):
    """Return the number of complete steps and their transfer times, for 80 ranks of which rank 0 arrives last."""
    history = StepHistory(80)
    for index in range(20):
        for rank in (rank for rank in range(80) if not is_lost(index, rank)):
            history.add(rank, summary(index, 0.1 if rank else 0.2, 0.2, 80), 0.0)
    steps = history.recent().complete()
    return len(steps), [round(row["g/all"], 3) for row in steps.transfers.as_dicts()]


def test_steps_of_a_large_job_count_though_one_nodes_batch_was_lost():
    assert lossy_history(lambda step, rank: step in (3, 9) and rank // 8 == step) == (20, [0.002] * 20)


def test_step_that_lacks_more_than_a_tenth_of_the_ranks_is_left_out():
    assert lossy_history(lambda step, rank: step == 3 and rank > 70) == (19, [0.002] * 19)


@pytest.mark.parametrize("since", [0, 5])
def test_wait_for_a_rank_that_has_stopped_reporting_is_not_taken_for_a_transfer(since):
    _, transfers = lossy_history(lambda step, rank: step >= since and rank == 0)
    assert (transfers[:since], np.isnan(transfers[since:]).all(), len(transfers)) == ([0.002] * since, True, 20)


def test_steps_are_aligned_by_sequence_number_after_a_rank_has_sat_some_out():
    history = StepHistory(2)
    for index in range(30):
        history.add(0, summary(index, 1 + index, 50, 2), 0.0)
        if not 10 <= index < 20:
            step = summary(index, 1 + index, 50, 2)
            history.add(1, replace(step, number=step.number - 10 * (index >= 20)), 0.0)
    own = history.recent().own
    assert np.isnan(own[10:20, 1]).all()
    assert own[20:, 1] == pytest.approx(own[20:, 0])


def test_confidence_bound_of_the_median_holds_as_often_as_it_claims():
    draws = np.random.default_rng(0).standard_cauchy((4000, 25))
    assert 0.002 < np.mean([median_bound(values) > 0 for values in draws]) <= 0.0125


def on_gpus(**fields):
    return lambda step, rank: {"device_timed": True} | {name: value(step, rank) for name, value in fields.items()}


def test_five_percent_is_found_among_many_gpus_in_the_fifty_steps_that_are_timed_of_two_hundred():
    found = []
    for seed in range(10):
        own = noisy(seed, 70, 64)
        own[20:, 7] *= 1.05
        found += {finding.ranks for _, finding in tickets(slowness(own, 10, on_gpus()))}
    assert (set(found), len(found) >= 9) == ({frozenset({7})}, True)


def test_card_that_was_always_a_little_slow_is_not_named_with_a_straggler():
    own = noisy(7, 120, 16, noise=0.005)
    own[:, 2] *= 1.04
    own[60:, 9] *= 1.3
    assert {finding.ranks for _, finding in tickets(slowness(own, 20, on_gpus()))} == {frozenset({9})}


@pytest.mark.parametrize(("lagging", "expected"), [([3], [("data_loader", {3})]), (range(8), [])])
def test_loader_that_is_late_in_one_step_of_four_is_named_unless_all_are(lagging, expected):
    own, late = noisy(8, 50, 8), np.zeros((50, 8))
    for rank in lagging:
        late[rank % 4 :: 4, rank] = 0.1
    found = tickets(slowness(own + late, 50, on_gpus(loader=lambda step, rank: late[step, rank])))
    assert [(finding.cause, finding.ranks) for _, finding in found] == expected


@pytest.mark.parametrize("period", [2, 3, 4, 8, 16])
def test_timed_steps_miss_no_phase_of_a_period(period):
    phases = np.bincount([step % period for step in range(1, 100 * period) if is_sampled(step)], minlength=period)
    assert 15 <= phases.min() <= phases.max() <= 35

"""How runs are scored, and the verdicts that the scorecard once found wrong."""

import json
import subprocess
import sys
from collections import Counter

import pytest

from benchmarks.scorecard.card import card
from benchmarks.scorecard.plans import FULL, KINDS, plans
from benchmarks.scorecard.scoring import mistakes, score
from benchmarks.scorecard.tables import lines
from benchmarks.scorecard.trial import STALLWATCH, Outcome, Plan, Verdict, play
from benchmarks.simulator.truth import Truth
from tests.support.rigs import ROOT

BROKEN_GPU = Truth(True, [5], causes=["ecc"], is_broken=True)


def said(*ranks, time=20.0, **fields):
    return Verdict(time, 0, frozenset(ranks), frozenset(rank // 4 for rank in ranks), **fields)


@pytest.mark.parametrize(
    ("truth", "incidents", "expected"),
    [
        (BROKEN_GPU, [[said(5, cause="ecc", evicts=True)]], (1, 1, 1, 0, 0)),
        (BROKEN_GPU, [[said(), said(5)]], (1, 1, 0, 0, 0)),
        (BROKEN_GPU, [[said()]], (None, 0, 0, 0, 0)),
        (BROKEN_GPU, [[said(4, 5)]], (0, 0, 0, 0, 0)),
        (BROKEN_GPU, [[said(1, evicts=True), said(5)]], (0, 0, 0, 0, 1)),
        (BROKEN_GPU, [[said(5)], [said(6)]], (0.5, 1, 0, 0, 0)),
        (BROKEN_GPU, [[said(5, time=9, pages=True, cause="ecc")]], (0, 0, 0, 1, 0)),
        (Truth(True, [5]), [[said(5, evicts=True)]], (1, 1, None, 0, 1)),
        (Truth(True), [[said()]], (1, 1, None, 0, 0)),
        (Truth(True), [[said(5)]], (0, 0, None, 0, 0)),
        (Truth(False), [[said(pages=True)]], (0, None, None, 1, 0)),
    ],
)
def test_only_the_culprit_and_nobody_else_is_right(truth, incidents, expected):
    outcome = Outcome("kind", 8, 4, 0, truth, onset=10.0, alarms={STALLWATCH: dict(enumerate(incidents))})
    total = score([outcome], STALLWATCH)
    shares = (total.precision.value, total.recall.value, total.cause_accuracy.value)
    assert (*shares, total.false_pages, total.wrong_evictions) == expected


def test_tables_show_each_kind_with_its_interval_beside_the_baselines():
    found = {STALLWATCH: {"a": [said(5, cause="ecc")]}, "time-out": {"a": [said(1)]}}
    runs = [Outcome("ECC", 8, 4, 0, BROKEN_GPU, 10.0, alarms=found), Outcome("steady", 8, 4, 0, Truth(False), 10.0)]
    saved = json.dumps(card({"kinds": runs, "fleet": [], "slowness": [], "hours": []}))
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines(json.loads(saved))]
    always, never = "1/1 (0.02 to 1)", "0/1 (0 to 0.98)"
    assert ["ECC", always, never, never, never, always, "10.0 s"] in rows
    assert ["steady", *[always] * 4] in rows


def test_full_card_has_every_kind_at_three_sizes_and_a_healthy_day():
    wanted = plans(FULL, 0, KINDS)
    runs = Counter((plan.kind.name, plan.world) for plan in wanted["kinds"])
    assert runs == {(kind.name, world): n for kind in KINDS for world, n in {8: 30, 512: 30, 4096: 3}.items()}
    assert sum(plan.seconds for plan in wanted["hours"] if plan.world == 512) == 24 * 3600


@pytest.mark.parametrize(
    ("name", "seed"),
    [("link flap", 1), ("stray barrier", 0), ("slow loader", 3), ("dead node", 3000), ("bad path", 2009)],
)
@pytest.mark.thorough(but=("link flap", "stray barrier"))
@pytest.mark.guard
def test_verdict_is_right_from_first_to_last(name, seed):
    (kind,) = [kind for kind in KINDS if kind.name == name]
    assert mistakes(play(Plan(kind, 8, seed), is_recorded=False), STALLWATCH) == []


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
@pytest.mark.thorough(but=("slow loader", "stray barrier", "dead node", "TCP fallback"))
def test_compact_batches_give_the_same_verdicts_at_the_same_times(kind):
    plain, compact = (play(Plan(kind, 8, 5, is_compact=form), is_recorded=False) for form in (False, True))
    assert list(compact.alarms[STALLWATCH].values()) == list(plain.alarms[STALLWATCH].values())


@pytest.mark.parametrize("seed", [11, 1001])
def test_first_steps_of_a_job_with_long_steps_page_nobody(seed):
    (kind,) = [kind for kind in KINDS if kind.name == "105 s steps"]
    assert mistakes(play(Plan(kind, 8, seed)), STALLWATCH) == []


@pytest.mark.thorough
def test_command_gives_the_same_card_for_the_same_seed():
    command = [sys.executable, "-m", "benchmarks.scorecard", "--json", "--kind=TCP fallback", "--ranks=8", "--seed=0"]
    first, second = (subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout for _ in range(2))
    result = json.loads(first)
    assert [result[name] for name in ("precision", "recall", "cause_accuracy", "wrong_evictions")] == [1, 1, 1, 0]
    assert first == second


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("runs", "status", "said"), [("8=1", 0, "1/1"), ("8=0", 1, "nothing to run"), ("9=1", 2, "as in 512=10")]
)
def test_number_of_runs_can_be_chosen(runs, status, said):
    command = [sys.executable, "-m", "benchmarks.scorecard", "--kind=TCP fallback", "--ranks=8", f"--runs={runs}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, said in done.stdout + done.stderr) == (status, True), done.stderr

"""From outcomes to figures. docs/accuracy.md defines each."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from scipy import stats

from .trial import Outcome, Verdict


@dataclass(frozen=True)
class Share:
    count: int
    of: int

    @property
    def value(self) -> float | None:
        return self.count / self.of if self.of else None

    @property
    def interval(self) -> tuple[float, float]:
        """Clopper and Pearson's, at 95%."""
        low, high = stats.binomtest(self.count, self.of).proportion_ci() if self.of else (0.0, 1.0)
        return float(low), float(high)


@dataclass(frozen=True)
class Score:
    runs: int
    precision: Share
    recall: Share
    cause_accuracy: Share
    quiet: Share  # of the healthy runs
    false_alarms: int
    false_pages: int
    wrong_evictions: int


def mistakes(outcome: Outcome, method: str) -> list[str]:
    counts, incidents = _count(outcome, method), outcome.alarms.get(method, {}).values()
    faults = {
        "a false alarm": counts["false"],
        "too many or too few are named": counts["claims"] > counts["right"] + counts["false"],
        "the culprit is not named": counts["faults"] > counts["found"],
        "the cause is not named": counts["with cause"] > counts["right cause"],
        "a healthy node is to be evicted": counts["evictions"],
    }
    said = [verdict.summary for verdicts in incidents for verdict in verdicts]
    return (
        [f"{', '.join(wrong)}; it said {said}"] if (wrong := [text for text, is_so in faults.items() if is_so]) else []
    )


def score(outcomes: Iterable[Outcome], method: str) -> Score:
    total: Counter[str] = Counter()
    for outcome in outcomes:
        total += _count(outcome, method)
    return Score(
        total["runs"],
        Share(total["right"], total["claims"]),
        Share(total["found"], total["faults"]),
        Share(total["right cause"], total["with cause"]),
        Share(total["quiet"], total["runs"] - total["faults"]),
        total["false"],
        total["false pages"],
        total["evictions"],
    )


def first_right(outcome: Outcome, method: str) -> Verdict | None:
    incidents = [item for item in outcome.alarms.get(method, {}).values() if _is_right(item, outcome)]
    named = [verdict for verdicts in incidents for verdict in verdicts if _names_all(verdict, outcome)]
    return min(named, key=lambda verdict: verdict.time, default=None)


def _count(outcome: Outcome, method: str) -> Counter[str]:
    truth, counts = outcome.truth, Counter(runs=1)
    broken = _guilty_nodes(outcome) if truth.is_broken else set()
    has_right_cause = False
    for verdicts in outcome.alarms.get(method, {}).values():
        is_false = not truth.is_fault or verdicts[0].time < outcome.onset
        is_right = _is_right(verdicts, outcome)
        counts["claims"] += is_false or is_right or any(verdict.nodes for verdict in verdicts)
        counts["right"] += is_right
        counts["false"] += is_false
        counts["false pages"] += is_false and any(verdict.pages for verdict in verdicts)
        counts["evictions"] += any(v.evicts and (is_false or not v.nodes <= broken) for v in verdicts)
        has_right_cause |= not is_false and verdicts[-1].cause in truth.causes
    counts["faults"], counts["found"] = truth.is_fault, first_right(outcome, method) is not None
    counts["with cause"], counts["right cause"] = bool(truth.causes), has_right_cause
    counts["quiet"] = not truth.is_fault and not counts["false"]
    return counts


def _guilty_nodes(outcome: Outcome) -> set[int]:
    return {rank // outcome.per_node for rank in outcome.truth.ranks}


def _is_right(verdicts: list[Verdict], outcome: Outcome) -> bool:
    """It never named an innocent, and it ended by naming all the guilty."""
    truth, nodes = outcome.truth, _guilty_nodes(outcome)
    is_clean = all(v.nodes <= nodes and (truth.by_node or v.ranks <= set(truth.ranks)) for v in verdicts)
    return truth.is_fault and verdicts[0].time >= outcome.onset and is_clean and _names_all(verdicts[-1], outcome)


def _names_all(verdict: Verdict, outcome: Outcome) -> bool:
    truth = outcome.truth
    return verdict.nodes == _guilty_nodes(outcome) and (truth.by_node or verdict.ranks == set(truth.ranks))

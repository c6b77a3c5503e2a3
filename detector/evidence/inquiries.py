"""Asks exporters for their ranks' stacks or traces, and collects the answers."""

import itertools
import secrets
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from stallwatch.protocol.batch import RankAnswer
from stallwatch.protocol.replies import Question, QuestionKind
from stallwatch.protocol.traces import MAX_TRACED_RANKS

from ..state.attempt import Attempt
from ..state.rank_view import RankView


class ReceivedAnswer(NamedTuple):
    answer: RankAnswer
    taken_at: float  # its batch's time


@dataclass(eq=False)
class Inquiry:
    """One question to some ranks of an attempt."""

    number: int
    kind: QuestionKind
    attempt: Attempt
    deadline: float
    waiting: dict[str, dict[str, int]]  # the ranks that have yet to answer, by exporter and ring
    answers: dict[int, ReceivedAnswer] = field(default_factory=dict)  # by rank

    def is_over(self, now: float) -> bool:
        return not self.waiting or now >= self.deadline


class Inquiries:
    """The questions that await answers."""

    def __init__(self) -> None:
        # An exporter answers each number once, so a restarted detector must not use the same ones.
        self._numbers = itertools.count(1 + secrets.randbits(48))
        self._open: dict[int, Inquiry] = {}
        self._last_traces: dict[Attempt, dict[int, ReceivedAnswer]] = {}  # of ranks that have failed

    def ask(self, attempt: Attempt, kind: QuestionKind, views: Iterable[RankView], deadline: float) -> Inquiry:
        known = dict(self._last_traces.get(attempt, {})) if kind == "trace" else {}
        waiting: defaultdict[str, dict[str, int]] = defaultdict(dict)
        for view in views:
            if view.rank not in known:
                waiting[view.exporter][_own_name(view)] = view.rank
        number = next(self._numbers)
        self._open[number] = Inquiry(number, kind, attempt, deadline, dict(waiting), known)
        return self._open[number]

    def take_answers(
        self, exporter: str, answers: Iterable[RankAnswer], attempts: Iterable[Attempt], taken_at: float
    ) -> None:
        for answer in answers:
            received = ReceivedAnswer(answer, taken_at)
            if answer.question == 0:
                self._keep_last_trace(exporter, received, attempts)
            elif inquiry := self._open.get(answer.question):
                _record(inquiry, exporter, received)

    def are_any_open(self, now: float) -> bool:
        if self._open:
            self._open = {number: inquiry for number, inquiry in self._open.items() if not inquiry.is_over(now)}
        return bool(self._open)

    def questions_for(self, exporter: str, now: float) -> list[Question]:
        """Return the questions that an exporter has yet to answer."""
        asking = [item for item in self._open.values() if exporter in item.waiting] if self.are_any_open(now) else []
        return [Question(item.number, item.kind, list(item.waiting[exporter])) for item in asking]

    def forget(self, attempt: Attempt) -> None:
        """End the inquiries of an attempt with the answers that they have."""
        self._last_traces.pop(attempt, None)
        for inquiry in [inquiry for inquiry in self._open.values() if inquiry.attempt is attempt]:
            self._open.pop(inquiry.number).waiting.clear()

    def _keep_last_trace(self, exporter: str, received: ReceivedAnswer, attempts: Iterable[Attempt]) -> None:
        small = (a for a in attempts if exporter in a.exporters and a.job.world_size <= MAX_TRACED_RANKS)
        for attempt in small:
            for view in attempt.job.ranks.values():
                if (view.exporter, _own_name(view)) == (exporter, received.answer.ring):
                    self._last_traces.setdefault(attempt, {})[view.rank] = received
        for inquiry in self._open.values():
            if inquiry.kind == "trace":
                _record(inquiry, exporter, received)


def _record(inquiry: Inquiry, exporter: str, received: ReceivedAnswer) -> None:
    """Keep an answer, if it is about one of that exporter's own ranks."""
    rings = inquiry.waiting.get(exporter, {})
    if (rank := rings.pop(received.answer.ring, None)) is not None:
        inquiry.answers[rank] = received
        if not rings:
            del inquiry.waiting[exporter]


def _own_name(view: RankView) -> str:
    """Return the exporter's own name for a ring, without the suffix that keeps users apart."""
    return view.ring.partition("@")[0]

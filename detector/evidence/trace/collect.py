"""Chooses the ranks of a trace, and takes one for each new verdict while its steps are still in the rings."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from stallwatch.protocol.traces import MAX_TRACED_RANKS, TraceSpan

from ...incidents.tracked import TrackedIncident
from ...incidents.tracker import IncidentTracker
from ...state.attempt import Attempt
from ...state.job import JobState
from ...state.rank_view import RankView
from ..inquiries import Inquiries, Inquiry

_NEIGHBOURS = 3  # of the first culprit, since those share the most groups with it
_PATIENCE_SECONDS = 8.0


class TracedRank(NamedTuple):
    rank: int
    node: str
    is_culprit: bool
    read_at: float  # on the detector's clock, so only as exact as a batch's delay is known
    spans: list[TraceSpan]


@dataclass(frozen=True)
class JobTrace:
    """The traces of some or all of a job's ranks."""

    job: str
    world_size: int
    ranks: list[TracedRank]
    unanswered: list[int]


def ranks_to_trace(job: JobState, culprits: Collection[int]) -> list[RankView]:
    """Return all ranks of a small job. Of a large one, return its culprits and a sample of their peers."""
    chosen = dict.fromkeys([rank for rank in sorted(culprits) if rank in job.ranks][: MAX_TRACED_RANKS // 2])
    known = sorted(job.ranks)
    if chosen:
        place = known.index(next(iter(chosen)))
        chosen |= dict.fromkeys(known[max(0, place - 1) : place + _NEIGHBOURS])
    others, room = [rank for rank in known if rank not in chosen], MAX_TRACED_RANKS - len(chosen)
    chosen |= dict.fromkeys(others if len(others) <= room else (others[i * len(others) // room] for i in range(room)))
    return [job.ranks[rank] for rank in sorted(chosen)]


def trace_of(inquiry: Inquiry, asked: list[RankView], culprits: Collection[int]) -> JobTrace:
    ranks = [
        TracedRank(view.rank, view.node, view.rank in culprits, received.taken_at - trace.age, trace.spans)
        for view in asked
        if (received := inquiry.answers.get(view.rank)) and (trace := received.answer.trace) and trace.spans
    ]
    unanswered = sorted({view.rank for view in asked} - {item.rank for item in ranks})
    return JobTrace(inquiry.attempt.job.name, inquiry.attempt.job.world_size, ranks, unanswered)


class IncidentTraces:
    """Takes the traces that are stored with incidents."""

    def __init__(self, inquiries: Inquiries) -> None:
        self._inquiries = inquiries
        self._verdicts: dict[str, object] = {}  # by incident: the one that was last traced
        self._asked: dict[str, tuple[Inquiry, list[RankView], frozenset[int]]] = {}
        self._traces: dict[str, JobTrace] = {}

    def ask_for(self, attempt: Attempt, tracker: IncidentTracker, now: float) -> None:
        """Ask for a trace for each of the attempt's incidents that has a new verdict."""
        for tracked in tracker.open():
            if tracked.attempt is attempt and tracked.found_at == now and self._is_new(tracked):
                views = ranks_to_trace(attempt.job, tracked.ranks)
                inquiry = self._inquiries.ask(attempt, "trace", views, now + _PATIENCE_SECONDS)
                self._asked[tracked.incident.id] = (inquiry, views, tracked.ranks)

    def collect(self, known_incidents: Collection[str], now: float) -> None:
        """Keep the traces whose answers are in."""
        for name, (inquiry, views, culprits) in list(self._asked.items()):
            if inquiry.is_over(now):
                del self._asked[name]
                if (trace := trace_of(inquiry, views, culprits)).ranks:
                    self._traces[name] = trace
        for name in self._verdicts.keys() - set(known_incidents):
            del self._verdicts[name]

    def add(self, incident_id: str, trace: JobTrace) -> None:
        """Keep a trace that another detector has taken."""
        self._traces[incident_id] = trace

    def take(self) -> dict[str, JobTrace]:
        """Return the traces that were collected since the last call, by incident."""
        traces, self._traces = self._traces, {}
        return traces

    def _is_new(self, tracked: TrackedIncident) -> bool:
        incident = tracked.incident
        verdict = (incident.kind, incident.severity, tracked.ranks)
        # An incident that an earlier detector has opened has its trace already.
        known = self._verdicts.get(incident.id, None if tracked.remembered_until is None else verdict)
        self._verdicts[incident.id] = verdict
        return verdict != known

"""The exporter's /metrics."""

import itertools
import socket
import threading
from collections.abc import Iterable, Iterator
from http.server import ThreadingHTTPServer

from prometheus_client import CollectorRegistry, MetricsHandler
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from stallwatch import metrics, ring
from stallwatch.messages import RankReport

from .ranks import Ranks
from .sender import Sender
from .watched_rank import WatchedRank

_SKIP_REASONS = ("foreign", "truncated", "torn", "stale", "version", "unreadable")
_BOUNDS = (*map(str, metrics.DURATION_BUCKETS_SECONDS), "+Inf")

_Ranks = dict[tuple[str, str], tuple[WatchedRank, RankReport]]


class RankCollector(Collector):
    def __init__(self, ranks: Ranks, sender: Sender | None, lock: threading.Lock) -> None:
        self._ranks = ranks
        self._sender = sender
        self._lock = lock

    def collect(self) -> Iterable[Metric]:
        with self._lock:
            return [*self._of_ranks(self._current()), *self._of_exporter()]

    def _current(self) -> _Ranks:
        """After a restart two rings share a job and a rank, and only the newer may show."""
        oldest_first = sorted(self._ranks.latest.items(), key=lambda item: -item[1].age)
        return {
            (report.identity.job, str(report.identity.rank)): (self._ranks.watched[name], report)
            for name, report in oldest_first
            if name in self._ranks.watched
        }

    def _of_ranks(self, ranks: _Ranks) -> Iterator[Metric]:
        reports = {labels: report for labels, (_, report) in ranks.items()}
        up = {labels: report for labels, report in reports.items() if report.recording and not report.ending}
        yield metrics.RANK_UP.family((labels, labels in up) for labels in reports)
        yield metrics.RANK_STEPS.family((labels, report.activity.step) for labels, report in reports.items())
        yield metrics.RANK_IDLE.family((labels, report.activity.idle_seconds) for labels, report in up.items())
        yield metrics.RANK_TIME.family(
            ((*labels, part), seconds)
            for labels, (rank, _) in ranks.items()
            for part, seconds in rank.time_by_part.items()
        )
        histogram = metrics.COLLECTIVE_DURATION.histogram()
        for labels, (rank, _) in ranks.items():
            named = {rank.reader.notes.texts.get(op): durations for op, durations in rank.durations.items()}
            for name, durations in named.items():
                if name and name not in ring.GROUP_OPERATIONS:
                    buckets = list(zip(_BOUNDS, itertools.accumulate(durations.buckets), strict=True))
                    histogram.add_metric((*labels, name), buckets, durations.seconds)
        yield histogram

    def _of_exporter(self) -> Iterator[Metric]:
        ranks = self._ranks
        yield metrics.RINGS_SKIPPED.family(((reason,), ranks.skipped_rings[reason]) for reason in _SKIP_REASONS)
        yield metrics.RECORDS_LOST.family(((reason,), ranks.lost_records[reason]) for reason in ("torn", "overrun"))
        if self._sender:
            yield metrics.BATCHES_BUFFERED.single(self._sender.buffered)
            yield metrics.BATCHES_DROPPED.single(self._sender.dropped)
            yield metrics.DETECTOR_UP.single(self._sender.detector_is_up)


def serve(registry: CollectorRegistry, listener: socket.socket) -> None:
    server = ThreadingHTTPServer(("", 0), MetricsHandler.factory(registry), bind_and_activate=False)
    server.socket.close()
    server.socket = listener
    threading.Thread(target=server.serve_forever, args=(3600,), name="metrics", daemon=True).start()

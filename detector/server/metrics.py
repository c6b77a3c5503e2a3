"""The detector's /metrics."""

import asyncio
import contextlib
import itertools
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from typing import get_args

from stallwatch import metrics
from stallwatch.errors import StallwatchError
from stallwatch.incident import SEVERITIES, Incident, Owner
from stallwatch.metrics import Reading
from stallwatch.text import verdict
from stallwatch.text.metrics_writer import MetricsWriter

from ..jobs.outline import replica_counts, unseen_count
from ..remediation.records import LIVE
from .overview import faulty_nodes, unmonitored_nodes
from .service import Service

_OLDEST_RELAYED_SECONDS = 15.0
_RELAYED_SHARE = 0.02  # of the leader's time, however many detectors are scraped


class Scrapes:
    """Writes a detector's metrics. stallwatch/metrics.py defines them.

    The values are copied on the event loop, which owns the state, and written off it: thousands of nodes take a while.
    """

    def __init__(self, partition: str) -> None:
        self._partition = partition
        self.batches: Counter[str] = Counter()  # over HTTP, by the label `result`
        self._writer, self._relayed_writer = MetricsWriter(), MetricsWriter()
        self._own_load: Callable[[], tuple[int, int]] | None = None
        self._ask_leader: Callable[[], Awaitable[bytes]] | None = None
        self._relayed: asyncio.Future[bytes] | None = None
        self._relayed_until = float("-inf")

    def use_bus(self, own_load: Callable[[], tuple[int, int]], ask_leader: Callable[[], Awaitable[bytes]]) -> None:
        """`own_load` returns the nodes of this detector's share, and the jobs that it owns.

        `ask_leader` returns the leader's `relayed_text`, or raises StallwatchError.
        """
        self._own_load, self._ask_leader = own_load, ask_leader

    async def text(self, service: Service | None) -> bytes:
        """Return the page. Without the fleet's series, it has none in their place: zeros would look like health."""
        readings = [metrics.DETECTOR_ACTIVE.read([((self._partition,), service is not None)])]
        if self._own_load:
            nodes, jobs = self._own_load()
            readings += [metrics.SHARE_NODES.read([((), nodes)]), metrics.OWNED_JOBS.read([((), jobs)])]
        readings += self._of_fleet(service) if service else ()
        text = await asyncio.to_thread(self._writer.render, readings)
        if self._ask_leader and service is None:
            with contextlib.suppress(StallwatchError):
                text += await self._ask_leader()
        return text

    async def relayed_text(self, service: Service) -> bytes:
        """Return the fleet's series for another detector to show, with a label that marks them as copies."""
        if self._relayed is None or (self._relayed.done() and time.monotonic() >= self._relayed_until):
            self._relayed = asyncio.ensure_future(self._write_relayed(service))
        return await self._relayed

    async def _write_relayed(self, service: Service) -> bytes:
        began_at, label = time.monotonic(), metrics.RELAYED_LABEL
        readings = [
            replace(metric, labels=(*metric.labels, label)).read(((*values, "true"), x) for values, x in samples)
            for metric, samples in self._of_fleet(service)
        ]
        text = await asyncio.to_thread(self._relayed_writer.render, readings)
        self._relayed_until = began_at + min((time.monotonic() - began_at) / _RELAYED_SHARE, _OLDEST_RELAYED_SECONDS)
        return text

    def _of_fleet(self, service: Service) -> list[Reading]:
        batches = self.batches + service.summaries.batches if service.summaries else self.batches
        readings = [metrics.BATCHES.read(((result,), batches[result]) for result in ("accepted", "refused"))]
        if service.summaries:
            readings.append(metrics.SHARES.read([((), service.summaries.shares(time.monotonic()))]))
        return [*readings, *_ServiceMetrics(service).all()]


class _ServiceMetrics:
    def __init__(self, service: Service) -> None:
        self._service = service

    def all(self) -> Iterator[Reading]:
        incidents = [item for item in self._service.current() if item.status == "open"]
        return itertools.chain(
            self._monitoring_metrics(incidents), self._incident_metrics(incidents), self._route_metrics()
        )

    def _monitoring_metrics(self, incidents: list[Incident]) -> Iterator[Reading]:
        service, pipeline, now = self._service, self._service.pipeline, time.monotonic()
        still_open = Counter((item.kind, item.severity) for item in incidents)
        labels = [(kind, severity) for kind in verdict.KIND_TAGS for severity in SEVERITIES]
        yield metrics.OPEN_INCIDENTS.read((pair, still_open[pair]) for pair in labels)  # type: ignore[index]
        is_up = dict.fromkeys(pipeline.registry.exporters.missing_nodes, False)
        for state in pipeline.registry.exporters.of_nodes:
            is_up[state.node] = (
                is_up.get(state.node, True) and now - state.reported_at <= pipeline.thresholds.silent_seconds
            )
        yield metrics.EXPORTER_UP.read(((node,), up) for node, up in is_up.items())
        unmonitored: Counter[str] = Counter()
        for attempt in pipeline.registry.all_attempts:
            if not attempt.is_over:
                unmonitored[attempt.job.name] += unseen_count(attempt, now, pipeline.thresholds.silent_seconds)
        yield metrics.BLIND_RANKS.read(((job,), count) for job, count in unmonitored.items())
        replicas = {a.job.name: counts for a in pipeline.registry.all_attempts if (counts := replica_counts(a))[0]}
        yield metrics.REPLICA_COMPARISONS.read(((job,), compared) for job, (compared, _) in replicas.items())
        yield metrics.ODD_REPLICAS.read(((job,), odd) for job, (_, odd) in replicas.items())
        errors = pipeline.errors + service.problems.counts()
        yield metrics.DETECTOR_ERRORS.read(
            ((part,), errors[part]) for part in ("analysis", "store", "actions", "exhibits", "runs")
        )
        action_log = service.controller.action_log
        states = Counter(action.state for action in action_log.live)
        yield metrics.ACTIONS.read(((state,), states[state]) for state in LIVE)
        yield metrics.NODE_EVICTED.read(((node,), 1) for node in sorted(action_log.nodes_out))
        yield metrics.ACTIONS_PAUSED.read([((), action_log.paused_by is not None)])

    def _incident_metrics(self, incidents: list[Incident]) -> Iterator[Reading]:
        pipeline, price = self._service.pipeline, self._service.settings.gpu_hour_price
        yield metrics.INCIDENT_INFO.read(
            (
                (i.id, i.job or "", next(iter(i.nodes), ""), i.kind, i.cause, i.owner, i.severity),
                i.opened_at.timestamp(),
            )
            for i in incidents
        )
        is_blind = unmonitored_nodes(pipeline.registry, time.monotonic(), pipeline.thresholds.silent_seconds)
        faulty = faulty_nodes(incidents)
        yield metrics.NODE_BLIND.read(((node,), value) for node, value in is_blind.items())
        yield metrics.NODE_UNHEALTHY.read(((node,), node in faulty) for node in sorted({*is_blind, *faulty}))
        yield metrics.WATCHED_TIME.read([((), pipeline.monitor.watched_gpu_seconds)])
        yield metrics.LOST_TIME.read(((owner,), pipeline.tracker.lost_gpu_seconds(owner)) for owner in get_args(Owner))
        by_job = pipeline.accountant.gpu_seconds.items()
        yield metrics.JOB_TIME.read(((job, part), value) for job, parts in by_job for part, value in parts.items())
        yield metrics.JOB_GOODPUT.read(((job,), value) for job, value in pipeline.accountant.goodput.items())
        yield metrics.EXPLORER_INFO.read([((self._service.settings.explorer_url.rstrip("/"),), 1)])
        if price is not None:
            yield metrics.PRICE.read([((), price)])

    def _route_metrics(self) -> Iterator[Reading]:
        workers, results = self._service.notifier.workers, ("delivered", "failed", "dropped")
        yield metrics.NOTIFICATIONS.read(
            ((worker.name, result), worker.results[result]) for worker in workers for result in results
        )
        yield metrics.UNROUTED.read(((page,), 1) for page in self._service.notifier.unrouted)
        ages = {
            worker.name: [time.time() - notification.at.timestamp() for notification in worker.waiting]
            for worker in workers
        }
        yield metrics.OUTBOX_MESSAGES.read(((name,), len(waiting)) for name, waiting in ages.items())
        yield metrics.OUTBOX_AGE.read(((name,), max([0.0, *waiting])) for name, waiting in ages.items())

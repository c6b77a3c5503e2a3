"""The detector's /metrics."""

import time
from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from stallwatch import metrics, wording
from stallwatch.incident import SEVERITIES

from .remediation.records import LIVE
from .service import Service


class DetectorCollector(Collector):
    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        service, engine, now = self._service, self._service.engine, time.monotonic()
        still_open = Counter((item.kind, item.severity) for item in service.current() if item.status == "open")
        labels = [(kind, severity) for kind in wording.KIND_TAGS for severity in SEVERITIES]
        yield metrics.OPEN_INCIDENTS.family((pair, still_open[pair]) for pair in labels)  # type: ignore[index]
        is_up: dict[str, bool] = {}
        for state in engine.fleet.exporters.values():
            is_up[state.node] = is_up.get(state.node, True) and now - state.heard_at <= engine.limits.silent_seconds
        yield metrics.EXPORTER_UP.family(((node,), up) for node, up in is_up.items())
        blind: Counter[str] = Counter()
        for job in engine.status(now).jobs:
            if job.state != "ended":
                blind[job.job] += job.world_size - job.watched_ranks
        yield metrics.BLIND_RANKS.family(((job,), count) for job, count in blind.items())
        yield metrics.BATCHES.family(((result,), service.batches[result]) for result in ("accepted", "refused"))
        yield metrics.DETECTOR_ERRORS.family(
            ((part,), engine.errors[part]) for part in ("analysis", "store", "actions")
        )
        ledger = service.remediator.ledger
        states = Counter(work.state for work in ledger.live)
        yield metrics.ACTIONS.family(((state,), states[state]) for state in LIVE)
        yield metrics.NODE_EVICTED.family(((node,), 1) for node in sorted(ledger.nodes_out))
        yield metrics.ACTIONS_PAUSED.single(ledger.paused_by is not None)

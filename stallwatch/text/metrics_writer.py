"""Writes metrics in the text format of Prometheus."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.core import Metric as Family
from prometheus_client.registry import Collector

from stallwatch.metrics import Metric, Reading, Sample


@dataclass
class _OneFamily(Collector):
    family: Family

    def collect(self) -> Iterable[Family]:
        return [self.family]


class MetricsWriter:
    """Turns samples into text, and reuses the text of each metric whose samples have not changed.

    prometheus-client escapes every label of every series each time, and most metrics rarely change.
    """

    def __init__(self) -> None:
        self._cached: dict[str, tuple[object, bytes]] = {}  # by metric name: the samples, and their text

    def render_samples(self, samples: Iterable[Sample]) -> bytes:
        by_metric: defaultdict[Metric, list[tuple[Sequence[str], float]]] = defaultdict(list)
        for metric, labels, value in samples:
            by_metric[metric].append((labels, value))
        return self.render(by_metric.items())

    def render(self, readings: Iterable[Reading]) -> bytes:
        return b"".join(
            self._reuse(metric.name, series) or self._write(metric.name, series, metric.family(series))
            for metric, series in readings
        )

    def render_families(self, families: Iterable[Family]) -> bytes:
        return b"".join(
            self._reuse(family.name, family.samples) or self._write(family.name, family.samples, family)
            for family in families
        )

    def _reuse(self, name: str, samples: object) -> bytes | None:
        old_samples, text = self._cached.get(name, (None, None))
        return text if samples == old_samples else None

    def _write(self, name: str, samples: object, family: Family) -> bytes:
        text = generate_latest(_OneFamily(family))
        self._cached[name] = (samples, text)
        return text

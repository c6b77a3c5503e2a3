"""The catalogue of metrics. docs/reference.md is checked against it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Final, Literal

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.core import Metric as Family

DURATION_BUCKETS_SECONDS: Final = (0.0001, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 60.0)


@dataclass(frozen=True)
class Metric:
    name: str
    type: Literal["gauge", "counter", "histogram"]
    help: str
    labels: tuple[str, ...] = ()

    def family(self, samples: Iterable[tuple[Sequence[str], float]]) -> Family:
        kind = CounterMetricFamily if self.type == "counter" else GaugeMetricFamily
        family = kind(self.name, self.help, labels=self.labels)
        for labels, value in samples:
            family.add_metric(labels, value)
        return family

    def single(self, value: float) -> Family:
        return self.family([((), value)])

    def histogram(self) -> HistogramMetricFamily:
        return HistogramMetricFamily(self.name, self.help, labels=self.labels)


# Prometheus sets `job` itself, so a training job is `training_job`.
_RANK = ("training_job", "rank")

COLLECTIVE_DURATION = Metric(
    "stallwatch_collective_duration_seconds",
    "histogram",
    "From the issue of an operation until the rank saw it finished; includes waiting for late members.",
    (*_RANK, "op"),
)
RANK_UP = Metric("stallwatch_rank_up", "gauge", "1 while the rank's process lives and its hooks record.", _RANK)
RANK_STEPS = Metric("stallwatch_rank_steps_total", "counter", "Steps that the rank has finished.", _RANK)
RANK_IDLE = Metric("stallwatch_rank_idle_seconds", "gauge", "Time since the rank last communicated or stepped.", _RANK)
RANK_TIME = Metric(
    "stallwatch_rank_time_seconds_total",
    "counter",
    "Time of measured steps, by part: blocked, loader, gc or compute.",
    (*_RANK, "part"),
)
RINGS_SKIPPED = Metric(
    "stallwatch_rings_skipped_total",
    "counter",
    "Rings that were not read, by reason: foreign, truncated, torn, stale, version or unreadable.",
    ("reason",),
)
RECORDS_LOST = Metric(
    "stallwatch_ring_records_lost_total",
    "counter",
    "Records that were not read, by reason: torn or overrun.",
    ("reason",),
)
BATCHES_BUFFERED = Metric("stallwatch_exporter_buffered_batches", "gauge", "Batches that wait for the detector.")
BATCHES_DROPPED = Metric(
    "stallwatch_exporter_dropped_batches_total", "counter", "Batches lost to a full buffer, or refused by the detector."
)
DETECTOR_UP = Metric("stallwatch_detector_up", "gauge", "1 if the detector took the last batch. Absent without one.")

EXPORTER_METRICS: Final = (
    COLLECTIVE_DURATION,
    RANK_UP,
    RANK_STEPS,
    RANK_IDLE,
    RANK_TIME,
    RINGS_SKIPPED,
    RECORDS_LOST,
    BATCHES_BUFFERED,
    BATCHES_DROPPED,
    DETECTOR_UP,
)

OPEN_INCIDENTS = Metric("stallwatch_open_incidents", "gauge", "Incidents that are open.", ("kind", "severity"))
EXPORTER_UP = Metric("stallwatch_exporter_up", "gauge", "0 while an exporter of the node is silent.", ("node",))
BLIND_RANKS = Metric("stallwatch_blind_ranks", "gauge", "Ranks of a running job that are not seen.", ("training_job",))
BATCHES = Metric("stallwatch_detector_batches_total", "counter", "Batches received: accepted or refused.", ("result",))
DETECTOR_ERRORS = Metric(
    "stallwatch_detector_errors_total", "counter", "The detector's own failures: analysis or store.", ("part",)
)

DETECTOR_METRICS: Final = (OPEN_INCIDENTS, EXPORTER_UP, BLIND_RANKS, BATCHES, DETECTOR_ERRORS)

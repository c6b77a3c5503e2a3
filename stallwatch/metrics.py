"""The catalogue of metrics. `make docs` writes the tables of docs/metrics.md from it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Final, Literal

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.core import Metric as Family

DURATION_BUCKETS_SECONDS: Final = (0.0001, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 60.0)


@dataclass(frozen=True, eq=False)
class Metric:
    """The definition of one Prometheus metric."""

    name: str
    type: Literal["gauge", "counter", "histogram"]
    help: str
    labels: tuple[str, ...] = ()

    def family(self, samples: Iterable[tuple[Sequence[str], float]]) -> Family:
        """Return this gauge or counter with its samples, each a pair of label values and a value."""
        kind = CounterMetricFamily if self.type == "counter" else GaugeMetricFamily
        family = kind(self.name, self.help, labels=self.labels)
        for labels, value in samples:
            family.add_metric(labels, value)
        return family

    def read(self, samples: Iterable[tuple[Sequence[str], float]]) -> "Reading":
        """Return this metric with a copy of its samples, of which another thread can make the `family`."""
        return self, list(samples)

    def single(self, value: float) -> Family:
        """Return this metric with one sample that has no labels."""
        return self.family([((), value)])

    def histogram(self) -> HistogramMetricFamily:
        """Return this histogram with no samples yet."""
        return HistogramMetricFamily(self.name, self.help, labels=self.labels)


Sample = tuple[Metric, tuple[str, ...], float]
Reading = tuple[Metric, list[tuple[Sequence[str], float]]]

RELAYED_LABEL: Final = "relayed"
"""Marks the copies of the leader's series on the other detectors of a bus."""

# Prometheus sets `job` itself, so a training job is `training_job`.
_RANK = ("training_job", "rank")

COLLECTIVE_DURATION = Metric(
    "stallwatch_collective_duration_seconds",
    "histogram",
    "Time from a collective's call until the rank saw it finish. It includes waiting for other ranks, so the slowest "
    "rank has the shortest. For collectives that overlap with compute it is an upper bound.",
    (*_RANK, "op"),
)
ALL_REDUCE_BYTES = Metric(
    "stallwatch_all_reduce_bus_bytes_total",
    "counter",
    "Bytes of finished all-reduces, times 2(n-1)/n for n ranks. Divide by their duration to get the bus bandwidth.",
    _RANK,
)
NODE_INFO = Metric(
    "stallwatch_node_info",
    "gauge",
    "The name of this exporter's node. Join other metrics to it on `job` and `instance`.",
    ("node",),
)
RANK_INFO = Metric(
    "stallwatch_rank_info", "gauge", "The node and the GPU of a running rank.", (*_RANK, "node", "gpu_uuid")
)
RANK_UP = Metric("stallwatch_rank_up", "gauge", "1 while the rank is running and its hooks are recording.", _RANK)
RANK_STEPS = Metric("stallwatch_rank_steps_total", "counter", "Steps that the rank has finished.", _RANK)
RANK_IDLE = Metric(
    "stallwatch_rank_idle_seconds", "gauge", "Time since the rank last communicated or finished a step.", _RANK
)
RANK_TIME = Metric(
    "stallwatch_rank_time_seconds_total",
    "counter",
    "Time in steps, by part: blocked (waiting for other ranks), loader, gc (garbage collection) or compute. "
    "Where only a sample of a GPU's steps is timed, the others are estimated from it.",
    (*_RANK, "part"),
)
RANK_LOSS = Metric("stallwatch_rank_loss", "gauge", "The last loss that the rank passed to `record`.", _RANK)
GRADIENT_NORM = Metric(
    "stallwatch_rank_gradient_norm",
    "gauge",
    "The norm of the gradient that the rank brought to the reduction in its last step. It includes any loss scale.",
    _RANK,
)
NON_FINITE_STEPS = Metric(
    "stallwatch_rank_non_finite_steps_total",
    "counter",
    "Steps in which the rank's gradient held a NaN or an infinity. A GradScaler causes a few in a healthy job.",
    _RANK,
)
PARAMETERS_SPOILED = Metric(
    "stallwatch_rank_parameters_non_finite",
    "gauge",
    "1 while a parameter of the rank holds a NaN or an infinity. Absent if its numbers are not checked.",
    _RANK,
)
CHECKPOINT_AGE = Metric(
    "stallwatch_checkpoint_age_seconds", "gauge", "Training time since the last checkpoint was saved or loaded.", _RANK
)
RINGS_SKIPPED = Metric(
    "stallwatch_rings_skipped_total",
    "counter",
    "Ranks' record buffers that were skipped, by reason: foreign, truncated, torn, stale, version or unreadable.",
    ("reason",),
)
RECORDS_LOST = Metric(
    "stallwatch_ring_records_lost_total",
    "counter",
    "Records of ranks that were lost, by reason: torn (half written) or overrun (overwritten before they were read).",
    ("reason",),
)
BATCHES_BUFFERED = Metric(
    "stallwatch_exporter_buffered_batches", "gauge", "Batches of reports waiting to be sent to the detector."
)
BATCHES_DROPPED = Metric(
    "stallwatch_exporter_dropped_batches_total",
    "counter",
    "Batches of reports lost because the send buffer was full, or refused by the detector.",
)
DETECTOR_UP = Metric(
    "stallwatch_detector_up", "gauge", "1 if the detector accepted the last batch. Absent if no detector is set."
)


def _gpu(name: str, help: str, *labels: str) -> tuple[str, Metric]:
    """Return a GPU metric with its short name. A name that ends in `_total` is a counter."""
    kind: Literal["counter", "gauge"] = "counter" if name.endswith("_total") else "gauge"
    return name, Metric(f"stallwatch_gpu_{name}", kind, help, ("gpu_uuid", *labels))


GPU_UP = _gpu("up", "1 while the driver (NVML) can read the GPU. At 0 its other series are absent.")[1]
GPU_INFO = _gpu(
    "info", "The GPU's index, address, model and driver.", "gpu", "pci_bus_id", "model", "driver", "nvlink_domain"
)[1]
GPU_ADAPTER = _gpu("adapter_info", "The active RDMA adapters nearest to the GPU.", "device", "distance")[1]
GPU_XIDS = _gpu("xid_events_total", "Driver errors (Xids) since the exporter started. A burst counts once.", "xid")[1]

GPU_VALUES: Final = dict(
    (
        _gpu("temperature_celsius", "Temperature of the chip."),
        _gpu("memory_temperature_celsius", "Temperature of the memory."),
        _gpu("temperature_margin_celsius", "Degrees left before the GPU slows itself down."),
        _gpu("temperature_limit_celsius", "Temperature limits: shutdown, slowdown, memory_max or gpu_max.", "limit"),
        _gpu("temperature_limit_margin_celsius", "The temperature limits as margins, on Ada and later GPUs.", "limit"),
        _gpu("sm_clock_hertz", "Clock of the compute cores (SMs)."),
        _gpu("sm_max_clock_hertz", "Highest possible clock of the compute cores."),
        _gpu("memory_clock_hertz", "Memory clock."),
        _gpu("memory_max_clock_hertz", "Highest possible memory clock."),
        _gpu("throttled", "1 while the clocks are lowered for this reason.", "reason"),
        _gpu("throttled_seconds_total", "Time for which the clocks were lowered for this reason.", "reason"),
        _gpu("power_watts", "Power drawn."),
        _gpu("power_limit_watts", "The enforced power limit."),
        _gpu("energy_joules_total", "Energy used since the driver was loaded."),
        _gpu("utilization_ratio", "Share of time with any kernel running. Waiting in a collective counts as busy."),
        _gpu("memory_utilization_ratio", "Share of time in which memory was read or written."),
        _gpu("memory_total_bytes", "Total memory."),
        _gpu("memory_used_bytes", "Memory in use."),
        _gpu("memory_free_bytes", "Free memory."),
        _gpu("memory_reserved_bytes", "Memory reserved by the driver."),
        _gpu("processes", "Compute processes that use the GPU."),
        _gpu("ecc_enabled", "1 if memory error correction (ECC) is on."),
        _gpu("ecc_errors_total", "Memory errors since the driver was loaded: corrected or uncorrected.", "type"),
        _gpu("ecc_lifetime_errors_total", "Memory errors over the GPU's lifetime.", "type"),
        _gpu("sram_error_threshold_exceeded", "1 if the on-chip memory (SRAM) has had too many errors."),
        _gpu("remapped_rows_total", "Bad memory rows that were replaced by spares, by the type of error.", "type"),
        _gpu("row_remap_pending", "1 if a bad memory row will be replaced at the next GPU reset."),
        _gpu("row_remap_failed", "1 if a bad memory row could not be replaced."),
        _gpu(
            "retired_pages_total",
            "Bad memory pages taken out of use, by the type of error. Before Ampere only.",
            "type",
        ),
        _gpu("page_retirement_pending", "1 if a bad memory page will be taken out of use at the next GPU reset."),
        _gpu("pcie_link_width", "PCIe lanes in use. May fall when idle."),
        _gpu("pcie_link_max_width", "The most PCIe lanes that the GPU and its slot allow."),
        _gpu("pcie_link_generation", "PCIe generation in use. May fall when idle."),
        _gpu("pcie_link_max_generation", "The highest PCIe generation that the GPU and its slot allow."),
        _gpu("pcie_replays_total", "PCIe packets that had to be sent again."),
        _gpu("nvlink_up", "1 while the NVLink is active or in power saving.", "link"),
        _gpu("nvlink_transmit_bytes_total", "Data sent over all NVLinks."),
        _gpu("nvlink_receive_bytes_total", "Data received over all NVLinks."),
        _gpu("nvlink_errors_total", "Errors on all NVLinks: replay, recovery, failed_recovery or crc.", "type"),
        _gpu("fabric_state", "Registration with the NVLink fabric: 1 not started, 2 in progress, 3 complete."),
        _gpu("fabric_registration_failed", "1 if registration with the NVLink fabric failed."),
        _gpu("fabric_health", "Health of the NVLink fabric: 1 healthy, 2 unhealthy, 3 limited."),
        _gpu("recovery_action", "What the driver asks for: 0 nothing, 1 a reset, 2 a reboot; others as in NVML."),
        _gpu("mig_enabled", "1 if the GPU is partitioned (MIG). All values are those of the whole card."),
        _gpu("persistence_mode", "1 if the driver stays loaded between jobs."),
    )
)

_PORT = ("device", "port")


def _port(name: str, help: str, *labels: str) -> tuple[str, Metric]:
    """Return an RDMA port's counter with its short name."""
    return name, Metric(f"stallwatch_infiniband_{name}_total", "counter", help, (*_PORT, *labels))


ADAPTER_INFO = Metric(
    "stallwatch_infiniband_info",
    "gauge",
    "The network adapter's address, model and firmware.",
    ("device", "pci_bus_id", "model", "board", "firmware"),
)
PORT_UP = Metric("stallwatch_infiniband_up", "gauge", "1 while the port is active.", _PORT)
PORT_STATE = Metric(
    "stallwatch_infiniband_state_id", "gauge", "The port's state: 1 down, 2 init, 3 armed, 4 active.", _PORT
)
PORT_PHYSICAL = Metric(
    "stallwatch_infiniband_physical_state_id",
    "gauge",
    "The link's physical state: 2 polling, 3 disabled, 5 link up.",
    _PORT,
)
PORT_RATE = Metric("stallwatch_infiniband_rate_bytes_per_second", "gauge", "The link's speed.", _PORT)
PORT_PINNED = Metric(
    "stallwatch_infiniband_pinned",
    "gauge",
    "1 for a counter that has reached its maximum and stopped counting.",
    (*_PORT, "file"),
)

PORT_COUNTERS: Final = dict(
    (
        _port("transmit_bytes", "Data sent."),
        _port("receive_bytes", "Data received."),
        _port("transmit_packets", "Packets sent."),
        _port("receive_packets", "Packets received."),
        _port("unicast_transmit_packets", "Unicast packets sent."),
        _port("unicast_receive_packets", "Unicast packets received."),
        _port("multicast_transmit_packets", "Multicast packets sent."),
        _port("multicast_receive_packets", "Multicast packets received."),
        _port("link_downed", "Times that the link went down."),
        _port("transmit_wait_ticks", "Clock ticks in which the port had data and could not send it."),
        _port("link_errors", "Errors of the cable and the link.", "file"),
        _port("discards", "Packets dropped.", "file"),
        _port("retransmissions", "Events that mean a packet was sent again.", "file"),
        _port("congestion_events", "RoCE congestion marks and notifications.", "file"),
        _port("failed_work", "Failed RDMA requests, and receivers that were not ready.", "file"),
    )
)

KERNEL_EVENTS = Metric(
    "stallwatch_kernel_events_total",
    "counter",
    "Errors in the kernel log since the exporter started: sxid (NVSwitch), mlx5 (network adapter) or oom (out of "
    "memory). A burst counts once.",
    ("source",),
)
_COLLECTOR = ("collector",)
COLLECTOR_SUCCESS = Metric(
    "stallwatch_collector_success", "gauge", "1 if the collector's last sample succeeded.", _COLLECTOR
)
COLLECTOR_DURATION = Metric(
    "stallwatch_collector_duration_seconds", "gauge", "How long the collector's last sample took.", _COLLECTOR
)
COLLECTOR_AGE = Metric(
    "stallwatch_collector_sample_age_seconds", "gauge", "Time since the collector's last successful sample.", _COLLECTOR
)

EXPORTER_METRICS: Final = (
    GPU_UP,
    GPU_INFO,
    GPU_ADAPTER,
    GPU_XIDS,
    *GPU_VALUES.values(),
    ADAPTER_INFO,
    PORT_UP,
    PORT_STATE,
    PORT_PHYSICAL,
    PORT_RATE,
    PORT_PINNED,
    *PORT_COUNTERS.values(),
    KERNEL_EVENTS,
    COLLECTOR_SUCCESS,
    COLLECTOR_DURATION,
    COLLECTOR_AGE,
    NODE_INFO,
    COLLECTIVE_DURATION,
    ALL_REDUCE_BYTES,
    RANK_INFO,
    RANK_UP,
    RANK_STEPS,
    RANK_IDLE,
    RANK_TIME,
    RANK_LOSS,
    GRADIENT_NORM,
    NON_FINITE_STEPS,
    PARAMETERS_SPOILED,
    CHECKPOINT_AGE,
    RINGS_SKIPPED,
    RECORDS_LOST,
    BATCHES_BUFFERED,
    BATCHES_DROPPED,
    DETECTOR_UP,
)

DETECTOR_ACTIVE = Metric(
    "stallwatch_detector_active",
    "gauge",
    "1 on the leader. 0 on a standby, which has no other series, and on the other detectors of a bus, which repeat the "
    'leader\'s series with the label `relayed="true"`.',
    ("partition",),
)
SHARE_NODES = Metric(
    "stallwatch_detector_share_nodes",
    "gauge",
    "On a bus, the nodes that have reported to this detector in the last minute.",
)
OWNED_JOBS = Metric("stallwatch_detector_owned_jobs", "gauge", "On a bus, the jobs that this detector analyses.")
SHARES = Metric(
    "stallwatch_detector_shares", "gauge", "On a bus, the detectors that the leader hears from, with itself."
)
OPEN_INCIDENTS = Metric("stallwatch_open_incidents", "gauge", "Incidents that are open.", ("kind", "severity"))
EXPORTER_UP = Metric("stallwatch_exporter_up", "gauge", "0 while an exporter on the node does not report.", ("node",))
REPLICA_COMPARISONS = Metric(
    "stallwatch_replica_comparisons_total",
    "counter",
    "Slices of the job's parameters that were compared between their replicas. While it stands still, none are.",
    ("training_job",),
)
ODD_REPLICAS = Metric(
    "stallwatch_odd_replicas",
    "gauge",
    "Ranks whose parameters differ from the majority of their replicas. Without a majority, all of those count.",
    ("training_job",),
)
BLIND_RANKS = Metric(
    "stallwatch_blind_ranks", "gauge", "Ranks of a running job that are not monitored.", ("training_job",)
)
BATCHES = Metric(
    "stallwatch_detector_batches_total",
    "counter",
    "Batches of reports received from exporters: accepted or refused.",
    ("result",),
)
DETECTOR_ERRORS = Metric(
    "stallwatch_detector_errors_total",
    "counter",
    "The detector's own failures, by part: analysis, store, actions, runs or exhibits (the explorer's charts).",
    ("part",),
)

ACTIONS = Metric("stallwatch_actions", "gauge", "Evictions and stops that are under way, by their state.", ("state",))
NODE_EVICTED = Metric(
    "stallwatch_node_evicted", "gauge", "1 from when a node is taken out of service until its release.", ("node",)
)
ACTIONS_PAUSED = Metric("stallwatch_actions_paused", "gauge", "1 between `stallwatch pause` and `stallwatch resume`.")

INCIDENT_INFO = Metric(
    "stallwatch_incident_opened_timestamp_seconds",
    "gauge",
    "When each open incident opened. `node` is that of its first culprit.",
    ("incident", "training_job", "node", "kind", "cause", "owner", "severity"),
)
NODE_UNHEALTHY = Metric(
    "stallwatch_node_unhealthy", "gauge", "1 while an open page or ticket blames the node's hardware.", ("node",)
)
NODE_BLIND = Metric(
    "stallwatch_node_blind",
    "gauge",
    "1 while the node's exporter does not report, or cannot read something.",
    ("node",),
)
WATCHED_TIME = Metric(
    "stallwatch_watched_gpu_seconds_total", "counter", "GPU time of all monitored jobs, counting one GPU per rank."
)
LOST_TIME = Metric(
    "stallwatch_lost_gpu_seconds_total", "counter", "GPU time lost to incidents, by who should fix them.", ("owner",)
)
JOB_TIME = Metric(
    "stallwatch_job_gpu_seconds_total",
    "counter",
    "A job's GPU time by part, as in `stallwatch runs`. A step is added a few seconds after it has ended.",
    ("training_job", "part"),
)
JOB_GOODPUT = Metric(
    "stallwatch_job_goodput_ratio",
    "gauge",
    "The share of its run's wall time so far that a job has spent computing and communicating.",
    ("training_job",),
)
PRICE = Metric("stallwatch_gpu_hour_price", "gauge", "The setting `gpu_hour_price`. Absent if it is not set.")

EXPLORER_INFO = Metric("stallwatch_explorer_info", "gauge", "The setting `explorer_url`, for links.", ("url",))

_ROUTE = ("route",)
NOTIFICATIONS = Metric(
    "stallwatch_notifications_total",
    "counter",
    "Attempts to deliver a notification: delivered, failed or dropped (given up).",
    (*_ROUTE, "result"),
)
UNROUTED = Metric(
    "stallwatch_incident_unrouted",
    "gauge",
    "1 for an open page that nobody is notified of, because no route matches it. Silenced pages do not count.",
    ("incident",),
)
OUTBOX_MESSAGES = Metric("stallwatch_outbox_messages", "gauge", "Notifications waiting to be delivered.", _ROUTE)
OUTBOX_AGE = Metric(
    "stallwatch_outbox_oldest_age_seconds", "gauge", "How long the oldest undelivered notification has waited.", _ROUTE
)

DETECTOR_METRICS: Final = (
    DETECTOR_ACTIVE,
    SHARES,
    SHARE_NODES,
    OWNED_JOBS,
    OPEN_INCIDENTS,
    EXPORTER_UP,
    BLIND_RANKS,
    REPLICA_COMPARISONS,
    ODD_REPLICAS,
    BATCHES,
    DETECTOR_ERRORS,
    ACTIONS,
    NODE_EVICTED,
    ACTIONS_PAUSED,
    INCIDENT_INFO,
    NODE_UNHEALTHY,
    NODE_BLIND,
    WATCHED_TIME,
    LOST_TIME,
    JOB_TIME,
    JOB_GOODPUT,
    PRICE,
    EXPLORER_INFO,
    NOTIFICATIONS,
    UNROUTED,
    OUTBOX_MESSAGES,
    OUTBOX_AGE,
)

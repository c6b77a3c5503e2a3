"""The catalogue of metrics. `make docs` writes the tables of docs/metrics.md from it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Final, Literal

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.core import Metric as Family

DURATION_BUCKETS_SECONDS: Final = (0.0001, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 60.0)


@dataclass(frozen=True, eq=False)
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


Sample = tuple[Metric, tuple[str, ...], float]

# Prometheus sets `job` itself, so a training job is `training_job`.
_RANK = ("training_job", "rank")

COLLECTIVE_DURATION = Metric(
    "stallwatch_collective_duration_seconds",
    "histogram",
    "From the issue of an operation until the rank saw it finished. It includes waiting, so a culprit's is the "
    "shortest. For overlapped operations it is an upper bound.",
    (*_RANK, "op"),
)
ALL_REDUCE_BYTES = Metric(
    "stallwatch_all_reduce_bus_bytes_total",
    "counter",
    "Bytes of finished all-reduces, times 2(n-1)/n. Over their duration it is the bus bandwidth.",
    _RANK,
)
NODE_INFO = Metric(
    "stallwatch_node_info", "gauge", "The node that this exporter reads. Join on job and instance.", ("node",)
)
RANK_INFO = Metric("stallwatch_rank_info", "gauge", "Where a living rank runs.", (*_RANK, "node", "gpu_uuid"))
RANK_UP = Metric("stallwatch_rank_up", "gauge", "1 while the rank's process lives and its hooks record.", _RANK)
RANK_STEPS = Metric("stallwatch_rank_steps_total", "counter", "Steps that the rank has finished.", _RANK)
RANK_IDLE = Metric("stallwatch_rank_idle_seconds", "gauge", "Time since the rank last communicated or stepped.", _RANK)
RANK_TIME = Metric(
    "stallwatch_rank_time_seconds_total",
    "counter",
    "Time of measured steps, by part: blocked, loader, gc or compute.",
    (*_RANK, "part"),
)
RANK_LOSS = Metric("stallwatch_rank_loss", "gauge", "The loss that the rank last gave to `record`.", _RANK)
CHECKPOINT_AGE = Metric(
    "stallwatch_checkpoint_age_seconds", "gauge", "Training time since the last checkpoint was taken or loaded.", _RANK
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


def _gpu(name: str, help: str, *labels: str) -> tuple[str, Metric]:
    kind: Literal["counter", "gauge"] = "counter" if name.endswith("_total") else "gauge"
    return name, Metric(f"stallwatch_gpu_{name}", kind, help, ("gpu_uuid", *labels))


GPU_UP = _gpu("up", "1 while the GPU answers NVML. At 0 its other series are absent.")[1]
GPU_INFO = _gpu("info", "What the GPU is, and where.", "gpu", "pci_bus_id", "model", "driver", "nvlink_domain")[1]
GPU_ADAPTER = _gpu("adapter_info", "The active RDMA adapters nearest to the GPU.", "device", "distance")[1]
GPU_XIDS = _gpu("xid_events_total", "Xids since the exporter began; a burst counts once.", "xid")[1]

GPU_VALUES: Final = dict(
    (
        _gpu("temperature_celsius", "Temperature of the chip."),
        _gpu("memory_temperature_celsius", "Temperature of the memory."),
        _gpu("temperature_margin_celsius", "Distance to the nearest slowdown."),
        _gpu("temperature_limit_celsius", "Limits: shutdown, slowdown, memory_max, gpu_max.", "limit"),
        _gpu("temperature_limit_margin_celsius", "The same limits as margins, on Ada and later.", "limit"),
        _gpu("sm_clock_hertz", "SM clock."),
        _gpu("sm_max_clock_hertz", "Highest SM clock."),
        _gpu("memory_clock_hertz", "Memory clock."),
        _gpu("memory_max_clock_hertz", "Highest memory clock."),
        _gpu("throttled", "1 while this reason holds the clocks down.", "reason"),
        _gpu("throttled_seconds_total", "Time for which this reason has held them down.", "reason"),
        _gpu("power_watts", "Power drawn."),
        _gpu("power_limit_watts", "The enforced power limit."),
        _gpu("energy_joules_total", "Energy since the driver was loaded."),
        _gpu("utilization_ratio", "Share of time with any kernel running. A waiting NCCL kernel counts."),
        _gpu("memory_utilization_ratio", "Share of time in which memory was read or written."),
        _gpu("memory_total_bytes", "All of the memory."),
        _gpu("memory_used_bytes", "Memory in use."),
        _gpu("memory_free_bytes", "Free memory."),
        _gpu("memory_reserved_bytes", "Memory kept by the driver."),
        _gpu("processes", "Compute processes."),
        _gpu("ecc_enabled", "1 if ECC is on."),
        _gpu("ecc_errors_total", "ECC errors since the driver was loaded: corrected or uncorrected.", "type"),
        _gpu("ecc_lifetime_errors_total", "ECC errors in the GPU's life.", "type"),
        _gpu("sram_error_threshold_exceeded", "1 if its SRAM has had too many errors."),
        _gpu("remapped_rows_total", "Rows remapped, by the type of error.", "type"),
        _gpu("row_remap_pending", "1 if a remap waits for a reset."),
        _gpu("row_remap_failed", "1 if a remap has failed."),
        _gpu("retired_pages_total", "Pages retired, by the type of error, before Ampere.", "type"),
        _gpu("page_retirement_pending", "1 if a retirement waits for a reset."),
        _gpu("pcie_link_width", "PCIe lanes in use. May fall when idle."),
        _gpu("pcie_link_max_width", "The most that GPU and slot allow."),
        _gpu("pcie_link_generation", "PCIe generation in use. May fall when idle."),
        _gpu("pcie_link_max_generation", "The highest that GPU and slot allow."),
        _gpu("pcie_replays_total", "PCIe replays."),
        _gpu("nvlink_up", "1 while the link is active or asleep.", "link"),
        _gpu("nvlink_transmit_bytes_total", "Data sent over all links."),
        _gpu("nvlink_receive_bytes_total", "Data received over all links."),
        _gpu("nvlink_errors_total", "Over all links: replay, recovery, failed_recovery or crc.", "type"),
        _gpu("fabric_state", "Registration with the NVLink fabric: 1 not started, 2 in progress, 3 complete."),
        _gpu("fabric_registration_failed", "1 if that ended in an error."),
        _gpu("fabric_health", "1 healthy, 2 unhealthy, 3 limited."),
        _gpu("recovery_action", "What the driver asks for: 0 nothing, 1 a reset, 2 a reboot; others as in NVML."),
        _gpu("mig_enabled", "1 in MIG mode. All values are those of the whole card."),
        _gpu("persistence_mode", "1 if the driver stays loaded between jobs."),
    )
)

_PORT = ("device", "port")


def _port(name: str, help: str, *labels: str) -> tuple[str, Metric]:
    return name, Metric(f"stallwatch_infiniband_{name}_total", "counter", help, (*_PORT, *labels))


ADAPTER_INFO = Metric(
    "stallwatch_infiniband_info",
    "gauge",
    "What the adapter is.",
    ("device", "pci_bus_id", "model", "board", "firmware"),
)
PORT_UP = Metric("stallwatch_infiniband_up", "gauge", "1 while the port is active.", _PORT)
PORT_STATE = Metric("stallwatch_infiniband_state_id", "gauge", "1 down, 2 init, 3 armed, 4 active.", _PORT)
PORT_PHYSICAL = Metric("stallwatch_infiniband_physical_state_id", "gauge", "2 polling, 3 disabled, 5 link up.", _PORT)
PORT_RATE = Metric("stallwatch_infiniband_rate_bytes_per_second", "gauge", "The link's rate.", _PORT)
PORT_PINNED = Metric("stallwatch_infiniband_pinned", "gauge", "1 for a counter stuck at its maximum.", (*_PORT, "file"))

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
        _port("transmit_wait_ticks", "Ticks in which it had data and could not send."),
        _port("link_errors", "Errors of the cable and the link.", "file"),
        _port("discards", "Packets dropped.", "file"),
        _port("retransmissions", "Signs of packets sent again.", "file"),
        _port("congestion_events", "RoCE congestion marks and notifications.", "file"),
        _port("failed_work", "Failed work requests, and receivers that were not ready.", "file"),
    )
)

KERNEL_EVENTS = Metric(
    "stallwatch_kernel_events_total",
    "counter",
    "Bursts of sxid, mlx5 or oom lines since the exporter began.",
    ("source",),
)
_COLLECTOR = ("collector",)
COLLECTOR_SUCCESS = Metric("stallwatch_collector_success", "gauge", "1 if its last sample was taken.", _COLLECTOR)
COLLECTOR_DURATION = Metric("stallwatch_collector_duration_seconds", "gauge", "How long that took.", _COLLECTOR)
COLLECTOR_AGE = Metric("stallwatch_collector_sample_age_seconds", "gauge", "Since its last success.", _COLLECTOR)

EXPORTER_METRICS: Final = (
    *(GPU_UP, GPU_INFO, GPU_ADAPTER, GPU_XIDS, *GPU_VALUES.values()),
    *(ADAPTER_INFO, PORT_UP, PORT_STATE, PORT_PHYSICAL, PORT_RATE, PORT_PINNED, *PORT_COUNTERS.values()),
    *(KERNEL_EVENTS, COLLECTOR_SUCCESS, COLLECTOR_DURATION, COLLECTOR_AGE),
    NODE_INFO,
    COLLECTIVE_DURATION,
    ALL_REDUCE_BYTES,
    RANK_INFO,
    RANK_UP,
    RANK_STEPS,
    RANK_IDLE,
    RANK_TIME,
    RANK_LOSS,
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
    "1 on the active detector. 0 on a standby, which has no other series.",
    ("partition",),
)
OPEN_INCIDENTS = Metric("stallwatch_open_incidents", "gauge", "Incidents that are open.", ("kind", "severity"))
EXPORTER_UP = Metric("stallwatch_exporter_up", "gauge", "0 while an exporter of the node is silent.", ("node",))
BLIND_RANKS = Metric("stallwatch_blind_ranks", "gauge", "Ranks of a running job that are not seen.", ("training_job",))
BATCHES = Metric("stallwatch_detector_batches_total", "counter", "Batches received: accepted or refused.", ("result",))
DETECTOR_ERRORS = Metric(
    "stallwatch_detector_errors_total",
    "counter",
    "Its own failures: analysis, store, actions or exhibits (the explorer's pictures).",
    ("part",),
)

ACTIONS = Metric("stallwatch_actions", "gauge", "Actions that are under way, by their step.", ("state",))
NODE_EVICTED = Metric("stallwatch_node_evicted", "gauge", "1 from a node's cordon until its release.", ("node",))
ACTIONS_PAUSED = Metric("stallwatch_actions_paused", "gauge", "1 between `pause` and `resume`.")

INCIDENT_INFO = Metric(
    "stallwatch_incident_opened_timestamp_seconds",
    "gauge",
    "When each open incident opened. The node is its first culprit's.",
    ("incident", "training_job", "node", "kind", "cause", "owner", "severity"),
)
NODE_UNHEALTHY = Metric(
    "stallwatch_node_unhealthy", "gauge", "1 while a page or ticket blames its hardware.", ("node",)
)
NODE_BLIND = Metric(
    "stallwatch_node_blind", "gauge", "1 while its exporter is silent or cannot read something.", ("node",)
)
WATCHED_TIME = Metric("stallwatch_watched_gpu_seconds_total", "counter", "Time of the watched jobs, a GPU to a rank.")
LOST_TIME = Metric("stallwatch_lost_gpu_seconds_total", "counter", "The part of that lost to incidents.", ("owner",))
PRICE = Metric("stallwatch_gpu_hour_price", "gauge", "The setting of that name. Absent without it.")

EXPLORER_INFO = Metric("stallwatch_explorer_info", "gauge", "The setting `explorer_url`, for links.", ("url",))

_ROUTE = ("route",)
NOTIFICATIONS = Metric(
    "stallwatch_notifications_total", "counter", "Tries: delivered, failed or dropped for good.", (*_ROUTE, "result")
)
UNROUTED = Metric(
    "stallwatch_incident_unrouted",
    "gauge",
    "1 for an open page that is not silenced and matches no route to a person.",
    ("incident",),
)
OUTBOX_MESSAGES = Metric("stallwatch_outbox_messages", "gauge", "Messages that wait.", _ROUTE)
OUTBOX_AGE = Metric("stallwatch_outbox_oldest_age_seconds", "gauge", "How long the oldest has waited.", _ROUTE)

DETECTOR_METRICS: Final = (
    *(DETECTOR_ACTIVE, OPEN_INCIDENTS, EXPORTER_UP, BLIND_RANKS, BATCHES, DETECTOR_ERRORS),
    *(ACTIONS, NODE_EVICTED, ACTIONS_PAUSED),
    *(INCIDENT_INFO, NODE_UNHEALTHY, NODE_BLIND, WATCHED_TIME, LOST_TIME, PRICE, EXPLORER_INFO),
    *(NOTIFICATIONS, UNROUTED, OUTBOX_MESSAGES, OUTBOX_AGE),
)

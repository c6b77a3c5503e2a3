"""The counter files of an RDMA port in sysfs: the metric that each feeds, and the value at which it saturates.

To read another counter, add its file name under its directory in `FOLDERS`. If its metric is new, add that to
`PORT_COUNTERS` in stallwatch/metrics.py. `_ERROR_RULES` in port_health.py decides which metrics can be faults.

Names and widths come from Linux (Documentation/ABI/stable/sysfs-class-infiniband, drivers/infiniband/core/sysfs.c and
the drivers mlx5, rxe, bnxt_re, irdma and erdma), and those of EFA from efa_verbs.c in amzn/amzn-drivers.
"""

from collections.abc import Mapping
from typing import Final, NamedTuple


class PortCounter(NamedTuple):
    """How to interpret one counter file."""

    metric: str  # after `stallwatch_infiniband_`, without `_total`
    bits: int = 64  # it saturates at 2**bits - 1
    scale: int = 1  # the factor from the file's unit to the metric's
    is_evidence: bool = True  # false if a fault elsewhere, or the job itself, can raise it


# The data counters are in units of 4 bytes whatever the width of the link, and have 32 bits on old adapters.
_TRAFFIC: Final = {
    "port_xmit_data": PortCounter("transmit_bytes", 32, 4),
    "port_rcv_data": PortCounter("receive_bytes", 32, 4),
    "port_xmit_packets": PortCounter("transmit_packets", 32),
    "port_rcv_packets": PortCounter("receive_packets", 32),
}
_EXTENDED: Final = {f"{name}_64": counter._replace(bits=64) for name, counter in _TRAFFIC.items()}
_DRIVER_TRAFFIC: Final = {
    # EFA and Broadcom
    "tx_bytes": PortCounter("transmit_bytes"),
    "rx_bytes": PortCounter("receive_bytes"),
    "tx_pkts": PortCounter("transmit_packets"),
    "rx_pkts": PortCounter("receive_packets"),
    # Soft-RoCE
    "sent_pkts": PortCounter("transmit_packets"),
    "rcvd_pkts": PortCounter("receive_packets"),
    # Alibaba's eRDMA
    "hw_tx_bytes_cnt": PortCounter("transmit_bytes"),
    "hw_rx_bytes_cnt": PortCounter("receive_bytes"),
    "hw_tx_packets_cnt": PortCounter("transmit_packets"),
    "hw_rx_packets_cnt": PortCounter("receive_packets"),
}
# Intel's irdma counts each version of IP apart, so these counters are sums of files.
_SUMS: Final = {
    "tx_bytes": ("ip4OutOctets", "ip6OutOctets"),
    "rx_bytes": ("ip4InOctets", "ip6InOctets"),
    "tx_pkts": ("ip4OutPkts", "ip6OutPkts"),
    "rx_pkts": ("ip4InPkts", "ip6InPkts"),
}
TRAFFIC: Final = _EXTENDED | _TRAFFIC | _DRIVER_TRAFFIC  # for each metric, in order of preference

_RETRANSMISSIONS = (
    "local_ack_timeout_err",
    "packet_seq_err",
    "implied_nak_seq_err",
    "roce_adp_retrans",
    "out_of_sequence",
    "duplicate_request",
    "req_transport_retries_exceeded",
    "retrans_pkts",
    "retrans_timeout_events",
    "unresponsive_remote_events",
    "impaired_remote_conn_events",
    # Soft-RoCE
    "completer_retry_err",
    "rcvd_seq_err",
    "out_of_seq_request",
    "retry_exceeded_err",
    # Broadcom, whose newer drivers use mlx5's names for all but the first
    "max_retry_exceeded",
    "to_retransmits",
    "seq_err_naks_rcvd",
    "missing_resp",
    "dup_req",
)
_CONGESTION = ("np_ecn_marked_roce_packets", "np_cnp_sent", "rp_cnp_handled", "rp_cnp_ignored")
_FAILED_WORK = (
    "req_cqe_error",
    "resp_cqe_error",
    "rnr_nak_retry_err",
    "out_of_buffer",
    "rdma_read_wr_err",
    "rdma_write_wr_err",
    # Soft-RoCE
    "send_err",
    "send_rnr_err",
    "rcvd_rnr_err",
    "retry_rnr_exceeded_err",
)
_LINK_DOWNED: Final = PortCounter("link_downed", 8)

# By the directory under the port, and then by file name.
FOLDERS: Final = {
    "counters_ext": _EXTENDED,
    "counters": {
        **_TRAFFIC,
        "unicast_xmit_packets": PortCounter("unicast_transmit_packets"),
        "unicast_rcv_packets": PortCounter("unicast_receive_packets"),
        "multicast_xmit_packets": PortCounter("multicast_transmit_packets"),
        "multicast_rcv_packets": PortCounter("multicast_receive_packets"),
        "link_downed": _LINK_DOWNED,
        "link_error_recovery": PortCounter("link_errors", 8),
        "symbol_error": PortCounter("link_errors", 16),
        "port_rcv_errors": PortCounter("link_errors", 16),
        "local_link_integrity_errors": PortCounter("link_errors", 4),
        "excessive_buffer_overrun_errors": PortCounter("link_errors", 4),
        "port_rcv_remote_physical_errors": PortCounter("link_errors", 16, is_evidence=False),
        "port_xmit_discards": PortCounter("discards", 16, is_evidence=False),
        "port_rcv_discards": PortCounter("discards", 16, is_evidence=False),
        "port_xmit_constraint_errors": PortCounter("discards", 8, is_evidence=False),
        "port_rcv_constraint_errors": PortCounter("discards", 8, is_evidence=False),
        "port_rcv_switch_relay_errors": PortCounter("discards", 16, is_evidence=False),
        "VL15_dropped": PortCounter("discards", 16, is_evidence=False),
        "port_xmit_wait": PortCounter("transmit_wait_ticks", 32),
    },
    "hw_counters": {
        **_DRIVER_TRAFFIC,
        "link_downed": _LINK_DOWNED,
        **dict.fromkeys(_RETRANSMISSIONS, PortCounter("retransmissions", 32)),
        **dict.fromkeys(_CONGESTION, PortCounter("congestion_events")),
        **dict.fromkeys(_FAILED_WORK, PortCounter("failed_work", 32, is_evidence=False)),
        "rx_icrc_encapsulated": PortCounter("link_errors"),
        "rx_drops": PortCounter("discards", is_evidence=False),
    },
}
COUNTERS: Final = {name: counter for table in FOLDERS.values() for name, counter in table.items()}
FILES: Final = {folder: set(table) for folder, table in FOLDERS.items()}
FILES["hw_counters"].update(*_SUMS.values())

_MAXIMUMS: Final = {name: 2**counter.bits - 1 for name, counter in COUNTERS.items()}


def counters_of(files: Mapping[str, int]) -> dict[str, int]:
    """Return the counters that the values of a port's `FILES` give. A sum with a part missing is left out."""
    counters = {name: value for name, value in files.items() if name in COUNTERS}
    for name, parts in _SUMS.items():
        if all(part in files for part in parts):
            counters[name] = sum(files[part] for part in parts)
    return counters


def saturated(counters: Mapping[str, int]) -> list[str]:
    """Return the counters that are stuck at their maximum, and so show no further increase."""
    return [name for name, value in counters.items() if value == _MAXIMUMS[name]]


def traffic_files(counters: Mapping[str, int]) -> dict[str, str]:
    """Return the file to read for each traffic metric.

    A file of `counters_ext` is used only if its 32-bit counterpart is missing or saturated.
    """
    chosen: dict[str, str] = {}
    for name, counter in TRAFFIC.items():
        if name in counters and (name not in _EXTENDED or counters.get(name.removesuffix("_64")) in (None, 2**32 - 1)):
            chosen.setdefault(counter.metric, name)
    return chosen

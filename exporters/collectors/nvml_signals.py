"""Which NVML call or field gives each value, its unit, and the range outside which it is no measurement."""

ANY = (0, float("inf"))
_FLAG = (0, 1)
_CELSIUS = (1, 150)  # a missing sensor reads 0
_MARGIN = (-100, 150)
_ALL_LINKS = 0xFFFFFFFF
MAX_LINKS = 36

Bounds = tuple[float, float]
Field = tuple[str, int | tuple[int, int], float, Bounds]  # value's name, field id (and scope), scale, valid range

# Value's name, functions from the newest on, arguments, scale, valid range.
Call = tuple[str, tuple[str, ...], tuple[int, ...], float, Bounds]
CALLS: tuple[Call, ...] = (
    ("power_watts", ("PowerUsage",), (), 1e-3, ANY),
    ("power_limit_watts", ("EnforcedPowerLimit",), (), 1e-3, (1, 1e7)),
    ("energy_joules_total", ("TotalEnergyConsumption",), (), 1e-3, ANY),
    ("temperature_celsius", ("TemperatureV", "Temperature"), (0,), 1, _CELSIUS),
    ("temperature_margin_celsius", ("MarginTemperature",), (), 1, _MARGIN),
    ("sm_clock_hertz", ("ClockInfo",), (1,), 1e6, (1, 1e5)),
    ("memory_clock_hertz", ("ClockInfo",), (2,), 1e6, (1, 1e5)),
    ("ecc_errors_total/corrected", ("TotalEccErrors",), (0, 0), 1, ANY),
    ("ecc_errors_total/uncorrected", ("TotalEccErrors",), (1, 0), 1, ANY),
    ("ecc_lifetime_errors_total/corrected", ("TotalEccErrors",), (0, 1), 1, ANY),
    ("ecc_lifetime_errors_total/uncorrected", ("TotalEccErrors",), (1, 1), 1, ANY),
    ("pcie_link_width", ("CurrPcieLinkWidth",), (), 1, (1, 32)),
    ("pcie_link_generation", ("CurrPcieLinkGeneration",), (), 1, (1, 9)),
    ("pcie_replays_total", ("PcieReplayCounter",), (), 1, ANY),
)
STATIC_CALLS: tuple[Call, ...] = (
    ("sm_max_clock_hertz", ("MaxClockInfo",), (1,), 1e6, (1, 1e5)),
    ("memory_max_clock_hertz", ("MaxClockInfo",), (2,), 1e6, (1, 1e5)),
    ("pcie_link_max_width", ("MaxPcieLinkWidth",), (), 1, (1, 32)),
    ("pcie_link_max_generation", ("MaxPcieLinkGeneration",), (), 1, (1, 9)),
    ("persistence_mode", ("PersistenceMode",), (), 1, _FLAG),
    *(
        (f"temperature_limit_celsius/{name}", ("TemperatureThreshold",), (number,), 1, _CELSIUS)
        for number, name in enumerate(("shutdown", "slowdown", "memory_max", "gpu_max"))
    ),
)
# A field is asked for only if no call has given its value.
FIELDS: tuple[Field, ...] = (
    ("ecc_errors_total/corrected", 3, 1, ANY),
    ("ecc_errors_total/uncorrected", 4, 1, ANY),
    ("ecc_lifetime_errors_total/corrected", 5, 1, ANY),
    ("ecc_lifetime_errors_total/uncorrected", 6, 1, ANY),
    ("retired_pages_total/corrected", 29, 1, (0, 64)),
    ("retired_pages_total/uncorrected", 30, 1, (0, 64)),
    ("page_retirement_pending", 31, 1, _FLAG),
    ("memory_temperature_celsius", 82, 1, _CELSIUS),
    ("pcie_replays_total", 94, 1, ANY),
    ("remapped_rows_total/corrected", 142, 1, ANY),
    ("remapped_rows_total/uncorrected", 143, 1, ANY),
    ("row_remap_pending", 144, 1, _FLAG),
    ("row_remap_failed", 145, 1, _FLAG),
    ("recovery_action", 230, 1, (0, 7)),
    ("throttled_seconds_total/sw_power_cap", 74, 1e-9, ANY),
    ("throttled_seconds_total/sync_boost", 76, 1e-9, ANY),
    ("throttled_seconds_total/board_limit", 77, 1e-9, ANY),
    ("throttled_seconds_total/reliability", 79, 1e-9, ANY),
)
NEW_REASON_FIELDS: tuple[Field, ...] = (
    ("throttled_seconds_total/sw_thermal", 269, 1e-9, ANY),
    ("throttled_seconds_total/hw_thermal", 270, 1e-9, ANY),
    ("throttled_seconds_total/hw_power_brake", 271, 1e-9, ANY),
)
OLD_REASON_FIELDS: tuple[Field, ...] = (("throttled_seconds_total/thermal", 75, 1e-9, ANY),)
NVLINK_FIELDS: tuple[Field, ...] = (
    ("nvlink_transmit_bytes_total", (138, _ALL_LINKS), 1024, ANY),
    ("nvlink_receive_bytes_total", (139, _ALL_LINKS), 1024, ANY),
)
STATIC_FIELDS: tuple[Field, ...] = (
    ("ecc_enabled", 1, 1, _FLAG),
    ("links", 91, 1, (0, MAX_LINKS)),
    *(
        (f"temperature_limit_margin_celsius/{name}", number, 1, _MARGIN)
        for number, name in enumerate(("shutdown", "slowdown", "memory_max", "gpu_max"), 193)
    ),
)
# By type: its fields, of which Blackwell has the last, and its number in the call that old drivers have instead.
LINK_ERRORS = {
    "replay": ((161,), 0),
    "recovery": ((162, 213), 1),
    "crc": ((163, 208), 2),
    "failed_recovery": ((214,), None),
}

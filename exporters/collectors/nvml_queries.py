"""The NVML calls that read one GPU, with the results in base units. It runs in the child process."""

import ctypes
import struct
from collections.abc import Iterable, Sequence
from typing import Any

import pynvml as nvml

from stallwatch.devices import nvml_codes as codes

from . import nvml_signals as table
from .nvml_signals import ANY, Bounds, NvmlCall, NvmlField

_LINK_ASLEEP = 2  # a value of NVML_FI_DEV_NVLINK_GET_STATE
_NEW_REASON_FIELDS_FROM = 590  # older drivers may use the ids of the new fields for something else
_STATIC_EVERY = 60  # samples
_LINK_ERRORS_EVERY = 5  # samples
# An nvmlFieldValue_t: after its ids and times come its valueType, nvmlReturn and value.
_FIELD_VALUE = struct.Struct("24xII8s")
_VALUE_TYPES = [struct.Struct(code) for code in "dILQqiH"]  # by valueType


class NvmlFailure(Exception):
    """A GPU or the driver has failed, with NVML's return code."""

    def __init__(self, code: int) -> None:
        self.code = code


class NvmlCaller:
    """Makes NVML calls, and keeps the name of the current one so that a stuck call can be reported."""

    def __init__(self) -> None:
        self.current = ""
        self.unknown_errors = 0

    def call(self, function: str, *args: Any) -> Any:
        """Return the result of an NVML function. Raises NVMLError."""
        self.current = function
        return getattr(nvml, function)(*args)

    def try_call(self, function: str, *args: Any) -> Any:
        """Return the result of an NVML function, or None if it is unsupported or fails for a minor reason.

        Raises NvmlFailure if the GPU or the driver has failed.
        """
        self.current = function
        try:
            return getattr(nvml, function)(*args)
        except nvml.NVMLError as error:
            self.note_failure(error.value)
            return None
        except (AttributeError, UnicodeError, nvml.NVMLLibraryMismatchError):  # errors of the binding
            return None

    def note_failure(self, code: int) -> None:
        if code in codes.GPU_FAULTS or code in codes.DRIVER_GONE:
            raise NvmlFailure(code)
        self.unknown_errors += code == codes.UNKNOWN


def _is_valid(value: float, bounds: Bounds) -> bool:
    """Return whether a value is in bounds and not a "no value" marker, which lie at the top of an integer's range."""
    is_blank = 0x7FFFFFF0 <= value <= 0x7FFFFFFF or value == 0xFFFFFFFF or value >= 0x7FFFFFFFFFFFFFF0
    return not is_blank and bounds[0] <= value <= bounds[1]


class GpuReader:
    """Reads one GPU, and caches the values that rarely change."""

    def __init__(self, calls: NvmlCaller, index: int, driver: str) -> None:
        self.handle: Any = None
        self._calls = calls
        self.identity: dict[str, Any] = {"index": index, "driver": driver}
        major = driver.partition(".")[0]
        is_new = major.isdecimal() and int(major) >= _NEW_REASON_FIELDS_FROM
        self._fields = (*table.FIELDS, *(table.NEW_REASON_FIELDS if is_new else table.OLD_REASON_FIELDS))
        self._static: dict[str, float] = {}
        self._links: list[int] = []
        self._link_errors: dict[str, float] = {}
        self._samples = 0

    def read(self) -> dict[str, Any]:
        """Return the fields of a GpuReading. Raises NvmlFailure only if the whole driver is gone."""
        try:
            self._open()
            self._calls.unknown_errors = 0
            reading = self._sample()
            if self._calls.unknown_errors and not reading["values"].keys() - self._static.keys():
                raise NvmlFailure(codes.UNKNOWN)
        except NvmlFailure as failure:
            if failure.code in codes.DRIVER_GONE:
                raise
            self._samples = 0
            return self.identity | {"error": failure.code}
        self._samples += 1
        return self.identity | reading

    def _get(self, name: str, *args: Any) -> Any:
        return self._calls.try_call(f"nvmlDeviceGet{name}", self.handle, *args)

    def _open(self) -> None:
        """Get the GPU's handle if needed, and refresh its identity and static values when they are due."""
        if self.handle is None:
            try:
                self.handle = self._calls.call("nvmlDeviceGetHandleByIndex", self.identity["index"])
            except nvml.NVMLError as error:
                raise NvmlFailure(error.value) from None
        if self._samples % _STATIC_EVERY:
            return
        identity = self.identity
        identity["uuid"] = self._get("UUID") or identity.get("uuid")
        if pci := self._get("PciInfo"):
            identity["pci_bus_id"] = _address(pci)
        identity["model"] = self._get("Name") or ""
        static = self._call_all(table.STATIC_CALLS) | self._read_fields(table.STATIC_FIELDS)
        count = int(static.pop("links", table.MAX_LINKS))
        self._links = [
            link for link in range(count) if link in self._links or self._get("NvLinkState", link) is not None
        ]
        identity["nvlink_peers"] = sorted({peer for link in self._links if (peer := self._peer(link))})
        if mode := self._get("MigMode"):
            static["mig_enabled"] = mode[0]
        identity["slices"] = self._slices() if static.get("mig_enabled") else []
        status = nvml.c_nvmlEccSramErrorStatus_v1_t()
        if self._get("SramEccErrorStatus", ctypes.byref(status)) is not None:
            static["sram_error_threshold_exceeded"] = int(bool(status.bThresholdExceeded))
        self._static = static

    def _peer(self, link: int) -> str | None:
        if self._get("NvLinkRemoteDeviceType", link) == nvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
            return "switch"
        pci = self._get("NvLinkRemotePciInfo", link)
        return pci and _address(pci)

    def _slices(self) -> list[str]:
        handles = (self._get("MigDeviceHandleByIndex", i) for i in range(min(self._get("MaxMigDeviceCount") or 0, 16)))
        return [uuid for handle in handles if handle and (uuid := self._calls.try_call("nvmlDeviceGetUUID", handle))]

    def _sample(self) -> dict[str, Any]:
        values = self._static | self._call_all(table.CALLS)
        mask = self._first(("CurrentClocksEventReasons", "CurrentClocksThrottleReasons"), ())
        if mask is not None and _is_valid(mask, ANY):
            values |= {f"throttled/{name}": int(bool(mask & bit)) for name, bit in codes.REASONS.items()}
        if rates := self._get("UtilizationRates"):
            for name, percent in (("utilization_ratio", rates.gpu), ("memory_utilization_ratio", rates.memory)):
                if percent <= 100:
                    values[name] = percent / 100
        if memory := self._get("MemoryInfo", nvml.nvmlMemory_v2) or self._get("MemoryInfo"):
            for part in ("total", "used", "free", "reserved"):
                if 0 <= (size := getattr(memory, part, -1)) < 2**60 and memory.total:
                    values[f"memory_{part}_bytes"] = size
        if rows := self._get("RemappedRows"):
            names = (
                "remapped_rows_total/corrected",
                "remapped_rows_total/uncorrected",
                "row_remap_pending",
                "row_remap_failed",
            )
            values |= {n: v for n, v in zip(names, rows, strict=True) if _is_valid(v, ANY)}
        wanted = (*self._fields, *(table.NVLINK_FIELDS if self._links else ()))
        values |= self._read_fields([field for field in wanted if field.name not in values])
        if "throttled_seconds_total/sw_power_cap" not in values:
            for policy, name in enumerate(("sw_power_cap", "thermal")):
                if (violation := self._get("ViolationStatus", policy)) and _is_valid(violation.violationTime, ANY):
                    values[f"throttled_seconds_total/{name}"] = violation.violationTime / 1e9
        values |= self._nvlinks()
        fabric = self._fabric(values)
        processes = self._first(("ComputeRunningProcesses_v3", "ComputeRunningProcesses_v2"), ())
        if processes is not None:
            values["processes"] = len(processes)
        return {"values": values, "fabric": fabric, "pids": processes and [process.pid for process in processes]}

    def _first(self, functions: Iterable[str], args: tuple[int, ...]) -> Any:
        """Return the result of the first of these functions that works, or None."""
        for function in functions:
            if (answer := self._get(function, *args)) is not None:
                return answer
        return None

    def _call_all(self, calls: Iterable[NvmlCall]) -> dict[str, float]:
        answers = (
            (name, self._first(functions, args), scale, bounds) for name, functions, args, scale, bounds in calls
        )
        return {name: _scaled(v, scale) for name, v, scale, bounds in answers if v is not None and _is_valid(v, bounds)}

    def _read_fields(self, fields: Sequence[NvmlField]) -> dict[str, float]:
        values = {}
        answers = self._get("FieldValues", [field.id for field in fields]) if fields else None
        # Reading the binding's structures attribute by attribute takes several times as long as the call.
        found = _FIELD_VALUE.iter_unpack(answers) if answers else ()
        for (name, _, scale, bounds), (value_type, code, data) in zip(fields, found, strict=False):
            if code:
                self._calls.note_failure(code)
            elif value_type < len(_VALUE_TYPES):
                (value,) = _VALUE_TYPES[value_type].unpack_from(data)
                if _is_valid(value, bounds):
                    values[name] = _scaled(value, scale)
        return values

    def _nvlinks(self) -> dict[str, float]:
        states = {link: state for link in self._links if (state := self._get("NvLinkState", link)) is not None}
        # A link that sleeps to save power is not down.
        inactive = [link for link, up in states.items() if up != 1]
        finer = self._read_fields(
            [NvmlField(str(n), (nvml.NVML_FI_DEV_NVLINK_GET_STATE, n), 1, (0, 3)) for n in inactive]
        )
        values: dict[str, float] = {
            f"nvlink_up/{n}": int(up == 1 or finer.get(str(n)) == _LINK_ASLEEP) for n, up in states.items()
        }
        if self._samples % _LINK_ERRORS_EVERY == 0:
            self._link_errors = {}
            for kind, (ids, old_number) in table.LINK_ERRORS.items():
                if (total := self._link_total(ids, old_number)) is not None:
                    self._link_errors[f"nvlink_errors_total/{kind}"] = total
        return values | self._link_errors

    def _link_total(self, ids: tuple[int, ...], old_number: int | None) -> float | None:
        """Return an error count summed over the NVLinks, or None unless every link answers.

        A partial sum would look like a reset, and the next full one like a burst of errors.
        """
        counts: list[Any] = []
        for field in ids:
            per_link = [NvmlField(str(link), (field, link), 1, ANY) for link in self._links]
            if counts := list(self._read_fields(per_link).values()):
                break
        if not counts and old_number is not None:
            counts = [self._get("NvLinkErrorCounter", link, old_number) for link in self._links]
        counts = [count for count in counts if count is not None and _is_valid(count, ANY)]
        return sum(counts) if counts and len(counts) == len(self._links) else None

    def _fabric(self, values: dict[str, float]) -> str | None:
        """Add the NVLink fabric's state to `values`, and return the fabric's id if the GPU has joined one."""
        for layout in (nvml.c_nvmlGpuFabricInfo_v3_t, nvml.c_nvmlGpuFabricInfo_v2_t):
            info = layout()
            if self._get("GpuFabricInfoV", ctypes.byref(info)) is not None:
                break
        else:
            return None
        if info.state not in (1, 2, 3):  # not started, in progress, completed
            return None
        values["fabric_state"] = info.state
        if info.state != nvml.NVML_GPU_FABRIC_STATE_COMPLETED:
            return None
        values["fabric_registration_failed"] = int(info.status != 0)
        # The old layout has only a mask, in which 1 is degraded (summary 3) and 2 is fine (summary 1).
        if health := getattr(info, "healthSummary", 0) or {1: 3, 2: 1}.get(info.healthMask & 3):
            values["fabric_health"] = health
        cluster = bytes(info.clusterUuid)
        return f"{cluster.hex()}/{info.cliqueId}" if any(cluster) and not info.status else None


def _scaled(value: float, scale: float) -> float:
    return value / round(1 / scale) if scale < 1 else value * scale  # dividing keeps 631.95 from becoming 631.9500001


def _address(pci: Any) -> str | None:
    for text in (pci.busId, pci.busIdLegacy):
        if text:
            return text.decode(errors="replace") if isinstance(text, bytes) else str(text)
    return None

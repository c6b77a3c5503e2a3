"""Where a rank stands: how far it has come in each channel, and the one operation that it waits on."""

from collections import deque

from msgspec.structs import replace

from stallwatch.messages import Frontier, Operation, Wait
from stallwatch.notes import Notes
from stallwatch.reduction.timeline import MAX_TRACKED, Key
from stallwatch.ring import Flag, Record

_RECENT = 32
_MAX_CHANNELS = 4096


class Position:
    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        self.reached: dict[int, int] = {}
        self.queued: dict[int, int] = {}  # by the host, for the GPU
        self._pending: dict[Key, Record] = {}
        self._recent: deque[Record] = deque(maxlen=_RECENT)
        # The records that began each wait under way, by who waits.
        self.on_host: dict[Key, Record] = {}
        self.on_device: dict[Key, Record] = {}
        self.in_scope: dict[Key, Record] = {}
        self.on_side: dict[Key, Record] = {}
        self._failed: list[Record] = []
        self._failed_at = 0.0

    def issue(self, key: Key, record: Record) -> None:
        if len(self._pending) >= MAX_TRACKED:
            oldest = next(iter(self._pending))
            del self._pending[oldest]
            self.stop_waiting(oldest)
        self._pending[key] = record
        self._recent.append(record)

    def begin_wait(self, key: Key, record: Record) -> None:
        if record.flags & Flag.SIDE_THREAD:
            self.on_side[key] = record
        elif record.flags & Flag.BATCHED:
            self.on_host[key] = record
        else:
            self.on_host = {key: record}  # replacing, not adding, so that a lost record cannot leave a wait behind

    def stop_waiting(self, key: Key) -> None:
        self.on_host.pop(key, None)
        if self.on_device or self.in_scope or self.on_side:
            for waits in (self.on_device, self.in_scope, self.on_side):
                waits.pop(key, None)

    def finish(self, key: Key, record: Record) -> None:
        self._pending.pop(key, None)
        self.stop_waiting(key)
        if self._failed and record.step > self._failed[0].step:
            self._failed = []  # it caught the error and trained on

    def fail(self, key: Key, record: Record) -> None:
        # Later failures are the first one's echo, as in `finally: barrier()`.
        if not self._failed:
            self._failed = [self.on_host.get(key) or self._pending.get(key) or record]
            self._failed_at = record.time
        self._pending.pop(key, None)
        self.stop_waiting(key)

    def forget(self, waits_too: bool) -> None:
        """Records were lost, and any of them may have ended an operation."""
        self._pending.clear()
        if waits_too:
            for waits in (self.on_host, self.on_device, self.in_scope, self.on_side):
                waits.clear()

    def frontier(self, now: float, detailed: bool) -> Frontier:
        keys = self._notes.channel_keys
        counts = list(self.reached.items())[-_MAX_CHANNELS:]
        reached = {keys[channel]: seq for channel, seq in counts if channel in keys}
        if not detailed:
            return Frontier(reached)
        wait = self._wait(self._awaited(), now, now)
        failed = self._wait(self._failed, self._failed_at, now)
        oldest_pending = list(self._pending.values())[:_RECENT]
        records = {(record.channel, record.seq): record for record in (*oldest_pending, *self._recent)}
        recent = [self._operation(record, now) for record in records.values() if record.channel in keys]
        named = [*recent, *(wait.operations if wait else ()), *(failed.operations if failed else ())]
        return Frontier(
            reached=reached,
            wait=wait,
            failed=failed,
            failed_age=max(0.0, now - self._failed_at) if failed else 0.0,
            recent=recent,
            groups={operation.group: self._notes.groups[operation.group] for operation in named},
            device_behind=any(seq > self.reached.get(channel, 0) for channel, seq in self.queued.items()),
        )

    def _awaited(self) -> list[Record]:
        """The oldest unfinished operation that was waited for, with the rest of its batch."""
        candidates = [list(self.on_host.values()), list(self.in_scope.values())[:1]]
        if self.on_device:
            oldest = min(self.on_device.values(), key=self._issue_order)
            batch = [record for record in self.on_device.values() if record.flags & Flag.BATCHED]
            candidates.append(batch if oldest in batch else [oldest])
        waits = [records for records in candidates if records] or [list(self.on_side.values())[:1]]
        return min(waits, key=lambda records: self._issue_order(records[0]) if records else 0)

    def _issue_order(self, record: Record) -> int:
        return self._pending.get((record.channel, record.seq), record).number

    def _wait(self, records: list[Record], until: float, now: float) -> Wait | None:
        operations = [self._operation(record, now) for record in records if record.channel in self._notes.channels]
        return Wait(operations, max(0.0, until - records[0].time)) if operations else None

    def _operation(self, record: Record, now: float) -> Operation:
        key = (record.channel, record.seq)
        operation = self._notes.operation(self._pending.get(key, record), now)
        if any(key == (failed.channel, failed.seq) for failed in self._failed):
            return replace(operation, state="failed")
        waited_on = key in self.on_host or key in self.on_device or key in self.in_scope
        return operation if key in self._pending or waited_on else replace(operation, state="finished")

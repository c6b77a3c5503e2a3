"""Writes this rank's ring. `stallwatch.ring` describes the layout."""

import contextlib
import fcntl
import itertools
import json
import mmap
import os
import struct
from pathlib import Path
from time import monotonic
from typing import Any
from zlib import crc32

from stallwatch import ring

_pack_body = ring.RECORD_BODY.pack
_pack_operation = ring.OPERATION_BODY.pack
_pack_record = struct.Struct(f"<{ring.RECORD_BODY.size}sI").pack_into
_RECORD_SIZE = ring.RECORD.size
_MAX_TEXTS = 20000
_MAX_TEXT_LENGTH = 300


class RingWriter:
    """The writing side of one ring. Any thread may call it, even from inside another call, so it takes no lock."""

    def __init__(self, descriptor: int, capacity: int = ring.CAPACITY) -> None:
        self.descriptor = descriptor
        self.capacity = capacity
        self.step = 0
        self.progress: int | None = None  # the steps done, if the job's checkpoints count them
        self.written = 0  # as of the last `write`
        size = ring.notes_offset(capacity)
        os.posix_fallocate(descriptor, 0, size)  # on a full tmpfs this raises; a later page fault would be a SIGBUS
        self._memory = mmap.mmap(descriptor, size)
        self._records = memoryview(self._memory)[ring.RECORDS_OFFSET :]
        self._numbers = itertools.count(1)
        self._text_ids = itertools.count(1)
        self._texts: dict[str, int] = {}
        self._blind_spots: set[str] = set()
        self._notes_bytes = 0
        now = monotonic()
        self._put(0, ring.HEADER.pack(ring.MAGIC, ring.VERSION, capacity, now))
        self.write_pulse(ring.Pulse(now, now, 0, 0))

    @classmethod
    def create(cls, directory: Path, capacity: int = ring.CAPACITY, **first_note: Any) -> "RingWriter":
        """Create a ring in `directory`. It is renamed into place when complete and locked, so no reader sees half."""
        name = f"{ring.PREFIX}{os.getpid()}-{os.urandom(4).hex()}"
        draft = directory / f"{name}.draft"
        descriptor = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
        try:
            writer = cls(descriptor, capacity)
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            writer.note(**first_note)
            draft.rename(directory / f"{name}{ring.SUFFIX}")
        except BaseException:
            os.close(descriptor)
            draft.unlink()
            raise
        return writer

    def write(
        self,
        kind: int,
        flags: int = 0,
        channel: int = 0,
        seq: int = 0,
        op: int = 0,
        size: int = 0,
        dtype: int = 0,
        site: int = 0,
        value: float = 0.0,
        step: int | None = None,
    ) -> None:
        now = monotonic()
        self.written = number = next(self._numbers)
        step = self.step if step is None else step
        body = _pack_body(number, now, value, seq, size, channel, op, dtype, site, step, kind, flags)
        _pack_record(self._records, number % self.capacity * _RECORD_SIZE, body, crc32(body))

    def write_operation(self, kind: int, flags: int, packed: bytes) -> float:
        """Write a record from its packed `OPERATION_FIELDS`, and return its time. A faster `write`, for collectives."""
        now = monotonic()
        number = next(self._numbers)
        body = _pack_operation(number, now, 0.0, packed, self.step, kind, flags)
        _pack_record(self._records, number % self.capacity * _RECORD_SIZE, body, crc32(body))
        return now

    def write_echo(self, kind: int, flags: int, packed: bytes, step: int, device_seconds: float) -> None:
        """Record that the GPU has passed a point which the host queued in `step`."""
        number = next(self._numbers)
        body = _pack_operation(number, monotonic(), device_seconds, packed, step, kind, flags)
        _pack_record(self._records, number % self.capacity * _RECORD_SIZE, body, crc32(body))

    def write_pulse(self, pulse: ring.Pulse) -> None:
        self._put(ring.PULSE_OFFSET, ring.PULSE.pack(*pulse))

    def write_progress(self, done: int) -> None:
        self.progress = done
        self._put(ring.PROGRESS_OFFSET, ring.PROGRESS.pack(done))

    def write_loss(self, value: float) -> None:
        self._put(ring.LOSS_OFFSET, ring.LOSS.pack(value))

    def write_saver(self, status: dict[str, Any]) -> None:
        """Write the checkpoint status. Only one thread at a time may call this."""
        self._put_json(ring.SAVER_OFFSET, ring.SAVER_ROOM, status)

    def write_checked(self, number: int, non_finite_steps: int, gradient_norm: float) -> None:
        self._put(ring.CHECKED_OFFSET, ring.CHECKED.pack(number, non_finite_steps, gradient_norm))

    def write_numerics(self, status: dict[str, Any]) -> None:
        """Write what the checks of the rank's numbers have found. Only one thread at a time may call this."""
        self._put_json(ring.NUMERICS_OFFSET, ring.NUMERICS_ROOM, status)

    def read_order(self) -> ring.Order | None:
        """Return the exporter's latest order, or None if there is none."""
        data = self._memory[ring.ORDER_OFFSET : ring.ORDER_OFFSET + ring.ORDER.size + ring.CRC.size]
        return ring.Order(*ring.ORDER.unpack_from(data)) if ring.has_valid_crc(data) else None

    def read_wanted(self) -> bytes:
        """Return the bytes that the exporter changes to ask for stacks."""
        return self._memory[ring.WANTED_OFFSET : ring.PULSE_OFFSET]

    def write_stacks(self, stacks: list[dict[str, Any]]) -> None:
        """Write the stacks of the threads. If they do not fit, the last threads are left out."""
        while len(body := json.dumps(stacks).encode()) > ring.STACKS_ROOM:
            stacks = stacks[: len(stacks) // 2]
        self._put(ring.STACKS_OFFSET, ring.STACKS_HEAD.pack(monotonic(), len(body)) + body)

    def note(self, **fields: Any) -> None:
        """Append one JSON line to the notes. Raises OverflowError or OSError if there is no room."""
        # A lone surrogate, as in an undecodable file name, would be invalid JSON for the reader.
        line = json.dumps(fields, ensure_ascii=False).encode(errors="replace") + b"\n"
        self._notes_bytes += len(line)
        if self._notes_bytes > ring.NOTES_LIMIT_BYTES // 2 and not fields.keys() & {"off", "exit", "gpu_error"}:
            raise OverflowError("the job has made more process groups than the record buffer can hold")
        if os.write(self.descriptor, line) < len(line):
            raise OSError("the file system of the record buffer is full")

    def note_blind_spot(self, spot: str) -> None:
        """Note, once, something that the hooks cannot see in this rank."""
        if spot not in self._blind_spots:
            self._blind_spots.add(spot)
            self.note(blind=spot)

    def text(self, text: str) -> int:
        """Return the id by which records refer to `text`, or 0 (unknown) once there are too many texts."""
        text_id = self._texts.get(text)
        if text_id is None:
            if len(self._texts) >= _MAX_TEXTS:
                return 0
            text_id = next(self._text_ids)
            self.note(text=(text_id, text[:_MAX_TEXT_LENGTH]))
            text_id = self._texts.setdefault(text, text_id)  # another thread may have noted it during that write
        return text_id

    def text_of(self, text_id: int) -> str:
        return next((text for text, known in self._texts.copy().items() if known == text_id), "")

    def release(self) -> None:
        """Unlock the ring, which shows readers that this rank has ended although its process lives on."""
        fcntl.lockf(self.descriptor, fcntl.LOCK_UN)

    def _put_json(self, offset: int, room: int, value: dict[str, Any]) -> None:
        self._put(offset, json.dumps(value, ensure_ascii=False).encode(errors="replace")[:room].ljust(room))

    def _put(self, offset: int, body: bytes) -> None:
        sealed = ring.with_crc(body)
        self._memory[offset : offset + len(sealed)] = sealed


def remove_stale_rings(directory: Path) -> None:
    """Remove this user's dead rings. An exporter does that too, but the node may have none."""
    for path in directory.glob(f"{ring.PREFIX}*{ring.SUFFIX}"):
        if path.name.startswith(f"{ring.PREFIX}{os.getpid()}-"):
            continue  # closing any descriptor of a file drops this process's lock on it
        with contextlib.suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
                pulse = os.pread(descriptor, ring.PULSE.size, ring.PULSE_OFFSET).ljust(ring.PULSE.size, b"\0")
                is_old = monotonic() - ring.PULSE.unpack(pulse)[0] > ring.STALE_SECONDS
                if is_old and os.fstat(descriptor).st_uid == os.getuid():
                    path.unlink()
            finally:
                os.close(descriptor)

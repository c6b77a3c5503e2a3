"""Whole lines, as they are added to a file that may be cut, rewritten or replaced."""

import os
import stat
from collections.abc import Iterator
from pathlib import Path

_MAX_LINE_BYTES = 8192
_SEAM_BYTES = 64


class Tail:
    def __init__(self, descriptor: int, offset: int, most_bytes: int) -> None:
        """Reads at most `most_bytes` at a time. Takes over the descriptor."""
        self._descriptor = descriptor
        self._is_pipe = stat.S_ISFIFO(os.fstat(descriptor).st_mode)
        self._offset = offset
        self._most_bytes = most_bytes
        self._partial = b""
        self._given = b""  # the unfinished line that was last handed out
        self._seam = b""  # the last bytes read: if they have changed, the file was written anew

    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def fingerprint(self) -> list[int]:
        status = os.fstat(self._descriptor)
        return [status.st_dev, status.st_ino]

    def is_replaced_at(self, path: Path) -> bool:
        try:
            return not os.path.samestat(path.stat(), os.fstat(self._descriptor))
        except OSError:
            return False  # between the two steps of a rotation

    def lines(self) -> Iterator[tuple[int, bytes]]:
        """Each with the offset of its end."""
        position, data, is_first = self._offset - len(self._partial), self._read(), not self._seam
        if data is None:
            self._offset, self._partial, self._given, self._seam = 0, b"", b"", b""
            position, data = 0, self._read() or b""
        self._offset += len(data)
        self._seam = (self._seam + data)[-_SEAM_BYTES:]
        *whole, partial = (self._partial + data.replace(b"\r", b"\n")).split(b"\n")
        self._partial = partial[-_MAX_LINE_BYTES:]
        for line in whole:
            position += len(line) + 1
            given, self._given = self._given, b""
            if line != given:
                yield position, line[-_MAX_LINE_BYTES:]
        # A last line may never get its end. One that stops in a digit may be half a number.
        if (is_first or not data) and self._partial != self._given and not self._partial[-1:].isdigit():
            self._given = self._partial
            yield self._offset, self._partial

    def close(self) -> None:
        os.close(self._descriptor)

    def _read(self) -> bytes | None:
        if self._is_pipe:
            try:
                return os.read(self._descriptor, 1 << 20)
            except BlockingIOError:
                return b""
        added = self.size() - self._offset
        if added < 0:
            return None
        data = os.pread(
            self._descriptor, len(self._seam) + min(added, self._most_bytes), self._offset - len(self._seam)
        )
        return data[len(self._seam) :] if data.startswith(self._seam) else None

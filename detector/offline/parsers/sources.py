"""Finds the files in folders and archives. Archives are read as streams, and nothing is unpacked to disk."""

import bz2
import gzip
import io
import lzma
import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, Final

from stallwatch.errors import StallwatchError
from stallwatch.process.compression import zstd

from .parsed import Unreadable

STANDARD_INPUT: Final = Path("-")
MAX_FILES: Final = 500_000
MAX_NESTING: Final = 6  # archives and compressions, one inside another
_MAX_WHOLE_BYTES: Final = 4 << 30  # of a file that must be held in memory
MAX_RATIO: Final = 500  # logs shrink 10 to 50 times, and a bomb 1,000 times or more
HEAD_BYTES: Final = 1 << 16
_FREE_BYTES = 64 << 20

READ_ERRORS: Final = (
    EOFError,
    OSError,
    zlib.error,
    lzma.LZMAError,
    zstd.ZstdError,
    tarfile.TarError,
    zipfile.BadZipFile,
)

_COMPRESSIONS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": lambda stream: gzip.GzipFile(fileobj=stream),
    b"BZh": bz2.BZ2File,
    b"\xfd7zXZ\x00": lzma.LZMAFile,
    b"\x28\xb5\x2f\xfd": zstd.ZstdFile,
    b"\x50\x2a\x4d\x18": zstd.ZstdFile,  # pzstd begins with a frame that holds no data
}
_UNSUPPORTED = {b"7z\xbc\xaf": "7z", b"Rar!": "RAR", b"\x04\x22\x4d\x18": "LZ4"}


class OverLimit(Exception):
    """An archive exceeds a safety limit, so the file on disk is refused with everything in it."""


def list_files(paths: Sequence[Path]) -> tuple[list[Path], list[tuple[Path, str]]]:
    """Return the files in and under `paths`, and the paths that could not be accessed, each with the reason.

    A file is listed once, however many links lead to it. Raises StallwatchError if one of `paths` itself is
    inaccessible, or if there are too many files.
    """
    files, inaccessible, seen = [], [], set()
    waiting = [(path, True) for path in reversed(paths)]
    while waiting:
        path, was_named = waiting.pop()
        try:
            status = os.fstat(0) if path == STANDARD_INPUT else path.stat()
            if (status.st_dev, status.st_ino) in seen:
                continue
            seen.add((status.st_dev, status.st_ino))
            if path == STANDARD_INPUT:
                files.append(path)
            elif path.is_dir():
                waiting += [(path / name, False) for name in sorted(os.listdir(path), reverse=True)]
            elif path.is_file() or was_named:  # a pipe is read only if it was asked for
                files.append(path)
        except OSError as error:
            if was_named:
                raise StallwatchError(f"{path}: {error.strerror}") from None
            inaccessible.append((path, str(error.strerror)))
        if len(files) + len(waiting) > MAX_FILES:
            raise StallwatchError(f"{path.parent}: more than {MAX_FILES:,} files; give the folder of one job")
    return files, inaccessible


class Source(io.RawIOBase):
    """A named binary stream. Its first bytes are in `head`, where they can be examined without consuming them."""

    def __init__(self, name: str, stream: IO[bytes], on_read: Callable[[int], None]) -> None:
        self.name = name
        self._stream = stream
        self._on_read = on_read
        self.head = self._unread = stream.read(HEAD_BYTES)
        on_read(len(self.head))

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        if size < 0:
            return self.whole()
        data, self._unread = self._unread[:size], self._unread[size:]
        more = self._stream.read(size - len(data)) if len(data) < size else b""
        self._on_read(len(more))
        return data + more if data else more

    def whole(self) -> bytes:
        """Read and return the rest of the stream. Raises Unreadable if it is too large to hold in memory."""
        return join_limited(iter(lambda: self.read(16 << 20), b""))


def join_limited(parts: Iterable[bytes]) -> bytes:
    """Join the parts of a file that can only be parsed whole. Raises Unreadable if it is too large for that."""
    whole = io.BytesIO()
    for part in parts:
        whole.write(part)
        if whole.tell() > _MAX_WHOLE_BYTES:
            raise Unreadable(f"it is over the limit of {_MAX_WHOLE_BYTES >> 30} GiB for this kind of file")
    return whole.getvalue()


class Unpacker:
    """Walks the archives and compressions in one file on disk, and enforces the limits against archive bombs."""

    def __init__(self, on_progress: Callable[[int], None]) -> None:
        self._on_progress = on_progress
        self._packed = self._unpacked = self._members = 0

    def sources(self, path: Path) -> Iterator[Source | tuple[str, str]]:
        """Yield each file inside `path`, or the file itself. Each must be read before the next is requested.

        A file that cannot be unpacked is yielded as its name and the reason.
        """
        is_input = path == STANDARD_INPUT
        with open(0 if is_input else path, "rb", closefd=not is_input) as file:
            source = Source("standard input" if is_input else str(path), file, self._count_packed)
            if source.head.startswith(b"PK\x03\x04") and file.seekable():
                self._count_packed(max(0, os.fstat(file.fileno()).st_size - len(source.head)))
                yield from self._catching_errors(source.name, self._unpack_zip(source.name, file, 1))
            else:
                yield from self._catching_errors(source.name, self._unpack(source, 0))

    def _count_packed(self, size: int) -> None:
        self._packed += size
        self._on_progress(size)

    def _count_unpacked(self, size: int) -> None:
        self._unpacked += size
        self._check_ratio(self._unpacked)

    def _check_ratio(self, unpacked: int) -> None:
        if unpacked > _FREE_BYTES + MAX_RATIO * self._packed:
            raise OverLimit(
                f"it unpacks to over {MAX_RATIO} times its size; if that is expected, unpack it yourself first"
            )

    def _catching_errors(
        self, name: str, inner: Iterator[Source | tuple[str, str]]
    ) -> Iterator[Source | tuple[str, str]]:
        try:
            yield from inner
        except (*READ_ERRORS, RuntimeError, Unreadable) as error:  # zipfile raises RuntimeError for a password
            yield name, describe_error(error)

    def _unpack(self, source: Source, depth: int) -> Iterator[Source | tuple[str, str]]:
        head = source.head
        opener = next((opener for magic, opener in _COMPRESSIONS.items() if head.startswith(magic)), None)
        is_tar, is_zip = head[257:262] == b"ustar", head.startswith(b"PK\x03\x04")
        if (opener or is_tar or is_zip) and depth >= MAX_NESTING:
            raise OverLimit(f"it holds archives more than {MAX_NESTING} deep")
        if opener:
            yield from self._unpack(Source(source.name, opener(source), self._count_unpacked), depth + 1)
        elif is_zip:
            yield from self._unpack_zip(source.name, io.BytesIO(source.whole()), depth + 1)
        elif is_tar:
            with tarfile.open(fileobj=source, mode="r|", bufsize=HEAD_BYTES) as tar:
                for member in tar:
                    self._count_member()
                    if member.isfile() and (stream := tar.extractfile(member)):
                        # tarfile generates the zeros of a sparse member, so they count as unpacked bytes.
                        count = self._count_unpacked if member.issparse() else lambda size: None
                        yield from self._unpack_member(f"{source.name}/{member.name}", stream, count, depth + 1)
        elif kind := next((kind for magic, kind in _UNSUPPORTED.items() if head.startswith(magic)), None):
            yield source.name, f"it is packed with {kind}; unpack it first"
        else:
            yield source

    def _unpack_zip(self, name: str, file: IO[bytes], depth: int) -> Iterator[Source | tuple[str, str]]:
        with zipfile.ZipFile(file) as archive:
            members = [member for member in archive.infolist() if not member.is_dir()]
            self._check_ratio(self._unpacked + sum(member.file_size for member in members))
            for member in members:
                self._count_member()
                with archive.open(member) as stream:
                    yield from self._unpack_member(f"{name}/{member.filename}", stream, self._count_unpacked, depth)

    def _unpack_member(
        self, name: str, stream: IO[bytes], count: Callable[[int], None], depth: int
    ) -> Iterator[Source | tuple[str, str]]:
        def unpacked() -> Iterator[Source | tuple[str, str]]:
            yield from self._unpack(Source(name, stream, count), depth)

        return self._catching_errors(name, unpacked())

    def _count_member(self) -> None:
        self._members += 1
        if self._members > MAX_FILES:
            raise OverLimit(f"it holds more than {MAX_FILES:,} files")


def describe_error(error: Exception) -> str:
    """Return the cause of a read error in a user's words."""
    if isinstance(error, Unreadable):
        return str(error)
    if isinstance(error, EOFError) or "unexpected end" in str(error) or "not a zip" in str(error):
        return "the archive is cut short"
    return error.strerror if isinstance(error, OSError) and error.strerror else f"it cannot be unpacked: {error}"

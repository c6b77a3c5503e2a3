"""Cuts a message into frames that NATS accepts, and joins them again. By default it accepts only 1 MiB."""

from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta, Struct, msgpack

_FRAME_BYTES = 512 << 10  # of a message's data, at most
_ROOM_BYTES = 16 << 10  # for the rest of a frame


class BusFrame(Struct, frozen=True, array_like=True, gc=False):
    """One NATS message. A request has a `sender`. A response has a `status`, as in HTTP."""

    data: bytes
    index: int = 0
    count: int = 1
    sender: Annotated[str, Meta(max_length=8192)] = ""
    status: int = 200
    is_sealed: bool = True  # else it is the text of an error, for a sender that could not be identified


decode_frame = msgpack.Decoder(BusFrame).decode


def frames_of(
    data: bytes, max_payload: int, sender: str = "", status: int = 200, is_sealed: bool = True
) -> Iterator[bytes]:
    size = min(_FRAME_BYTES, max(max_payload - _ROOM_BYTES, max_payload // 2))
    starts = range(0, max(len(data), 1), size)
    for index, start in enumerate(starts):
        yield msgpack.encode(BusFrame(data[start : start + size], index, len(starts), sender, status, is_sealed))


class FrameJoiner:
    """The frames of unfinished messages. When they take more than `limit_bytes`, the oldest message is dropped."""

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._begun: dict[str, list[bytes]] = {}
        self._bytes = 0

    def add(self, key: str, frame: BusFrame) -> bytes | None:
        """Return the data of the message `key` if this frame completes it. One with a frame missing is dropped."""
        if frame.count <= 1:
            return frame.data
        if frame.index != len(self._begun.get(key, ())):
            self.drop(key)
            return None
        parts = self._begun.setdefault(key, [])
        parts.append(frame.data)
        self._bytes += len(frame.data) + _ROOM_BYTES
        if len(parts) >= frame.count:
            self.drop(key)
            return b"".join(parts)
        while self._bytes > self._limit_bytes:
            self.drop(next(iter(self._begun)))
        return None

    def drop(self, key: str) -> None:
        self._bytes -= sum(len(part) + _ROOM_BYTES for part in self._begun.pop(key, ()))

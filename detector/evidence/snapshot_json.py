"""Writes a snapshot as JSON. A large job's has tens of megabytes, so it is made and kept in pieces."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple, cast

import msgspec

from stallwatch.process.compression import zstd

from .snapshot import JobRecord, RankRecord, Snapshot, StepsRecord

_ITEMS_PER_PIECE = 256


class _PackedRanks(NamedTuple):
    """Some of a job's `RankRecord`s."""

    compressed_json: bytes


def packed_ranks(records: Iterable[RankRecord]) -> list[RankRecord]:
    """Return a stand-in for a list of the records that takes little memory. Only `json_pieces` can read it."""
    remaining, packed = iter(records), []
    while some := list(itertools.islice(remaining, _ITEMS_PER_PIECE)):
        packed.append(_PackedRanks(zstd.compress(msgspec.json.encode(some)[1:-1], 1)))
    return cast(list[RankRecord], packed)


def json_pieces(value: object) -> Iterator[bytes]:
    """Yield the JSON of a snapshot in small pieces. Encoding it in one call would hold the GIL for too long."""
    if isinstance(value, Snapshot | JobRecord | StepsRecord):
        value = msgspec.structs.asdict(value)
    if isinstance(value, _PackedRanks):
        yield zstd.decompress(value.compressed_json)
    elif isinstance(value, dict) and value:
        for place, (key, item) in enumerate(value.items()):
            yield (b"," if place else b"{") + msgspec.json.encode(str(key)) + b":"
            yield from json_pieces(item)
        yield b"}"
    elif isinstance(value, list) and value and isinstance(value[0], _PackedRanks | JobRecord):
        for place, item in enumerate(value):
            yield b"," if place else b"["
            yield from json_pieces(item)
        yield b"]"
    elif isinstance(value, list) and value:
        count = 1 if isinstance(value[0], dict) else _ITEMS_PER_PIECE  # a step has the times of thousands of channels
        for start in range(0, len(value), count):
            yield (b"," if start else b"[") + msgspec.json.encode(value[start : start + count])[1:-1]
        yield b"]"
    else:
        yield msgspec.json.encode(value)

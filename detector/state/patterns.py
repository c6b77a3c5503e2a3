"""The calls that a step is made of. Most steps repeat the one before, so each pattern of calls is decoded only once."""

import hashlib
import re
import struct
import sys
from functools import lru_cache
from typing import Final

import msgspec

from stallwatch.protocol.batch import StepTable, Transfer, channel_key
from stallwatch.protocol.step_blocks import Calls, is_of_collectives
from stallwatch.ring import IN_GRAPH, Lane

from .. import tuning
from .sharing import shared

Call = tuple[str, str, int]
"""Channel, op and group size."""

UNTIMED: Final = 0
"""The key of a call whose duration says nothing about the network."""

TIMED_FIELDS: Final = ("key", "channel", "count", "group_size")
"""Integers that describe a call. Its key is the same on all members of its group."""

_PEER_LANE = re.compile(rf"(.*)/({Lane.SEND}|{Lane.RECEIVE})([0-9]{{1,6}})")
_PAIR = re.compile(r".*/([0-9]{1,6})>([0-9]{1,6})")
_BETWEEN_TWO = "send and receive"
_ALL_MEMBERS_WORK = ("all_reduce", "all_gather", "reduce_scatter", _BETWEEN_TWO)  # in others a member can leave early

_decode = msgspec.msgpack.Decoder(Calls).decode
_pack_timed = struct.Struct(f"{len(TIMED_FIELDS)}q").pack


class ChannelNumbers(dict[str, int]):
    """Numbers a job's channels in the order in which they are first asked for, so that arrays can hold them."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __missing__(self, channel: str) -> int:
        self[channel] = len(self.names)
        self.names.append(channel)
        return self[channel]


class Pattern:
    """The calls of one step, and what follows from them for every step that makes the same calls."""

    __slots__ = ("channels", "digest", "encoded", "timed", "totals", "transfers", "widest")

    def __init__(self, transfers: list[Transfer], encoded: bytes, rank: int | None, numbers: ChannelNumbers) -> None:
        """If the `rank` that makes these calls is given, its sends and receives are timed too."""
        self.transfers, self.encoded, self.digest = transfers, encoded, hash(encoded)
        channels = dict.fromkeys(item.channel for item in transfers if is_of_collectives(item.channel))
        self.channels = struct.pack(f"{len(channels)}q", *(numbers[channel] for channel in channels))
        """The numbers of its channels of collectives, in the order of a step's positions."""
        sizes = [(item.group_size, item.channel) for item in transfers if item.channel in channels]
        self.widest = numbers[max(sizes)[1]] if sizes else -1
        """The number of the channel of its largest group."""
        timed = transfers if rank is None else [_of_pair(item, rank) or item for item in transfers]
        self.timed = b"".join([_timed_fields(item, numbers) for item in timed])
        """For each call, its `TIMED_FIELDS`."""
        elements = sum(item.size * item.count for item in transfers)
        routed = sum(item.size * item.count for item in transfers if item.name.startswith("all_to_all"))
        self.totals = struct.pack("2d", min(elements, 1e30), min(routed, 1e30))

    @property
    def calls(self) -> set[Call]:
        return {(item.channel, item.name, item.group_size) for item in self.transfers}


class RankPatterns:
    """The pattern of each rank's last block of steps, in one job."""

    def __init__(self, world_size: int) -> None:
        self.channels = ChannelNumbers()
        self._world_size = world_size
        self._last: dict[int, Pattern | None] = {}

    def of_rank(self, rank: int, calls: bytes, device_timed: bool) -> Pattern | None:
        """Return the pattern of the rank's next block, or None if its calls cannot be read."""
        pattern = self._last.get(rank)
        if pattern is None or calls != pattern.encoded or not calls:
            # Gloo's sends end when they are buffered, so their times say nothing about the network.
            times_pairs = device_timed and self._world_size <= tuning.MAX_RANKS_WITH_TIMED_PAIRS
            pattern = self._last[rank] = pattern_of(calls, rank if times_pairs else None, self.channels)
        return pattern

    def of_summary(self, rank: int, calls: bytes, device_timed: bool) -> Pattern | None:
        """Do what `of_rank` does, but keep only the pattern's calls: a share has made the arrays of these steps."""
        pattern = self._last.get(rank)
        if pattern is None or hash(calls) != pattern.digest:
            pattern = self.of_rank(rank, calls, device_timed)
        if pattern:
            pattern.encoded = pattern.timed = pattern.channels = pattern.totals = b""
        return pattern

    def of_table(self, table: StepTable) -> list[Pattern] | None:
        """Return the pattern of each block, or None if one cannot be read."""
        if not len(table.ranks) == len(table.calls) == len(table.counts):
            return None
        blocks = zip(table.ranks, table.calls, strict=True)
        patterns = [found for rank, calls in blocks if (found := self.of_rank(rank, calls, table.device_timed))]
        return patterns if len(patterns) == len(table.ranks) else None


def pattern_of(encoded: bytes, rank: int | None, numbers: ChannelNumbers) -> Pattern | None:
    """Return the pattern of the encoded calls, or None if they cannot be read."""
    try:
        calls = list(zip(*_decode(encoded), strict=True))
    except (msgspec.MsgspecError, ValueError):
        return None
    # Thousands of ranks make the same few calls.
    transfers = [
        shared(Transfer(sys.intern(channel), sys.intern(name), size, members, count, 0, None))
        for channel, name, size, members, count in calls
    ]
    return Pattern(transfers, encoded, rank, numbers)


def _of_pair(item: Transfer, rank: int) -> Transfer | None:
    """Return a send or a receive in the form that both its ends share."""
    ends = _PEER_LANE.fullmatch(item.channel)
    if ends is None or item.name.endswith(IN_GRAPH):
        return None
    group, direction, peer = ends.groups()
    pair = f"{rank}>{peer}" if direction == Lane.SEND else f"{peer}>{rank}"
    return Transfer(channel_key(group, pair), _BETWEEN_TWO, item.size, 2, item.count, 0, None)


def ends_of(channel: str) -> list[int]:
    """Return the sender and the receiver of a timed pair's channel, and nothing for any other channel."""
    ends = _PAIR.fullmatch(channel)
    return [int(ends[1]), int(ends[2])] if ends else []


def _timed_fields(item: Transfer, numbers: ChannelNumbers) -> bytes:
    is_timed = item.name.startswith(_ALL_MEMBERS_WORK) and item.group_size > 1
    if not is_timed or item.name.endswith(IN_GRAPH):  # there its time is that of the whole replay
        return _pack_timed(UNTIMED, 0, 0, 0)
    return _pack_timed(_key(item.channel, item.name, item.size), numbers[item.channel], item.count, item.group_size)


@lru_cache(maxsize=4096)
def _key(channel: str, name: str, size: int) -> int:
    """Return a call's key. Python's own hash will not do, since it differs between the detectors of one fleet."""
    digest = hashlib.blake2b(repr((channel, name, size)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)

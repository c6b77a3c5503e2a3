"""The calls that a step is made of. Most steps repeat the one before, so what follows from them is worked out once."""

from collections.abc import Sequence

from stallwatch.messages import Transfer
from stallwatch.ring import Lane

Call = tuple[str, str, int]
"""Channel, op and group size."""

_ALL_MEMBERS_WORK = ("all_reduce", "all_gather", "reduce_scatter")  # in others a member can leave early
_COLLECTIVES = f"/{Lane.COLLECTIVES}"


class Pattern:
    __slots__ = ("_collectives", "calls", "elements", "encoded", "routed", "shapes", "timed", "transfers")

    def __init__(self, transfers: list[Transfer], shapes: object, encoded: bytes = b"") -> None:
        self.transfers, self.shapes, self.encoded = transfers, shapes, encoded
        self.calls: set[Call] = set()
        self.timed: list[tuple[int, int]] = []  # a transfer's place, and a key that the members of its group share
        self._collectives: list[tuple[int, str]] = []  # its place and its channel
        elements = routed = 0
        for place, item in enumerate(transfers):
            self.calls.add((item.channel, item.name, item.group_size))
            elements += item.size * item.count
            if item.channel.endswith(_COLLECTIVES):
                self._collectives.append((place, item.channel))
            if item.name.startswith("all_to_all"):
                routed += item.size * item.count
            elif item.name.startswith(_ALL_MEMBERS_WORK) and item.group_size > 1:
                self.timed.append((place, hash((item.channel, item.name, item.size))))
        self.elements, self.routed = float(min(elements, 1e30)), float(min(routed, 1e30))

    def positions(self, last_seqs: Sequence[int]) -> dict[str, int]:
        """The last sequence number in each channel of collectives."""
        positions: dict[str, int] = {}
        for place, channel in self._collectives:
            if channel not in positions or last_seqs[place] > positions[channel]:
                positions[channel] = last_seqs[place]
        return positions

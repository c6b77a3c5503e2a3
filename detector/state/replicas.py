"""Compares the fingerprints of a job's replicas as they come in, and keeps the differences that it finds."""

from dataclasses import dataclass, field
from typing import Annotated

from msgspec import Meta, Struct

from stallwatch.protocol.fields import Count, Rank
from stallwatch.protocol.numerics import CHECKSUM_BYTES, Fingerprint

_WAIT_SECONDS = 10.0  # for a fingerprint from every replica, before those that have come are compared
_MAX_WAITING = 1 << 17
_MAX_SLICES = 1 << 20
_MAX_DIFFERENCES = 256
_SLICES_PER_SET = 64  # at most

_Slice = tuple[str, int]  # a set of replicas, and the first piece


class ReplicaDifference(Struct, frozen=True):
    """A parameter that was equal on some ranks, and no longer is. Exports hold this."""

    parties: Annotated[list[list[Rank]], Meta(min_length=2)]  # the ranks that agree with each other, the most first
    size: Count  # the number of replicas, which may not all have reported
    parameter: str
    equal_step: Count  # the last step that began with the replicas known to be equal
    step: Count  # the first at whose start they were seen to differ
    equal_at: float
    found_at: float

    @property
    def has_majority(self) -> bool:
        return 2 * len(self.parties[0]) > self.size

    @property
    def ranks(self) -> list[int]:
        return sorted(rank for party in self.parties for rank in party)

    @property
    def odd_ranks(self) -> list[int]:
        """The ranks whose parameters cannot be trusted. Without a majority, that is all of them."""
        return sorted(rank for party in self.parties[self.has_majority :] for rank in party)


@dataclass(slots=True)
class _Waiting:
    """The fingerprints of one slice at one position."""

    sample: Fingerprint  # the one with names, once it has come
    since: float
    ranks: dict[tuple[bytes, bytes], set[int]] = field(default_factory=dict)  # by sums and baselines
    count: int = 0


class ReplicaComparison:
    """The comparisons of one attempt. Each fingerprint has its own baseline, so a new detector can go on at once."""

    def __init__(self) -> None:
        self.differences: dict[_Slice, ReplicaDifference] = {}  # in the order in which they were found
        self.compared = 0
        self._healed: set[_Slice] = set()
        self._sets: set[str] = set()
        self._waiting: dict[tuple[str, int, int], _Waiting] = {}
        self._equal: dict[_Slice, tuple[int, float]] = {}  # the step and the time

    @property
    def odd_ranks(self) -> set[int]:
        return {rank for found in self.differences.values() for rank in found.odd_ranks}

    @property
    def has_compared_all(self) -> bool:
        """Whether every slice has had its turn, so that no difference means that there is none."""
        return self.compared >= _SLICES_PER_SET * max(len(self._sets), 1)

    def add(self, rank: int, fingerprint: Fingerprint, seen_at: float) -> None:
        key = (fingerprint.replicas, fingerprint.first_piece, fingerprint.position)
        if (waiting := self._waiting.get(key)) is None:
            self._compare_overdue(seen_at)
            waiting = self._waiting[key] = _Waiting(fingerprint, seen_at)
        elif fingerprint.names:
            waiting.sample = fingerprint
        ranks = waiting.ranks.setdefault((fingerprint.sums, fingerprint.baselines), set())
        waiting.count += rank not in ranks
        ranks.add(rank)
        if waiting.count >= fingerprint.size:
            self._compare(self._waiting.pop(key), seen_at)

    def _compare_overdue(self, now: float) -> None:
        while self._waiting:
            key, oldest = next(iter(self._waiting.items()))
            if now - oldest.since < _WAIT_SECONDS and len(self._waiting) < _MAX_WAITING:
                return
            self._compare(self._waiting.pop(key), now)

    def _compare(self, waiting: _Waiting, now: float) -> None:
        sample = waiting.sample
        place = (sample.replicas, sample.first_piece)
        if waiting.count < 2 or (place not in self._equal and len(self._equal) >= _MAX_SLICES):
            return
        self.compared += 1
        self._sets.add(sample.replicas)
        known, found = self.differences.get(place), _first_difference(waiting)
        if found and not known and len(self.differences) < _MAX_DIFFERENCES:
            piece, parties = found
            equal_step, equal_at = self._equal.get(place, (0, now))
            equal_step = max(equal_step, sample.baseline_step)
            name = sample.names[piece] if piece < len(sample.names) else ""
            self.differences[place] = ReplicaDifference(
                parties, sample.size, name, equal_step, sample.step, equal_at, now
            )
        elif not found and waiting.count >= sample.size:
            self._equal[place] = (sample.step, waiting.since)
            # After a new baseline, pieces that still differ are no longer compared, which is no recovery.
            if known and known.step < sample.step and len({sums for sums, _ in waiting.ranks}) == 1:
                self._healed.add(place)
            if self._healed and len(self._healed) == len(self.differences):  # together, so that the verdict stays one
                self.differences, self._healed = {}, set()
        if found:
            self._healed.discard(place)


def _first_difference(waiting: _Waiting) -> tuple[int, list[list[int]]] | None:
    """Return the first piece whose baselines are equal and whose sums are not, and the ranks that agree on it."""
    for start in range(0, len(waiting.sample.sums), CHECKSUM_BYTES) if len(waiting.ranks) > 1 else ():
        piece = slice(start, start + CHECKSUM_BYTES)
        if len({baselines[piece] for _, baselines in waiting.ranks}) == 1:
            parties: dict[bytes, list[int]] = {}
            for (sums, _), ranks in waiting.ranks.items():
                parties.setdefault(sums[piece], []).extend(ranks)
            if len(parties) > 1:
                return start // CHECKSUM_BYTES, sorted(map(sorted, parties.values()), key=lambda p: (-len(p), p))
    return None

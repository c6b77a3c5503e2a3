"""The NATS subjects of one partition. deploy/nats.conf says who may use which."""

import zlib
from dataclasses import dataclass
from typing import Final

SLOTS: Final = 256
"""Each node reports to one slot, and each slot is in the share of one detector."""


def slot_of(node: str) -> int:
    return zlib.crc32(node.encode(errors="replace")) % SLOTS


@dataclass(frozen=True)
class Subjects:
    """The subjects of the partition with this name."""

    partition: str

    def batches(self, slot: int) -> str:
        return f"stallwatch.{self.partition}.batches.{slot}"

    @property
    def exporter_inboxes(self) -> str:
        return f"stallwatch.{self.partition}.replies"

    @property
    def detector_inboxes(self) -> str:
        return f"stallwatch.{self.partition}.detectors.replies"

    def of_leader(self, topic: str) -> str:
        return f"stallwatch.{self.partition}.detectors.{topic}"

    def of_owner(self, detector: str, topic: str) -> str:
        return f"stallwatch.{self.partition}.detectors.owners.{detector}.{topic}"

    @property
    def bucket(self) -> str:
        """The name of the JetStream bucket that lists the running detectors."""
        return f"stallwatch-{self.partition}"

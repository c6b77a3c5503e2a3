"""Which detectors are running, as JetStream knows it, and which slots of nodes that gives to each."""

import hashlib
from collections.abc import Collection
from typing import Final

from nats import errors
from nats.js import api
from nats.js.errors import NoStreamResponseError, ServiceUnavailableError
from nats.js.kv import KeyValue

from stallwatch.bus.connection import BusConnection, BusError
from stallwatch.bus.subjects import SLOTS

LAPSE_SECONDS: Final = 4.0
"""NATS deletes the entry of a detector that has not renewed it for so long."""

_ANSWER_SECONDS = 1.5
_WILLING, _BUSY = "share", "busy"


def slots_of(name: str, detectors: Collection[str]) -> set[int]:
    """Return the slots of one of `detectors`. When a detector comes or goes, only its own slots move."""
    return {slot for slot in range(SLOTS) if name == max(detectors, key=lambda other: _weight(other, slot))}


def _weight(name: str, slot: int) -> bytes:
    return hashlib.blake2b(f"{name} {slot}".encode(), digest_size=8).digest()


class Presence:
    """This detector's entry in a key-value bucket whose entries expire."""

    def __init__(self, bus: BusConnection, bucket: str, name: str) -> None:
        self._bus, self._bucket, self._name = bus, bucket, name
        self._entries: KeyValue | None = None

    @property
    def is_listed(self) -> bool:
        """The last renewal has succeeded."""
        return self._entries is not None

    def forget_connection(self) -> None:
        """The bucket is in the server's memory, so it is made again after a restart."""
        self._entries = None

    async def renew(self, is_busy: bool) -> list[str]:
        """Renew the entry, and return the detectors among which the nodes are spread. Raises BusError.

        A detector that `is_busy` is among them only if there is no other.
        """
        stream = self._bus.client.jetstream(timeout=_ANSWER_SECONDS)
        try:
            if self._entries is None:
                config = api.KeyValueConfig(self._bucket, ttl=LAPSE_SECONDS, storage=api.StorageType.MEMORY)
                self._entries = await stream.create_key_value(config)
            await self._entries.put(f"{_BUSY if is_busy else _WILLING}.{self._name}", b"")
            listed = await stream.stream_info(f"KV_{self._bucket}", subjects_filter=">")
        except (ServiceUnavailableError, NoStreamResponseError, errors.NoRespondersError):
            self._entries = None
            problem = f"JetStream is not available on the bus at {self._bus.title}; start nats-server with -js"
            raise BusError(problem) from None
        except (errors.Error, OSError) as error:
            self._entries = None
            raise BusError(self._bus.denial or f"JetStream fails on the bus at {self._bus.title}: {error}") from None
        entries = [subject.split(".")[-2:] for subject in listed.state.subjects or ()]
        return sorted(name for state, name in entries if state == _WILLING) or [self._name]

    async def leave(self) -> None:
        """Remove the entry, so that the others need not wait for it to expire."""
        stream = self._bus.client.jetstream(timeout=_ANSWER_SECONDS)
        await stream.purge_stream(f"KV_{self._bucket}", subject=f"$KV.{self._bucket}.*.{self._name}")

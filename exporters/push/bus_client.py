"""Sends batches to the detectors over the bus."""

import asyncio

import msgspec

from stallwatch.bus.batches import packed_batch
from stallwatch.bus.connection import BusConnection, BusError, NoResponderError
from stallwatch.bus.subjects import Subjects, slot_of
from stallwatch.client import ClientToken, DetectorError
from stallwatch.config.bus_address import addresses_of
from stallwatch.config.settings import Settings
from stallwatch.process import local_tokens
from stallwatch.protocol.replies import Reply

_ANSWER_SECONDS = 5.0  # after that, another detector may have taken the share of one that has frozen


class BusClient:
    """Does what `DetectorClient.send_batch` does. Only one thread may use it."""

    def __init__(self, settings: Settings) -> None:
        """Raises StallwatchError if the token or `tls_ca` is unusable."""
        assert settings.bus
        subjects = Subjects(settings.partition)
        self._settings, self._token = settings, ClientToken(settings)
        self._hosts = [address.host for address in addresses_of(settings.bus.get_secret_value())]
        self._subject = subjects.batches(slot_of(settings.node))
        self._bus = BusConnection(settings, f"stallwatch exporter {settings.node}", subjects.exporter_inboxes)
        self._loop = asyncio.new_event_loop()  # it runs only during a request, so an idle exporter uses no CPU
        self.url = self._bus.title

    def send_batch(self, batch: bytes, delay_seconds: float) -> Reply:
        """Send an encoded batch, and return the leader's reply. Raises DetectorError."""
        try:
            return msgspec.msgpack.decode(self._loop.run_until_complete(self._send(batch, delay_seconds)), type=Reply)
        except NoResponderError:
            problem = f"no detector of the partition {self._settings.partition} is on the bus at {self.url}"
            raise DetectorError(problem) from None
        except BusError as error:
            raise DetectorError(str(error), error.status) from None
        except msgspec.MsgspecError as error:
            raise DetectorError(f"a detector on the bus at {self.url} has sent an unknown reply: {error}") from None

    def close(self) -> None:
        self._loop.run_until_complete(self._bus.close())
        self._loop.close()

    async def _send(self, batch: bytes, delay_seconds: float) -> bytes:
        began_at = self._loop.time()
        if not self._bus.is_connected:
            await self._bus.connect()
        token = self._token.current() or local_tokens.find_for_bus(self._settings, self._hosts)
        body = packed_batch(batch, delay_seconds + self._loop.time() - began_at)
        return await self._bus.request(self._subject, body, token, _ANSWER_SECONDS)

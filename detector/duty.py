"""Runs the service while this detector holds the lease, and stands by while another does."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from stallwatch.errors import StallwatchError

from .service import Service
from .store import Database
from .store.lease import TAKEOVER_SECONDS, Lease

_LOOK_SECONDS = 1.0
_ANSWER_SECONDS = 3.5
_SURE_SECONDS = TAKEOVER_SECONDS - 2

Result = TypeVar("Result")
MakeService = Callable[[Database, Callable[[], bool]], Service]

log = logging.getLogger(__name__)


def _now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)  # it also counts while the machine is suspended


class Duty:
    """While the database is away nobody can take over, so the holder goes on judging and paging.

    After a pause of its own, in which somebody may have, it does nothing until the database has confirmed its lease.
    """

    def __init__(self, lease: Lease, make_service: MakeService) -> None:
        """Takes the lease if it is free. Raises StallwatchError."""
        self._lease = lease
        self._make_service = make_service
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="lease")  # never behind the store's other work
        self._call: Future[object] | None = None
        self._problem: str | None = None
        self._sure_until = float("-inf")
        self._service: Service | None = self._take()

    @property
    def service(self) -> Service | None:
        return self._service if self._is_sure() else None

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        if self._service:
            self._service.start()
        keeping = asyncio.create_task(self._keep_forever())
        yield
        if service := self.service:
            await service.stop()
        keeping.cancel()
        if service:
            with contextlib.suppress(StallwatchError):
                await asyncio.to_thread(self._lease.release)

    def _is_sure(self) -> bool:
        return not self._lease.can_lapse or _now() < self._sure_until

    def _take(self) -> Service | None:
        asked_at = _now()
        if (database := self._lease.take()) is None:
            return None

        def is_on_duty() -> bool:
            return self.service is service

        service = self._make_service(database, is_on_duty)
        self._sure_until = asked_at + _SURE_SECONDS
        return service

    async def _keep_forever(self) -> None:
        while self._service is None or self._lease.can_lapse:
            await asyncio.sleep(_LOOK_SECONDS)
            try:
                await (self._renew(self._service) if self._service else self._stand_by())
                self._problem = None
            except Exception as error:  # were this task to end, the lease would never be taken or renewed again
                if self._problem is None:
                    log.error("the lease cannot be checked: %s", error)
                self._problem = str(error)

    async def _stand_by(self) -> None:
        if service := await self._ask(self._take, None):
            log.warning("this detector has taken over, and is now the active one")
            self._service = service
            service.start()

    async def _renew(self, service: Service) -> None:
        asked_at = _now()
        try:
            is_held = await self._ask(self._lease.renew, _ANSWER_SECONDS)
        except StallwatchError:
            if self._is_sure():
                self._sure_until = asked_at + _SURE_SECONDS
            raise
        if is_held:
            self._sure_until = asked_at + _SURE_SECONDS
        else:
            log.warning("another detector has taken over, so this one stands by")
            self._service = None
            service.abandon()

    async def _ask(self, call: Callable[[], Result], seconds: float | None) -> Result:
        if seconds is None or self._call is None or self._call.done():
            self._call = started = self._thread.submit(call)  # type: ignore[assignment]
            done, _ = await asyncio.wait([waited := asyncio.wrap_future(started)], timeout=seconds)
            if done:
                return waited.result()
            waited.cancel()
        raise StallwatchError("the database does not answer")

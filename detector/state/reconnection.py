"""Tells whether exporters may still be reconnecting, so that it is too early to conclude anything from a silence."""

from collections.abc import Callable

from .. import tuning


class Reconnection:
    """Begins when the first reports of a job or a fleet arrive, or the first after a silence or a pause of the ticks.

    It lasts while ever more ranks or nodes are heard, so an exporter that comes and goes cannot prolong it.
    """

    def __init__(self) -> None:
        self.began_at = self._updated_at = self._until = float("-inf")
        self._most_heard = 0

    def update(self, now: float, are_all_silent: bool, count_heard: Callable[[], int]) -> bool:
        """Return whether it is going on. Call it at each tick. `count_heard` is called only while it lasts."""
        if are_all_silent or now - self._updated_at > tuning.RECONNECT_SECONDS:
            self.began_at, self._until, self._most_heard = now, now + tuning.RECONNECT_SECONDS, 0
        self._updated_at = now
        if now < self._until and (heard := count_heard()) > self._most_heard:
            self._until, self._most_heard = now + tuning.RECONNECT_SECONDS, heard
        return now < self._until

"""Tells whether exporters may still be reconnecting, so that it is too early to conclude anything from a silence."""

import math

from .. import tuning

_LONGEST_SECONDS = 120.0  # so that an exporter which comes and goes cannot hold up a verdict for ever
_CALM_SECONDS = 60.0  # in which nobody comes back, after which the next outage counts as a new one


class Reconnection:
    """Follows how many ranks of a job, or nodes of a fleet, are unheard.

    When some come back, the outage is ending and the others are likely to follow. The same holds when the detector has
    just started or has stood still, and when they fall silent as a detector or the bus fails.
    """

    def __init__(self) -> None:
        self._updated_at = self._returned_at = self._until = -math.inf
        self._first_return_at = math.inf  # in this outage
        self._unheard = self._size = 0  # at the last tick, and when this outage was recognised
        self._explained = 0  # the unheard at the last tick, if their silence was explained

    def update(self, unheard: int, now: float, silent_seconds: float, is_explained: bool = False) -> bool:
        """Return whether the unheard are still to be waited for. Call it at each tick.

        `is_explained` says that a detector or the bus has just failed. After a short outage, the first to come back
        have never counted as unheard, so nothing else shows that the others will follow.
        """
        explained = unheard if is_explained else 0
        if now - self._returned_at > _CALM_SECONDS or unheard > 2 * self._size:
            self._first_return_at, self._size = math.inf, unheard
        if not unheard:
            self._until = -math.inf
        elif unheard < self._unheard or explained > self._explained or now - self._updated_at > silent_seconds:
            self._first_return_at, self._returned_at = min(self._first_return_at, now), now
            self._until = min(now + tuning.RECONNECT_SECONDS, self._first_return_at + _LONGEST_SECONDS)
        self._unheard, self._explained, self._updated_at = unheard, explained, now
        return now < self._until

"""The body of an exporter's request: how long the batch has waited, and then the batch."""

import math
import struct

_DELAY = struct.Struct("<d")

OVERHEAD_BYTES = _DELAY.size


def packed_batch(batch: bytes, delay_seconds: float) -> bytes:
    return _DELAY.pack(delay_seconds) + batch


def unpacked_batch(body: bytes) -> tuple[bytes, float]:
    """Return the batch and its delay in seconds. Raises ValueError."""
    (delay,) = _DELAY.unpack_from(body) if len(body) >= _DELAY.size else (math.nan,)
    if not (math.isfinite(delay) and delay >= 0):
        raise ValueError("a batch's delay must be a number of seconds")
    return body[_DELAY.size :], delay

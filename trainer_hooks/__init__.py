"""Hooks that run inside each rank. They need Python 3.10, torch and nothing else.

`attach` and `phase` are public. Every module of this package is private.
"""

import contextlib
from collections.abc import Iterator

from stallwatch import ring

from . import guard, imports

__all__ = ["attach", "phase"]


def attach() -> None:
    """Watch this process without `stallwatch run`; a `stallwatch exporter` on the node reads what it records.

    Call it on every rank, at the same point: best before `init_process_group`. It may be called twice, does not
    import torch, and never raises. `STALLWATCH_DISABLE=1` makes it do nothing.
    """
    if ring.is_disabled() or guard.state.attached:
        return
    guard.state.attached = True
    imports.after_import("torch", _install)


def _install() -> None:
    try:
        from . import lifecycle

        lifecycle.install()
    except Exception as error:
        guard.turn_off(error)


@contextlib.contextmanager
def phase(name: str, timeout_seconds: float = 3600.0) -> Iterator[None]:
    """Declare a stretch, such as an evaluation, in which this rank may keep others waiting for `timeout_seconds`.

    Use it on the ranks that do the work. Steps that overlap it are left out of slowness comparisons.
    Raises ValueError if `timeout_seconds` is not a positive number.
    """
    if not timeout_seconds > 0:
        raise ValueError(f"phase {name!r}: timeout_seconds must be positive, not {timeout_seconds!r}")
    began = guard.tell(lambda recorder: recorder.begin_phase(str(name), min(float(timeout_seconds), 1e9)))
    try:
        yield
    finally:
        if began:
            guard.tell(lambda recorder: recorder.end_phase())

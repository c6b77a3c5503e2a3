"""The private folder in which one run's ranks make their rings."""

import contextlib
import shutil
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from stallwatch import ring


class RingFolder:
    def __init__(self, parent: Path) -> None:
        """Raises OSError."""
        self.path = Path(tempfile.mkdtemp(prefix=f"{ring.PREFIX}run-", dir=parent.absolute()))
        self.has_had_ranks = False
        self._cancelled_at: float | None = None

    def rank_pids(self) -> set[int]:
        found = self.pids_of(path.name.removeprefix(ring.PREFIX) for path in self.path.glob(f"*{ring.SUFFIX}"))
        self.has_had_ranks |= bool(found)
        return found

    @staticmethod
    def pids_of(rings: Iterable[str]) -> set[int]:
        return {int(pid) for name in rings if (pid := name.partition("-")[0]).isdecimal()}

    def mark_cancelled(self) -> None:
        if self._cancelled_at is None:
            self._cancelled_at = time.monotonic()
            self._mark(repr(self._cancelled_at))

    def mark_restarted(self) -> None:
        if self._cancelled_at is not None:
            self._mark(f"{self._cancelled_at!r}:{time.monotonic()!r}")
            self._cancelled_at = None

    def _mark(self, times: str) -> None:
        """A link, because it appears whole and needs no room on a full file system."""
        with contextlib.suppress(OSError):
            (draft := self.path / f".{ring.CANCELLED_FILE}").symlink_to(times)
            draft.replace(self.path / ring.CANCELLED_FILE)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

"""The private folder in which one run's ranks make their rings."""

import contextlib
import os
import shutil
import tempfile
import time
from pathlib import Path

from stallwatch import ring


class RingFolder:
    def __init__(self, parent: Path) -> None:
        """Raises OSError."""
        self.path = Path(tempfile.mkdtemp(prefix=f"{ring.PREFIX}run-", dir=parent.absolute()))
        self.has_had_ranks = False

    def rank_pids(self) -> set[int]:
        pids = (path.name.removeprefix(ring.PREFIX).partition("-")[0] for path in self.path.glob(f"*{ring.SUFFIX}"))
        found = {int(pid) for pid in pids if pid.isdecimal()}
        self.has_had_ranks |= bool(found)
        return found

    def mark_cancelled(self) -> None:
        """A link, because it appears whole and needs no room on a full file system."""
        with contextlib.suppress(OSError):
            os.symlink(repr(time.monotonic()), self.path / ring.CANCELLED_FILE)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

"""Each detector's overview, left in its state directory, so that `top` sees a job from any machine that shares it."""

import contextlib
import time
from dataclasses import dataclass
from pathlib import Path

import msgspec

from stallwatch.overview import Overview

_FOLDER = "live"
_FORGET_SECONDS = 3600.0


@dataclass(frozen=True)
class Bulletin:
    owner: str
    age: float
    overview: Overview | None  # None if it cannot be read


def post(state_dir: Path, owner: str, overview: Overview) -> None:
    """A bulletin that cannot be written grows old, and its readers say so."""
    path = _path(state_dir, owner)
    with contextlib.suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        draft = path.with_suffix(".draft")
        draft.write_bytes(msgspec.msgpack.encode(overview))
        draft.replace(path)


def withdraw(state_dir: Path, owner: str) -> None:
    with contextlib.suppress(OSError):
        _path(state_dir, owner).unlink()


def read_all(state_dir: Path) -> list[Bulletin]:
    found = []
    for path in sorted((state_dir / _FOLDER).glob("*.overview")):
        age = 0.0
        try:
            age = time.time() - path.stat().st_mtime
            if age < _FORGET_SECONDS:
                found.append(Bulletin(path.stem, age, msgspec.msgpack.decode(path.read_bytes(), type=Overview)))
            else:
                withdraw(state_dir, path.stem)
        except FileNotFoundError:
            pass
        except (OSError, msgspec.MsgspecError):
            found.append(Bulletin(path.stem, age, None))
    return found


def _path(state_dir: Path, owner: str) -> Path:
    return state_dir / _FOLDER / f"{owner or 'site'}.overview"

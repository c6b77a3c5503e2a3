"""Reads the kernel's one-value files. Any of them may be missing, fail, or hold text in place of a number."""

import os


def read_text(path: str, folder: int | None = None) -> str:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK, dir_fd=folder)
    except OSError:
        return ""
    try:
        return os.read(descriptor, 200).decode(errors="replace").strip()
    except OSError:
        return ""
    finally:
        os.close(descriptor)


def listed(path: str) -> list[str]:
    try:
        return sorted(os.listdir(path))
    except OSError:
        return []

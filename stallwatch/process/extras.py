"""Checks for optional libraries."""

import re
import sys
from importlib import metadata, util

from stallwatch.errors import StallwatchError

_STREAMLIT = (1, 69)


def require_nats() -> None:
    """Raise StallwatchError, with the command to install it, unless the client of NATS is installed."""
    if util.find_spec("nats") is None:
        raise StallwatchError(f"--bus needs the extra `bus`: {sys.executable} -m pip install 'nats-py>=2.17'")


def require_streamlit() -> None:
    """Raise StallwatchError, with the command to install it, unless a recent Streamlit is installed."""
    try:
        found = tuple(map(int, re.findall(r"[0-9]+", metadata.version("streamlit"))))
    except metadata.PackageNotFoundError:
        found = ()
    if found < _STREAMLIT:
        install = f"{sys.executable} -m pip install 'streamlit>={_STREAMLIT[0]}.{_STREAMLIT[1]}'"
        raise StallwatchError(f"the explorer needs Python 3.11 or later, and Streamlit: {install}")

"""Keeps the copies of the leader's series, which the other detectors of a bus show, out of a query."""

import re

from stallwatch import metrics

_OWN = (metrics.DETECTOR_ACTIVE, metrics.SHARE_NODES, metrics.OWNED_JOBS)
_NAMES = "|".join(metric.name for metric in metrics.DETECTOR_METRICS if metric not in _OWN)
_SELECTOR = re.compile(rf"(?<![\w:])({_NAMES})(?![\w:])(?:\{{([^}}]*)\}})?")


def without_copies(query: str) -> str:
    """Return the query with each of the fleet's series taken from the leader alone."""
    matcher = f'{metrics.RELAYED_LABEL}=""'
    return _SELECTOR.sub(lambda found: f"{found[1]}{{{','.join(filter(None, (found[2], matcher)))}}}", query)

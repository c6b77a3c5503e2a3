"""The line of code at which a slow rank's samples most exceed its peers'."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from ...state.job import JobState
from ...state.step_window import StepWindow
from .cusum import SlowRun
from .peer_groups import PeerColumns

_MAX_PEERS = 16


class SampledLine(NamedTuple):
    """How often a rank and its peers were sampled at one line of code."""

    location: str
    samples: int
    total: int  # all of the rank's samples
    peers_samples: int
    peers_share: float  # never 0, since samples can miss a rare line


def busiest_line(job: JobState, steps: StepWindow, peers: PeerColumns, run: SlowRun) -> SampledLine | None:
    """Return the line that stands out in a slow run, or None if the rank or its peers have no samples."""
    column = run.column
    since = job.history.updated_at - float(np.nansum(steps["seconds"][run.steps, column]))
    mine = job.ranks[peers.ranks[column]].samples_since(since)
    theirs: Counter[str] = Counter()
    for peer in [other for other in peers.of[column] if other != column][:_MAX_PEERS]:
        theirs += job.ranks[peers.ranks[peer]].samples_since(since)
    if not theirs or not any(mine):
        return None
    usual = {line: (theirs[line] + 1) / (theirs.total() + 2) for line in mine if line}
    line = max(usual, key=lambda line: mine[line] / mine.total() - usual[line])
    return SampledLine(line, mine[line], mine.total(), theirs[line], usual[line])

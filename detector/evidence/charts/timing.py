"""Draws the job's recent steps: a heatmap of how far each rank is behind its peers, and the culprit's compute time."""

import itertools

import numpy as np

from stallwatch.config.thresholds import Thresholds
from stallwatch.protocol.charts import Comparison, Heatmap, HeatmapRow
from stallwatch.text import format

from ...analysis.slow.cusum import row_medians
from ...analysis.slow.examined import examine, rank_excess
from ...analysis.slow.peer_groups import peer_groups_of
from ...state.job import JobState
from ...state.step_window import Matrix
from .series import rounded, series

_COLUMNS = 128
_BANDS = 32
_NAMED_CULPRITS = 8


def draw_timing(
    job: JobState, culprits: list[int], opened_at: float, thresholds: Thresholds
) -> tuple[Heatmap | None, Comparison | None]:
    """Return the heatmap and the chart of times per step. Either is None if there is too little to draw."""
    bands = _bands(job.world_size, culprits)
    examined = examine(job, thresholds, [*culprits, *_slowest_ranks(job, bands)])
    if examined is None or len(steps := examined.steps) < 2:
        return None, None
    groups, own, seconds = examined.peers, steps.own, row_medians(steps["seconds"])
    ends = job.history.updated_at - (seconds.sum() - seconds.cumsum()) - opened_at
    column_of = {rank: column for column, rank in enumerate(groups.ranks)}
    lead = next((column_of[rank] for rank in culprits if column_of.get(rank) in groups.of), None)
    peers = steps.columns_of(examined.sample) if lead is None else [peer for peer in groups.of[lead] if peer != lead]
    shown = [
        series("Compute time per step, ms", ends, None if lead is None else own[:, lead] * 1000, own[:, peers] * 1000)
    ]
    if lead is None:
        shown.insert(0, series("Step time, ms", ends, None, steps["seconds"] * 1000))
    late = own - groups.peers_level(own)
    width = -(-len(steps) // _COLUMNS)
    columns = np.stack([np.nanmean(late[start : start + width], axis=0) for start in range(0, len(steps), width)])
    rows = [_row(band, columns[:, steps.columns_of(band)], culprits) for band in bands]
    heatmap = Heatmap(steps.rows[::width].tolist(), rows, float(np.median(seconds)))
    subject = "" if lead is None else f"rank {groups.ranks[lead]}"
    return heatmap if np.isfinite(columns).any() else None, Comparison(subject, shown)


def _bands(world_size: int, culprits: list[int]) -> list[range]:
    """Return the ranks of the heatmap's rows. A culprit has its own. The other ranks share rows."""
    named = [rank for rank in culprits[:_NAMED_CULPRITS] if rank < world_size]
    edges = {*range(0, world_size, -(-world_size // _BANDS)), *named, *(rank + 1 for rank in named), world_size}
    return [range(start, end) for start, end in itertools.pairwise(sorted(edges))]


def _slowest_ranks(job: JobState, bands: list[range]) -> list[int]:
    """Return the slowest rank of each band, if the job is so large that not all its ranks are examined."""
    groups, recent = peer_groups_of(job), job.history.recent()
    if not (len(groups.sample) and recent):
        return []
    means = np.full(job.world_size, -np.inf)
    means[recent.ranks] = rank_excess(recent, groups).means
    return [band.start + int(means[band.start : band.stop].argmax()) for band in bands]


def _row(band: range, late: Matrix, culprits: list[int]) -> HeatmapRow:
    """Return a band's slowest member overall. The highest of each step would make noise look like a straggler."""
    means = np.nan_to_num(np.nanmean(late, axis=0), nan=-np.inf)
    shown = late[:, means.argmax()] if len(means) else np.full(len(late), np.nan)
    return HeatmapRow(format.ranks(band), any(rank in band for rank in culprits), rounded(shown))

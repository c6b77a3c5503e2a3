"""A compact form of batches, which is much cheaper for the detector to take in. It is sent when that asks for it."""

from collections import defaultdict

from msgspec import msgpack
from msgspec.structs import replace

from stallwatch.protocol.batch import Batch, Frontier, RankReport
from stallwatch.protocol.steady import is_steady, packed
from stallwatch.protocol.step_blocks import as_blocks

KEPT_OPERATIONS = 4


class Compactor:
    """Makes one exporter's batches compact."""

    def __init__(self) -> None:
        self._titles: dict[str, dict[str, str]] = {}  # by ring. Reports have them only now and then

    def compact(self, batch: Batch) -> Batch:
        """Return the batch with the steady ranks of each job packed together, and the other reports made shorter."""
        self._titles = {item.ring: item.group_titles or self._titles.get(item.ring, {}) for item in batch.ranks}
        jobs: defaultdict[object, dict[int, RankReport]] = defaultdict(dict)
        others = []
        for report in batch.ranks:
            identity, progress = report.identity, report.progress
            is_interrupted = progress is not None and bool(progress.unfinished or progress.interruptions)
            owner = (identity.seat, *identity.labels.items())
            steady = jobs[identity.job, identity.launch, identity.world_size, identity.rendezvous, owner]
            if is_steady(report) and not is_interrupted and identity.rank not in steady:
                steady[identity.rank] = replace(report, group_titles=self._titles[report.ring])
            else:
                others.append(compacted(report))
        return replace(batch, ranks=others, steady=[packed(list(own.values())) for own in jobs.values() if own])


def compacted(report: RankReport) -> RankReport:
    """Return the report with its steps and samples packed, and fewer recent operations.

    No step data is lost. A rank that has ended, failed or been stopped also keeps all its operations.
    """
    samples = msgpack.encode(report.samples) if report.samples else b""
    report = replace(report, steps=[], runs=as_blocks(report.steps), samples={}, packed_samples=samples)
    frontier, is_stopped = report.frontier, report.activity.stopped_seconds is not None
    if len(frontier.recent) > KEPT_OPERATIONS and not (report.ending or frontier.failed or is_stopped):
        report = replace(report, frontier=_with_fewer_operations(frontier))
    return report


def _with_fewer_operations(frontier: Frontier) -> Frontier:
    """Keep each channel's operations around the rank's position, where its peers also are, and the last one."""
    indices: defaultdict[tuple[str, str, bool], list[int]] = defaultdict(list)
    for index, operation in enumerate(frontier.recent):  # the oldest first
        indices[operation.group, operation.lane, operation.state == "finished"].append(index)
    kept: set[int] = set()
    for (_, _, is_finished), own in indices.items():
        kept.update(own[-KEPT_OPERATIONS:] if is_finished else (*own[:KEPT_OPERATIONS], own[-1]))
    kept.update(index for index, op in enumerate(frontier.recent) if frontier.reached.get(op.channel) == op.seq)
    return replace(frontier, recent=[frontier.recent[index] for index in sorted(kept)])

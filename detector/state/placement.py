"""On which nodes and GPUs a job's ranks run. That seldom changes, so it is worked out only when it may have."""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Iterable
from sys import intern

from stallwatch.devices.status import GpuStatus
from stallwatch.incident import bare_uuid

from .hardware import Hardware, NodeView
from .job import JobState
from .rank_view import RankView

_MOST_COMPARED_GPUS = 4096


class JobPlacement:
    """What `Hardware.locate` gives for all ranks of a job."""

    def __init__(self, job: JobState, hardware: Hardware) -> None:
        self._hardware = weakref.ref(hardware)
        self._layouts = (job.layout, hardware.layout)
        by_node: defaultdict[NodeView, list[RankView]] = defaultdict(list)
        self.node_of: dict[int, NodeView] = {}
        self.unread: list[int] = []
        """The ranks that name a GPU which no exporter reads."""
        self.watched: set[str | None] = set()
        """The UUIDs of the GPUs whose ranks are recording."""
        self._gpus: dict[int, tuple[NodeView, str]] = {}
        for rank, view in job.ranks.items():
            node, gpu = hardware.locate(view)
            if node:
                by_node[node].append(view)
                self.node_of[rank] = node
            if node and gpu:
                self._gpus[rank] = (node, intern(bare_uuid(view.identity.gpu_uuid or "")))
                if view.fixed.recording:
                    self.watched.add(gpu.uuid)
            elif view.identity.gpu_uuid:
                self.unread.append(rank)
        self.by_node = dict(by_node)

    def is_current(self, job: JobState, hardware: Hardware) -> bool:
        return self._hardware() is hardware and self._layouts == (job.layout, hardware.layout)

    def gpus(self, job: JobState, ranks: Iterable[int]) -> dict[int, GpuStatus]:
        """Return the latest readings of the GPUs of `ranks`, and of the other ranks or an even sample of them."""
        stride = len(self._gpus) // _MOST_COMPARED_GPUS | 1  # odd, so that all places in a node are in it
        chosen = (*itertools.islice(self._gpus, 0, None, stride), *(rank for rank in ranks if rank in self._gpus))
        placed = ((rank, *self._gpus[rank]) for rank in chosen)
        return {
            rank: gpu
            for rank, node, uuid in placed
            if (gpu := node.gpus.get(uuid) or node.gpu_at(job.ranks[rank].identity.pci_bus_id))
        }


_placements: weakref.WeakKeyDictionary[JobState, JobPlacement] = weakref.WeakKeyDictionary()


def placement_of(job: JobState, hardware: Hardware) -> JobPlacement:
    known = _placements.get(job)
    if known is None or not known.is_current(job, hardware):
        known = _placements[job] = JobPlacement(job, hardware)
    return known

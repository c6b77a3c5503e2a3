"""Keeps what each exporter last reported about itself, and knows which have fallen silent."""

from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from stallwatch.protocol.batch import Batch, run_of
from stallwatch.text import format

from .attempt import Attempt
from .hardware import Hardware
from .last_heard import LastHeard
from .rank_view import RankView, SteadyGroup
from .reconnection import Reconnection

_FORGET_RUN_SECONDS = 60.0  # once it has no job: a scheduler may end a `run` before its last batch

JOBS_EXPORTER = "run-j"
"""How the name of an exporter begins if it has only a job's token. Its silence says nothing about its node."""


class PackedRanks(NamedTuple):
    """The ranks of an exporter whose batches come in summaries."""

    attempt: Attempt | None  # unless they are of none, or of several
    size: int
    ranks: bytes  # ascending, as 64-bit integers, so that those of a summary are quickly joined


@dataclass(slots=True)
class ExporterState:
    """What the latest batch of an exporter said about the exporter itself."""

    node: str
    life: str
    number: int
    reported_at: float
    blind_spots: list[str]
    whole_number: int | None  # of its last whole batch, unless a summary cannot build on that any more
    loose: list[tuple[Attempt, RankView]] = field(default_factory=list)  # the ranks of that batch, but for the steady
    steady: list[tuple[Attempt, SteadyGroup]] = field(default_factory=list)
    packed: PackedRanks | None = None

    def ranks(self) -> list[tuple[Attempt, RankView]]:
        """Return the ranks that it reports."""
        return [*self.loose, *((attempt, view) for attempt, group in self.steady for view in group.views)]

    def pack(self) -> PackedRanks:
        """Prepare for summaries: put the ranks in the order of their members, and keep each in little memory."""
        self.loose, self.steady = sorted(self.ranks(), key=lambda pair: pair[1].rank), []
        attempts, views = {attempt for attempt, _ in self.loose}, [view for _, view in self.loose]
        for view in views:
            view.pack()
        ranks = np.array([view.rank for view in views], np.int64).tobytes()
        self.packed = PackedRanks(attempts.pop() if len(attempts) == 1 else None, len(views), ranks)
        return self.packed


class ExporterRegistry(Mapping[str, ExporterState]):
    """All known exporters, by name. It passes their device readings on to `hardware`."""

    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware
        self._states: dict[str, ExporterState] = {}
        self._of_runs: set[str] = set()  # the names of those that belong to a `run`, and of some that did
        self._missing_nodes: set[str] = set()
        self._heard = LastHeard()  # of those in `of_nodes`
        self._reconnection = Reconnection()
        self.are_nodes_reconnecting = False
        """An outage is ending or the detector has just started, and some known node has sent no current readings."""

    def __getitem__(self, name: str) -> ExporterState:
        return self._states[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._states)

    def __len__(self) -> int:
        return len(self._states)

    def update(self, batch: Batch, taken_at: float, now: float) -> ExporterState:
        """Take in all of a batch but its ranks, and return a new state for those. After a last batch none is kept."""
        spots = [*batch.blind_spots, *(batch.devices.blind_spots if batch.devices else ())]
        state = ExporterState(batch.node, batch.life, batch.number, now, spots, batch.number)
        self._states[batch.exporter] = state
        self.hear_from(batch.exporter, state, now)
        if batch.exporter.startswith("run-"):
            self._of_runs.add(batch.exporter)
        else:
            self._missing_nodes.discard(batch.node)
        if batch.devices is not None:
            self._hardware.update(batch.exporter, batch.life, batch.node, batch.devices, taken_at)
        if batch.last:
            del self._states[batch.exporter]
            self._heard.forget(batch.exporter)
        return state

    def hear_from(self, name: str, state: ExporterState, now: float) -> None:
        """Note that the exporter with this state has reported."""
        state.reported_at = now
        if not name.startswith(JOBS_EXPORTER):
            self._heard.note(name, now)

    @property
    def missing_nodes(self) -> Set[str]:
        """The nodes that reported to an earlier detector, and not yet to this one."""
        return self._missing_nodes

    def expect_nodes(self, names: Iterable[str]) -> None:
        """Count these nodes as not monitored until they report."""
        self._missing_nodes = set(names)

    def ranks_of(self, exporter: str) -> list[tuple[Attempt, RankView]]:
        """Return the ranks in the exporter's last batch."""
        return state.ranks() if (state := self._states.get(exporter)) else []

    @property
    def of_nodes(self) -> list[ExporterState]:
        """The exporters whose silence says something about their node."""
        return [state for name, state in self._states.items() if not name.startswith(JOBS_EXPORTER)]

    def update_reconnection(self, now: float, silent_seconds: float) -> None:
        """Set `are_nodes_reconnecting`. Call it at each tick."""
        since = now - silent_seconds
        # A node comes back in two stages, since it first sends its backlog. So one that is away counts twice.
        away = self._heard.count_before(since) + 2 * len(self._missing_nodes)
        behind = self._hardware.heard.count_before(since)
        self.are_nodes_reconnecting = self._reconnection.update(away + behind, now, silent_seconds)

    def ask_for_whole_batches(self, exporters: Iterable[str]) -> None:
        """Let no summary build on these exporters' last batches, because their ranks have moved or gone."""
        for state in filter(None, map(self._states.get, exporters)):
            state.whole_number = None

    def forget_ended_runs(self, attempts: Iterable[Attempt], now: float) -> None:
        """Drop the exporters of `run` commands that have long been silent and have no job.

        A site's exporter is never dropped for its silence: its node is listed as not monitored.
        """
        self._of_runs = {name for name in self._of_runs if name in self._states}
        silent = [name for name in self._of_runs if now - self._states[name].reported_at > _FORGET_RUN_SECONDS]
        in_use = {name for attempt in attempts for name in attempt.exporters} if silent else set()
        for name in silent:
            if name not in in_use:
                self.forget(name)
        self._hardware.forget_unused()

    def forget(self, name: str) -> None:
        del self._states[name]
        self._heard.forget(name)
        self._hardware.remove_exporter(name)

    @property
    def site_nodes(self) -> dict[str, float]:
        """When each node's own exporter last reported."""
        reported = {
            state.node: state.reported_at for name, state in self._states.items() if not name.startswith("run-")
        }
        return dict.fromkeys(self._missing_nodes, float("-inf")) | reported

    def forget_node(self, node: str) -> None:
        """Stop expecting reports from a node, because its scheduler or a person has said that it has gone."""
        self._missing_nodes.discard(node)
        for name, state in list(self._states.items()):
            if state.node == node and not name.startswith("run-"):
                self.forget(name)

    def blind_spots(self, now: float, silent_seconds: float, only: str | None = None) -> list[str]:
        """Return a line for each thing that an exporter cannot monitor, of all or `only` of one `run`."""
        spots = []
        if self._missing_nodes and only is None:
            nodes = format.names(sorted(self._missing_nodes))
            spots.append(f"no report from the exporter of {nodes} since this detector started")
        for name, state in self._states.items():
            if only in (None, run_of(name)):
                if now - state.reported_at > silent_seconds:
                    spots.append(
                        f"the exporter of {state.node} has been silent for {format.duration(now - state.reported_at)}"
                    )
                spots += [f"{state.node}: {spot}" for spot in state.blind_spots]
        return list(dict.fromkeys(spots))

"""When each GPU reaches and leaves each call of a step. What never happens has an infinite time."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from .layout import OPTIMIZER_SHARE, PEER_STAGE, Call, Layout, Program
from .noise import OF_TRANSFERS, Floats

PauseKind = Literal["work", "compile", "phase", "lock", "gil"]

_SENDER = {"from_previous": "to_next", "from_next": "to_previous"}


@dataclass
class Load:
    """What one step holds for each rank. Its host first pauses, then loads, then collects garbage."""

    number: int
    began_at: float
    compute: Floats
    loader: Floats
    gc: Floats
    pause: Floats
    background: Floats
    inputs: Floats  # this and the next two are factors
    routed: Floats
    network: Floats
    pause_kind: PauseKind = "work"
    slow_path: tuple[int, int, float] | None = None  # two nodes, and the factor for groups that hold both
    stuck_at: dict[int, int] = field(default_factory=dict)  # by rank: the first call that its host never makes
    strays: dict[int, tuple[int, Call]] = field(default_factory=dict)  # by rank: a call in place of the usual one


@dataclass
class Step:
    """Each matrix has a row for each call, and a column for each rank."""

    load: Load
    programs: list[Program]  # by rank
    begin: Floats
    launch: Floats  # when the host begins to queue its work
    issued: Floats  # by the host
    reached: Floats
    left: Floats
    counted: Floats  # when the host calls the optimizer
    end: Floats


class Timing:
    def __init__(self, layout: Layout, compute_seconds: float, run_ahead: int, random: np.random.Generator) -> None:
        """The host queues up to `run_ahead` calls before its GPU, and waits for it at the end of a step."""
        self.dead_at = np.full(layout.world, np.inf)  # from then on a rank's GPU finishes nothing
        self.frozen_at = np.full(layout.world, np.inf)  # from then on it does not run the hooks' probe either
        self.cut_at = np.full(layout.world, np.inf)  # from then on its bytes do not leave its node
        self._layout, self._compute_seconds, self._run_ahead, self._random = layout, compute_seconds, run_ahead, random
        self._node = np.arange(layout.world) // layout.per_node
        self._order = self._causal_order()

    def freeze(self, rank: int, time: float) -> None:
        self.dead_at[rank] = self.frozen_at[rank] = time

    def step(self, load: Load, begin: Floats) -> Step:
        layout = self._layout
        programs = [program for program in layout.programs for _ in range(layout.per_stage)]
        for rank, (index, call) in load.strays.items():
            programs[rank] = programs[rank].with_call(index, call)
        launch = begin + load.pause + load.loader + load.gc
        reached, left = self._play(load, launch)
        ranks, lengths = np.arange(layout.world), np.array([len(program.calls) for program in programs])
        room = np.vstack([np.zeros((self._run_ahead, layout.world)), left])  # row N: when call N fits into the queue
        issued = np.maximum(launch, room[: len(left)])
        for stage, program in enumerate(layout.programs):  # a wait leaves no record on the host
            for index in (index for index, call in enumerate(program.calls) if call.mode == "wait"):
                issued[index, layout.ranks_of(stage)] = issued[index - 1, layout.ranks_of(stage)]
        for rank, index in load.stuck_at.items():
            issued[index:, rank] = np.inf
        issued[np.arange(len(left))[:, None] >= lengths] = np.inf
        end = left[lengths - 1, ranks] + OPTIMIZER_SHARE * load.compute
        end[end > self.dead_at] = np.inf
        counted = np.maximum(launch, room[lengths, ranks])
        counted[list(load.stuck_at)] = np.inf
        return Step(load, programs, begin, launch, issued, reached, left, counted, end)

    def _causal_order(self) -> list[tuple[list[int], int]]:
        """Stages, and how far from the end of their programs the call is. A receive comes after its send."""
        programs, order = self._layout.programs, []
        stages = list(range(len(programs)))
        turns = [next((i for i, c in enumerate(p.calls) if c.axis == "from_next"), 0) for p in programs]
        for stage in stages:
            order += [([stage], index - len(programs[stage].calls)) for index in range(turns[stage])]
        for stage in reversed(stages):
            order += [([stage], index) for index in range(turns[stage] - len(programs[stage].calls), -1)]
        return [*order, (stages, -1)]

    def _play(self, load: Load, launch: Floats) -> tuple[Floats, Floats]:
        layout = self._layout
        longest = max(len(program.calls) for program in layout.programs)
        reached, left, done = (np.full((longest, layout.world), np.inf) for _ in range(3))
        links = {axis: self._link(axis, load) for axis in {call.axis for p in layout.programs for call in p.calls}}
        sent: dict[tuple[int, str], list[Floats]] = {}
        clock, arrival, stream = launch.copy(), np.zeros(layout.world), np.zeros(layout.world)
        factors = OF_TRANSFERS.draw(self._random, len(self._order)).tolist()
        may_die = bool(np.isfinite(self.dead_at).any())
        for (stages, from_end), by_chance in zip(self._order, factors, strict=True):
            places = [(layout.ranks_of(stage), len(layout.programs[stage].calls) + from_end) for stage in stages]
            call = layout.programs[stages[0]].calls[from_end]
            is_replay = call.mode == "replay"
            astray = [r for r, (at, _) in load.strays.items() for s, i in places if at == i and s.start <= r < s.stop]
            for ranks, index in places:
                clock[[r for r, at in load.stuck_at.items() if at == index and ranks.start <= r < ranks.stop]] = np.inf
                began = np.where(clock[ranks] > self.dead_at[ranks], np.inf, clock[ranks]) if is_replay else None
                clock[ranks] += call.work * load.compute[ranks]
                if may_die:
                    clock[ranks][clock[ranks] > self.dead_at[ranks]] = np.inf
                arrival[ranks] = clock[ranks]
                reached[index, ranks] = clock[ranks] if began is None else began
            if astray:
                arrival[astray] = np.inf
            seconds = call.transfer * self._compute_seconds * by_chance
            for stage, (ranks, index) in zip(stages, places, strict=True):
                if call.mode == "wait":
                    done[index, ranks] = done[call.origin, ranks]
                else:
                    start = np.maximum(self._all_there(call.axis, stage, arrival, sent), stream[ranks])
                    factor, fails_at = links[call.axis]
                    finish = start + seconds * factor[ranks]
                    finish[finish > fails_at[ranks]] = np.inf
                    done[index, ranks] = stream[ranks] = finish
                waited = 0.0 if call.mode == "start" else done[index, ranks]
                left[index, ranks] = clock[ranks] = np.maximum(arrival[ranks], waited)
        return reached, left

    def _all_there(self, axis: str, stage: int, arrival: Floats, sent: dict[tuple[int, str], list[Floats]]) -> Floats:
        layout, ranks = self._layout, self._layout.ranks_of(stage)
        if axis in _SENDER:
            return np.maximum(arrival[ranks], sent[stage + PEER_STAGE[axis], _SENDER[axis]].pop(0))
        if axis in PEER_STAGE:  # a send is buffered
            sent.setdefault((stage, axis), []).append(arrival[ranks].copy())
            return arrival[ranks]
        latest: Floats = arrival[layout.members[axis]].max(axis=1)[layout.group_of[axis][ranks]]
        return latest

    def _link(self, axis: str, load: Load) -> tuple[Floats, Floats]:
        """For each rank: how slow this axis's transfers are, and from when on they do not finish."""
        layout = self._layout
        if axis in PEER_STAGE:
            own = np.arange(layout.world)
            members, row = np.stack([own, (own + PEER_STAGE[axis] * layout.per_stage) % layout.world], axis=1), own
        else:
            members, row = layout.members[axis], layout.group_of[axis]
        nodes = self._node[members]
        leaves_node = nodes.min(axis=1) < nodes.max(axis=1)
        factor = np.where(leaves_node, load.network[members].max(axis=1), 1.0)
        if load.slow_path:
            first, second, slowness = load.slow_path
            factor[(nodes == first).any(axis=1) & (nodes == second).any(axis=1)] *= slowness
        cut_at = np.where(leaves_node, self.cut_at[members].min(axis=1), np.inf)
        return factor[row], np.minimum(cut_at, self.dead_at[members].min(axis=1))[row]

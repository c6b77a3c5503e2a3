"""All that is known about one attempt of one job. Times are on the detector's clock."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from stallwatch import wording
from stallwatch.incident import Culprit
from stallwatch.messages import Activity, Ending, Frontier, RankReport, Stack, StepSummary

from .history import StepHistory

_SAMPLE_REPORTS = 240
_NOTABLE_PAUSE_SECONDS = 2.0
_MAX_SURVIVED = 1024
_MAX_CHANNELS = 1024
_MAX_LISTED = 4
_TIMED_STEPS = 15


@dataclass(frozen=True)
class Hindsight:
    """Marks a job that is known from files. They show no process, no step count and often no duration."""

    blind_spots: list[str] = field(default_factory=list)
    may_be_moving: bool = False  # one glance at a job that need not have stopped
    had_finished: bool = False  # its training was over before anything failed
    unnumbered: int | None = None  # this rank stands for a process whose rank the files do not tell


class RankView:
    def __init__(self, report: RankReport, seen_at: float, hindsight: Hindsight | None = None) -> None:
        self.report = report
        self.from_files = hindsight is not None
        self.is_numbered = hindsight is None or hindsight.unnumbered != report.identity.rank
        self.seen_at = seen_at
        self.activity = report.activity  # as it last was before the rank ended
        self.in_phase_at = float("-inf")  # when it was last seen within the limit of a declared phase
        self.advanced_at: dict[str, float] = {}  # by channel
        self.exporter = ""
        self.stacks: list[Stack] = []
        self.stacks_at = 0.0
        self.samples: deque[tuple[float, dict[str, int]]] = deque(maxlen=_SAMPLE_REPORTS)
        self.last_step: StepSummary | None = None
        self.own_seconds: float | None = None  # per step, smoothed; for display only
        self.group_titles: dict[str, str] = {}
        self.elements: Counter[str] = Counter()  # by channel; kept only for the rank that reports its node's network

    @property
    def rank(self) -> int:
        return self.report.identity.rank

    @property
    def title(self) -> str:
        return f"Rank {self.rank}" if self.is_numbered else "A process"

    @property
    def node(self) -> str:
        return self.report.identity.node or "an unknown node"

    @property
    def frontier(self) -> Frontier:
        return self.report.frontier

    @property
    def ending(self) -> Ending | None:
        return self.report.ending

    @property
    def ended_at(self) -> float | None:
        return self.seen_at - self.ending.age if self.ending else None

    @property
    def gone_at(self) -> float | None:
        return self.seen_at - self.ending.gone_age if self.ending and self.ending.gone_age is not None else None

    def samples_since(self, time: float) -> Counter[str]:
        total: Counter[str] = Counter()
        for seen_at, samples in self.samples:
            if seen_at > time:
                total.update(samples)
        return total

    def culprit(self, location: str | None) -> Culprit:
        identity = self.report.identity
        rank = identity.rank if self.is_numbered else None
        return Culprit(rank, identity.node, identity.gpu_uuid, identity.pci_bus_id, location=location)


class JobState:
    def __init__(self, name: str, world_size: int, hindsight: Hindsight | None = None) -> None:
        self.name = name
        self.hindsight = hindsight
        self.world_size = world_size
        self.ranks: dict[int, RankView] = {}
        self.history = StepHistory(world_size)
        self.survived: dict[str | None, float] = {}  # by location: the longest quiet pause that ended by itself
        self.resumed_at = float("-inf")
        self.step_seconds: deque[float] = deque(maxlen=_TIMED_STEPS)  # of one rank, since all share them
        self.start_up_seconds = 0.0
        self.is_closed = False  # no more reports will come

    def update(self, report: RankReport, seen_at: float) -> None:
        view = self.ranks.setdefault(report.identity.rank, RankView(report, seen_at, self.hindsight))
        before, activity = view.activity, report.activity
        if report.ending is None:
            self._note_recovery(before, activity)
            view.activity = activity
        if (earlier := view.frontier.reached) != report.frontier.reached:
            view.advanced_at = {
                channel: view.advanced_at.get(channel, float("-inf")) if earlier.get(channel) == count else seen_at
                for channel, count in report.frontier.reached.items()
            }
        view.report, view.seen_at = report, seen_at
        if activity.phase and activity.phase.age <= activity.phase.timeout_seconds:
            view.in_phase_at = seen_at
        if report.stacks:
            view.stacks, view.stacks_at = report.stacks, seen_at
        elif view.stacks and report.ending is None and seen_at - activity.idle_seconds > view.stacks_at:
            view.stacks = []
        if report.samples:
            view.samples.append((seen_at, report.samples))
        if activity.starting_up:
            self.start_up_seconds = max(self.start_up_seconds, report.age)
        if view.rank == next(iter(self.ranks)):
            self.step_seconds.extend(step.seconds for step in report.steps)
        for step in report.steps:
            self.history.add(view.rank, step, seen_at)
            view.last_step, own = step, step.seconds - step.blocked
            view.own_seconds = own if view.own_seconds is None else 0.9 * view.own_seconds + 0.1 * own
            for item in step.transfers if report.network and len(view.elements) < _MAX_CHANNELS else ():
                view.elements[item.channel] += item.size * item.count
        view.group_titles = report.group_titles or view.group_titles
        if activity.stopped_seconds is None and before.stopped_seconds is not None and self._was_suspended(view):
            self.resumed_at = seen_at

    def _note_recovery(self, before: Activity, after: Activity) -> None:
        was_paused = before.quiet_seconds > _NOTABLE_PAUSE_SECONDS and before.stopped_seconds is None
        has_room = len(self.survived) < _MAX_SURVIVED
        if was_paused and has_room and not before.starting_up and after.quiet_seconds < before.quiet_seconds:
            self.survived[before.location] = max(self.survived.get(before.location, 0.0), before.quiet_seconds)

    def _was_suspended(self, first_to_resume: RankView) -> bool:
        """A scheduler stops every rank. The time that this takes out of their waits is nobody's fault."""
        others = (view for view in self.ranks.values() if view is not first_to_resume and not view.ending)
        return all(view.activity.stopped_seconds is not None for view in others)

    @property
    def labels(self) -> dict[str, str]:
        return next(iter(self.ranks.values())).report.identity.labels

    @property
    def has_gpus(self) -> bool:
        identities = (view.report.identity for view in self.ranks.values())
        return any(item.gpu_uuid or item.gpu_model or item.pci_bus_id for item in identities)

    def normal_gap(self) -> float:
        guess = max((view.activity.start_up_gap for view in self.ranks.values()), default=0.0)
        return self.history.normal_gap() or guess

    def is_silent(self, view: RankView, now: float, silent_seconds: float) -> bool:
        return view.gone_at is None and now - view.seen_at > silent_seconds

    def unseen_ranks(self, now: float, silent_seconds: float) -> set[int]:
        """Ranks whose present state is not known."""
        seen = {
            rank
            for rank, view in self.ranks.items()
            if (view.report.recording or view.ending) and not self.is_silent(view, now, silent_seconds)
        }
        return set(range(self.world_size)) - seen

    def blind_spots(self, now: float, silent_seconds: float) -> list[str]:
        if self.hindsight:
            return self.hindsight.blind_spots
        silent: defaultdict[str, list[RankView]] = defaultdict(list)
        noted: defaultdict[str, list[int]] = defaultdict(list)
        for view in self.ranks.values():
            if self.is_silent(view, now, silent_seconds):
                silent[view.node].append(view)
            for spot in view.report.blind_spots:
                noted[spot].append(view.rank)
        spots = shortened(
            f"no word from the exporter of {node} for {wording.duration(now - max(v.seen_at for v in views))}: "
            f"{wording.ranks_do([view.rank for view in views], 'is', 'are')} not seen"
            for node, views in sorted(silent.items())
        )
        if missing := set(range(self.world_size)) - self.ranks.keys():
            spots.append(f"no exporter has reported {wording.ranks(missing)}")
        return spots + shortened(f"{wording.ranks(ranks)}: {spot}" for spot, ranks in noted.items())


def shortened(lines: Iterable[str], most: int = _MAX_LISTED) -> list[str]:
    listed = list(lines)
    return listed if len(listed) <= most + 1 else [*listed[:most], f"... and {len(listed) - most} more like these"]

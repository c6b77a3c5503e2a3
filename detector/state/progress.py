"""When a job was launched, when its steps ended, and what has interrupted them."""

from collections import deque
from collections.abc import Container
from typing import NamedTuple

from stallwatch.protocol.batch import SLOWEST_BATCH_SECONDS, RankReport
from stallwatch.protocol.progress import Interruption, RankProgress
from stallwatch.ring import WARM_UP_STEPS

_MAX_MARKS = 128
_MAX_INTERRUPTIONS = 4096
_GAP_SECONDS = 2 * SLOWEST_BATCH_SECONDS + 0.5  # between two reports of a rank; after more, some were lost


class StepMark(NamedTuple):
    """The end of a step."""

    number: int
    time: float


class JobProgress:
    """The progress of one attempt. The steps' ends are those of one rank, the lead, since all ranks share them."""

    def __init__(self) -> None:
        self.launched_at = float("inf")
        self.seen_at = float("-inf")  # of any rank
        self.is_known = False  # an exporter of an older release does not report it
        self.resumed_step: int | None = None  # where training began, if its checkpoints count from the start
        self.gaps: deque[tuple[float, float]] = deque(maxlen=16)  # in the lead's reports
        self._start_over(0)

    def _start_over(self, source: int) -> None:
        """Drop all steps, because a better way to delimit them has appeared."""
        self.source = source
        self.lead: int | None = None
        self.marks: deque[StepMark] = deque(maxlen=_MAX_MARKS)
        self.warm: StepMark | None = None  # the end of the warm-up
        self.interruptions: dict[int, Interruption] = {}  # by step: the longest of any rank
        self.unfinished: Interruption | None = None
        self.saved_step: int | None = None
        self._lead_seen_at = float("-inf")

    @property
    def steps(self) -> int:
        return self.marks[-1].number if self.marks else 0

    def hear_from(self, ranks: Container[int], seen_at: float) -> bool:
        """Note that steady ranks have reported. Return whether `update` needs their reports."""
        self.seen_at = max(self.seen_at, seen_at)
        return self.lead in ranks or seen_at - self._lead_seen_at > _GAP_SECONDS

    def update(self, report: RankReport, seen_at: float) -> None:
        if seen_at > self.seen_at:
            self.seen_at = seen_at
        progress = report.progress
        if progress is None:
            self.launched_at = min(self.launched_at, seen_at - report.age)
            return
        if progress.source > self.source:
            self._start_over(progress.source)
        if seen_at - progress.launch_age < self.launched_at:
            self.launched_at = seen_at - progress.launch_age
        if progress.source != self.source:
            return
        if report.identity.rank == self.lead or seen_at - self._lead_seen_at > _GAP_SECONDS:
            self._follow_lead(report, progress, seen_at)
        if progress.saved_step is not None and progress.saved_step >= (self.saved_step or 0):
            self.saved_step = progress.saved_step
        for item in progress.interruptions:
            self.interruptions[item.step] = longest(item, self.interruptions.get(item.step))
            if len(self.interruptions) > _MAX_INTERRUPTIONS:
                del self.interruptions[next(iter(self.interruptions))]
        if (current := progress.unfinished) and current.step >= (self.unfinished.step if self.unfinished else 0):
            self.unfinished = longest(current, self.unfinished)

    def _follow_lead(self, report: RankReport, progress: RankProgress, seen_at: float) -> None:
        if self.lead is not None and seen_at - self._lead_seen_at > _GAP_SECONDS:
            self.gaps.append((self._lead_seen_at, seen_at))
        self.lead, self._lead_seen_at, self.is_known = report.identity.rank, seen_at, True
        if progress.steps > self.steps:
            self.marks.append(StepMark(progress.steps, seen_at - progress.step_age))
        if self.warm is None and progress.warm_age is not None:
            self.warm = StepMark(WARM_UP_STEPS, seen_at - progress.warm_age)
        if (saver := report.saver) and saver.counts_from_start and saver.step is not None:
            # The checkpointer counts a step just after the optimizer has, so the difference may be one too small.
            self.resumed_step = max(self.resumed_step or 0, saver.step - report.activity.step)


def longest(new: Interruption, known: Interruption | None) -> Interruption:
    """Return the longer of two ranks' interruptions of one step, in each of its parts."""
    if known is None or known.step != new.step:
        return new
    return Interruption(
        new.step,
        max(new.step_seconds, known.step_seconds),
        max(new.checkpoint, known.checkpoint),
        max(new.evaluation, known.evaluation),
        max(new.other, known.other),
    )

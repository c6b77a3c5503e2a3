"""What is known about a job that is analysed from files."""

from dataclasses import dataclass, field

from .log_evidence import LogEvidence


@dataclass(frozen=True)
class FileOrigin:
    """What is known about a job that is analysed from files, and not watched live.

    Files show no process, no step count and often no duration. The analysis asks for what it needs through
    `JobState.has_processes` and the properties beside it.
    """

    blind_spots: list[str] = field(default_factory=list)
    may_be_moving: bool = False  # the files show one moment of a job that need not have stalled
    had_finished: bool = False  # its training was over before anything failed
    unnumbered: int | None = None  # the rank number given to a process whose real rank the files do not show
    logs: LogEvidence = field(default_factory=LogEvidence)

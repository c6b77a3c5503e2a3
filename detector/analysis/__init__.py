"""The method. Pure: the state of jobs and devices and a time in, findings out. docs/method.md explains it."""

from .devices.faults import NodeFinding, find_device_faults, unwatched_gpus
from .devices.hardware import Hardware, NodeView
from .devices.scene import Scene
from .finding import Finding
from .investigation import Investigation
from .job import Hindsight, JobState, RankView
from .saves import lost_work, step_of
from .slowness import find_slowness
from .stops import find_stop, is_cancelled, is_settling, stacks_wanted

__all__ = [
    "Finding",
    "Hardware",
    "Hindsight",
    "Investigation",
    "JobState",
    "NodeFinding",
    "NodeView",
    "RankView",
    "Scene",
    "find_device_faults",
    "find_slowness",
    "find_stop",
    "is_cancelled",
    "is_settling",
    "lost_work",
    "stacks_wanted",
    "step_of",
    "unwatched_gpus",
]

"""The method. Pure: a job's state and a time in, findings out. docs/method.md explains it."""

from .finding import Finding
from .job import JobState
from .slowness import find_slowness
from .stops import find_stop, is_settling, stacks_wanted

__all__ = ["Finding", "JobState", "find_slowness", "find_stop", "is_settling", "stacks_wanted"]

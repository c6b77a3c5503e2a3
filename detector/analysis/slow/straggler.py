"""Detects stragglers: one rank, or a few, that the others keep waiting for."""

from dataclasses import replace
from functools import cache, cached_property

import numpy as np

from stallwatch.config.thresholds import Thresholds

from ... import tuning
from ...state.job import JobState
from ...state.step_window import Matrix
from ..finding import Finding
from . import cusum
from .cusum import SlowRun
from .examined import ExaminedSteps
from .host_delay import HostDelayDetector
from .straggler_findings import StragglerFindings, Suspect, is_harmless_streak, trimmed_steps


class StragglerDetector:
    """Decides which ranks are slower than their peers. `known` are those that were found slow a moment ago."""

    def __init__(self, job: JobState, examined: ExaminedSteps, thresholds: Thresholds, known: frozenset[int]) -> None:
        self._job = job
        self._steps, self._baseline, self._peer_groups = examined.steps, examined.baseline, examined.peers
        self._thresholds = thresholds
        self._hosts = HostDelayDetector(job, examined, thresholds, known)
        self._findings = StragglerFindings(job, examined, self._hosts)
        self._expectations: dict[str, Matrix] = {}

    def detect(self) -> Finding | None:
        """Return the finding about the job's stragglers, if it has any.

        It searches for ranks that are slow in most steps, then on average, and then only by waiting for a CPU. The last
        two are only worth an `info`, unless a loader or GC explains them.
        """
        if suspects := self._suspects("own_running", block=1):
            if self._may_be_the_host(suspects[0], in_most_steps=True):
                return self._findings.slow_hosts(suspects, in_most_steps=True)
            finding = self._findings.slow_ranks(suspects)
            return None if is_harmless_streak(suspects[0], finding) else finding
        if suspects := self._suspects("own_running", tuning.BLOCK_STEPS):
            if self._may_be_the_host(suspects[0], in_most_steps=False):
                found = self._findings.slow_hosts(suspects, in_most_steps=False)
            else:
                found = self._findings.slow_ranks(suspects)
            if found is None or is_harmless_streak(suspects[0], found):
                return None
            if found.cause in ("data_loader", "gc") or found.kind != "straggler":
                return found
            note = "It is slow in some steps only, as a rank that evaluates, logs or saves alone would be."
            return replace(found, severity="info", evidence=[*found.evidence, note])
        if suspects := self._suspects("own", block=1):
            return self._findings.waiting_for_cpu(suspects)
        return None

    def _may_be_the_host(self, suspect: Suspect, in_most_steps: bool) -> bool:
        is_sampled = self._job.history.device_timed and self._job.has_processes
        return is_sampled and self._hosts.may_explain(suspect.run, suspect.excess, self._expected("own"), in_most_steps)

    def _expected(self, measure: str) -> Matrix:
        """Return each rank's expected time per step: its peers' level.

        For a rank with no peer, it is the rank's own past, scaled by how the other ranks have changed.
        """
        if measure in self._expectations:
            return self._expectations[measure]
        own: Matrix = getattr(self._steps, measure)
        expected = self._expectations[measure] = self._peer_groups.peers_level(own)
        alone = [group[0] for group in self._peer_groups.members if len(group) == 1]
        if alone and self._baseline and len(self._baseline) >= tuning.MIN_RANK_BASELINE_STEPS:
            past = np.nanmedian(getattr(self._baseline, measure)[: tuning.MIN_RANK_BASELINE_STEPS], axis=0)
            drift = own / past
            for column in alone:
                expected[:, column] = past[column] * np.nanmedian(np.delete(drift, column, axis=1), axis=1)
        return expected

    def _runs(self, own: Matrix, expected: Matrix, block: int) -> list[SlowRun]:
        """Return the slow runs. On GPUs, which are steady but timed only in some steps, finer tests run too."""
        thresholds = self._thresholds
        # Every rank had its chance to look slow, also those that are not among the columns.
        tests = thresholds.false_alarm_steps * self._job.world_size
        log_ratios = np.log(cusum.block_means(own, block) / cusum.block_means(expected, block))
        least = thresholds.slow_steps if block == 1 else tuning.MIN_BLOCKS
        runs = cusum.slow_runs(log_ratios, tuning.STRAGGLER_MARGINS, tests, least)
        runs = [replace(run, length=run.length * block) for run in runs]
        if not self._job.history.device_timed:
            return runs
        if block == 1:
            more = cusum.faint_runs(log_ratios, tuning.FAINT_SHIFT_RATIO, tests, least)
        else:
            excess = own - expected
            is_delay = (excess > tuning.STRAGGLER_MARGINS[-1] * expected) & (self._steps["loader"] >= excess / 2)
            more = cusum.recurring_runs(np.where(is_delay, excess / expected, 0.0), tests, thresholds.slow_steps)
        found = {run.column for run in runs}
        return [*runs, *(run for run in more if run.column not in found)]

    def _suspects(self, measure: str, block: int) -> list[Suspect]:
        """Return the slow ranks that hold up the job. If some are slow enough for a ticket, only those."""
        thresholds, on_gpus = self._thresholds, self._job.history.device_timed
        own, expected = getattr(self._steps, measure), self._expected(measure)
        runs = self._runs(own, expected, block)
        typical = np.nanmedian if block == 1 else np.nanmean
        if not runs:
            return []
        actual, step_seconds = self._steps.own, self._steps["seconds"]
        without_excess, slow = actual.copy(), [run.column for run in runs]
        without_excess[:, slow] = np.fmin(actual, self._expected("own"))[:, slow]
        lost = np.nanmax(actual, axis=1) - np.nanmax(without_excess, axis=1)
        log_ratios = np.log(own / expected)
        slowish = set(np.flatnonzero(np.nanmean(log_ratios, axis=0) >= tuning.FAINT_SHIFT_RATIO / 2).tolist())

        @cache
        def slowest(length: int) -> tuple[float, float]:
            """Return the slowest compute time as it is, and with the suspects at their peers' level.

            Among hundreds of GPUs some are always a little slow, so there the second is that of a whole peer group.
            """
            levels = typical(without_excess[-length:], axis=0)
            levels = (
                np.array([np.nanmedian(levels[group]) for group in self._peer_groups.members]) if on_gpus else levels
            )
            return float(np.nanmax(typical(actual[-length:], axis=0))), float(np.nanmax(levels))

        def holds_up(suspect: Suspect) -> bool:
            """Return whether the job loses time to it. A slow rank in a light pipeline stage delays nobody."""
            run = suspect.run
            now, without = slowest(run.length)
            whole = without if on_gpus else np.nanmedian(step_seconds[run.steps])
            return bool(
                now - without >= tuning.MIN_COST_SHARE * whole
                and self._peers_waited(suspect)
                and cusum.has_lasted(step_seconds[run.steps], thresholds.slow_seconds)
            )

        suspects = [
            Suspect(
                self._peer_groups.ranks[run.column],
                run,
                own=float(typical(own[run.steps, run.column])),
                expected=float(typical(expected[run.steps, run.column])),
                lost=float(np.nanmean(trimmed_steps(lost, run))),
                lost_share=float(np.nanmean(lost[run.steps]) / np.nanmean(step_seconds[run.steps])),
                is_large=run.at_least >= thresholds.straggler_ratio
                or self._has_slowed(run, log_ratios[:, run.column], slowish),
            )
            for run in runs
        ]
        suspects = [item for item in suspects if item.excess >= thresholds.excess_seconds and self._is_enough(item)]
        large = list(filter(holds_up, (item for item in suspects if item.is_large)))
        return large or list(filter(holds_up, suspects[: tuning.MAX_MINOR_SUSPECTS]))

    def _is_enough(self, suspect: Suspect) -> bool:
        """Return whether the rank is further behind than healthy ranks can be."""
        run, thresholds = suspect.run, self._thresholds
        if self._job.history.device_timed:
            return suspect.is_large or suspect.excess >= thresholds.straggler_change_ratio * suspect.expected
        queued = np.nanmean(self._steps["cpu_queue_own"][run.steps]) / np.nanmean(self._steps.own[run.steps])
        return run.at_least >= thresholds.straggler_ratio + tuning.CPU_CONTENTION_WEIGHT * max(
            0.0, float(queued) - tuning.CPU_CONTENTION_SHARE
        )

    @cached_property
    def _early_ratios(self) -> Matrix:
        """Each rank's compute time over its peers', in the baseline steps."""
        assert self._baseline is not None
        return self._baseline.own_running / self._peer_groups.peers_level(self._baseline.own_running)

    def _has_slowed(self, run: SlowRun, log_ratios: Matrix, slowish: set[int]) -> bool:
        """Return whether the rank has become slower, relative to its peers, than it was before.

        Where other GPUs are `slowish` too, one of them will sooner or later seem to have changed, so more proof is
        needed.
        """
        if self._baseline is None:
            return False
        rows, limit = self._steps.rows, self._thresholds.straggler_change_ratio
        is_before = self._baseline.rows < rows[-run.length]
        if is_before.sum() < tuning.MIN_RANK_BASELINE_STEPS:
            return False
        if len(self._peer_groups.of[run.column]) == 1:
            return run.at_least >= limit
        since = log_ratios[: -run.length][rows[: -run.length] > self._baseline.rows[-1]]
        before = np.concatenate([np.log(self._early_ratios[is_before, run.column]), since])
        tries = 1 + tuning.TESTS_PER_SLOWISH_GPU * len(slowish - {run.column})
        return cusum.has_risen(before, log_ratios[run.steps], limit, tries)

    def _peers_waited(self, suspect: Suspect) -> bool:
        blocked = np.nanmean(self._steps["blocked"][suspect.run.steps], axis=0)
        column = suspect.run.column
        return bool(np.nanmax(np.delete(blocked, column)) - blocked[column] >= suspect.lost / 2)

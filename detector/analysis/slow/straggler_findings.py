"""Finds the cause of a straggler's extra time, and describes it."""

from dataclasses import dataclass, replace

import numpy as np

from stallwatch.incident import Severity
from stallwatch.text import format

from ... import tuning
from ...state.job import JobState
from ...state.step_window import Matrix
from .. import advice
from ..finding import Finding
from . import cusum
from .cusum import SlowRun
from .examined import ExaminedSteps
from .host_delay import HostDelayDetector
from .sampled_lines import busiest_line


@dataclass(frozen=True)
class Suspect:
    """A rank that has computed for `own` seconds per step, where its peers suggest `expected`."""

    rank: int
    run: SlowRun  # in steps
    own: float
    expected: float
    lost: float  # per step, what the job would save with the suspects at their peers' level
    lost_share: float  # the same as a share of the steps, with rare long delays counted in full
    is_large: bool  # enough for a ticket: far behind its peers, or slower than its own past

    @property
    def excess(self) -> float:
        return self.own - self.expected


def trimmed_steps(per_step: Matrix, run: SlowRun) -> Matrix:
    """Return the run's steps with the longest tenth cut down, so that one evaluation does not count as cost."""
    values = per_step[run.steps]
    trimmed: Matrix = np.minimum(values, np.nanquantile(values, tuning.TRIM_QUANTILE))
    return trimmed


def is_harmless_streak(suspect: Suspect, finding: Finding) -> bool:
    """Return whether a loader or GC seems guilty but costs the job nothing.

    Where every step has some rank that loads or collects for long, one will do so often by chance.
    """
    return finding.cause in ("data_loader", "gc") and suspect.lost_share < tuning.MIN_COST_SHARE / 2


class StragglerFindings:
    """Makes the finding about suspects that `StragglerDetector` has decided on. The first suspect gives the cause."""

    def __init__(self, job: JobState, examined: ExaminedSteps, hosts: HostDelayDetector) -> None:
        self._job = job
        self._steps, self._baseline, self._peer_groups = examined.steps, examined.baseline, examined.peers
        self._hosts = hosts

    def slow_ranks(self, suspects: list[Suspect]) -> Finding:
        """Return the finding about ranks that compute for too long, with the cause of the first one's excess."""
        lead = suspects[0]
        extra = {name: max(0.0, np.subtract(*self._above_peers(name, lead))) for name in ("loader", "gc", "background")}
        location, is_own_line = self._location(lead)
        cause, because = ("user_code", "extra work of its own") if is_own_line else ("unknown", "slower compute")
        if max(extra["loader"], extra["gc"]) >= lead.excess / 2:
            cause, because = (
                ("data_loader", "its data loader") if extra["loader"] >= extra["gc"] else ("gc", "GC pauses")
            )
        elif self._job.history.device_timed:
            location = None  # it shows only where the host waits for the slow GPU
        parts = {
            "loader": extra["loader"],
            "GC": extra["gc"],
            "compute": max(0.0, lead.excess - extra["loader"] - extra["gc"]),
        }
        split = ", ".join(f"{name} {format.duration(seconds)}" for name, seconds in parts.items())
        finding = self._finding(suspects, cause, because, "ticket" if lead.is_large else "info", location)
        finding = replace(finding, evidence=[*finding.evidence, f"Its extra time per step: {split}."])
        if cause in ("data_loader", "gc"):
            return finding
        if (uneven := self._unless_given_more_work(finding, suspects)) is not finding:
            return uneven
        if extra["background"] >= lead.excess / 2:
            finding = self._finding(suspects, "user_code", "a background thread", "info", None)
            busy = format.duration(extra["background"])
            note = f"Another of its threads uses {busy} of CPU per step, as an asynchronous checkpoint would."
            return replace(
                finding, evidence=[*finding.evidence, note], next_steps=["Do nothing if it ends when the save does."]
            )
        return finding

    def _unless_given_more_work(self, finding: Finding, suspects: list[Suspect]) -> Finding:
        """Return the finding, or an `imbalance` in its place if larger inputs explain the slowness."""
        if finding.cause not in ("data_loader", "gc") and (work := self._more_work(suspects[0])):
            headline = f"{format.ranks_do([s.rank for s in suspects], 'is', 'are')} given more work"
            return replace(
                finding,
                kind="imbalance",
                cause="uneven_work",
                owner="job",
                severity="info",
                headline=headline,
                culprits=[],
                evidence=[*finding.evidence, work],
                next_steps=advice.next_steps("uneven_work"),
            )
        return finding

    def slow_hosts(self, suspects: list[Suspect], in_most_steps: bool) -> Finding | None:
        """Return the finding about ranks whose GPUs wait for their hosts, if a host is shown to be slow."""
        delays = ((item, self._hosts.delay(item.run, item.excess, in_most_steps)) for item in suspects)
        found = [(item, delay) for item, delay in delays if delay]
        if not found:
            return None
        lead, delay = found[0]
        shown = [
            replace(item, expected=item.own - min(item.excess, own.seconds), lost=min(item.lost, own.seconds))
            for item, own in found
        ]
        severity: Severity = "ticket" if lead.is_large and delay.is_fault else "info"
        finding = self._finding(shown, delay.cause, delay.because, severity, delay.location)
        steps = (
            finding.next_steps if delay.cause != "unknown" else ["Check the rank's CPU cores, and what else uses them."]
        )
        # On the GPUs' clocks a slow host seems to cost far more than it does.
        healthy = float(np.nanmedian(self._steps["seconds"][lead.run.steps])) * (1 - finding.lost_share)
        evidence = [*finding.evidence, *delay.evidence]
        finding = replace(finding, evidence=evidence, next_steps=steps, healthy_step_seconds=healthy)
        return None if is_harmless_streak(lead, finding) else self._unless_given_more_work(finding, suspects)

    def waiting_for_cpu(self, suspects: list[Suspect]) -> Finding | None:
        """Return the finding about ranks that wait for a CPU, if that explains half of their excess."""
        lead = suspects[0]
        queued, usual = self._above_peers("cpu_queue_own", lead)
        if queued - usual < lead.excess / 2:
            return None
        finding = self._finding(suspects, "unknown", "waiting for a CPU", "info", None)
        note = f"It waits {format.duration(queued)} per step for a CPU, and its peers {format.duration(usual)}."
        steps = ["Give the rank's process more cores, or move what else runs on them."]
        return replace(finding, evidence=[*finding.evidence, note], next_steps=steps)

    def _more_work(self, suspect: Suspect) -> str | None:
        """Return a line of evidence if the rank has enough extra data to explain its excess."""
        for name, noun in (("input_size", "input"), ("routed", "all-to-all data")):
            mine, usual = self._above_peers(name, suspect)
            if usual > 0 and mine / usual - 1 >= min(
                suspect.excess / suspect.expected / tuning.TIME_PER_WORK_MULTIPLE, tuning.MORE_WORK_RATIO
            ):
                return f"It gets {mine / usual - 1:.0%} more {noun} than its peers."
        return None

    def _location(self, suspect: Suspect) -> tuple[str | None, bool]:
        """Return the line at which it is sampled more often than its peers, and whether they never are."""
        line = busiest_line(self._job, self._steps, self._peer_groups, suspect.run)
        if line is None or not cusum.is_more_common(line.samples, line.total, line.peers_share):
            return None, False
        return line.location, line.peers_samples == 0 and not self._job.history.device_timed

    def _shortest_pipeline(self, suspects: list[Suspect], step: float) -> float:
        """Return the step time that the pipeline would need without the suspects, or 0 if that is unknown.

        A slow stage hides the time in which the pipeline fills and drains. At its peers' level, that time would show.
        """
        steps = self._steps.select(suspects[0].run.steps)
        stages = len(set(self._peer_groups.groups.stages.values()))
        passes = float(np.nanmedian(steps["backward_passes"]))
        if stages < 2 or not passes >= 1:
            return 0.0
        others = np.delete(np.nanmedian(steps.own, axis=0), [suspect.run.column for suspect in suspects])
        shortest = float(np.nanmax(others)) * (1 + (stages - 1) / passes)
        return shortest if shortest < step - suspects[0].lost / 2 else 0.0  # else it has another schedule

    def _finding(
        self, suspects: list[Suspect], cause: str, because: str, severity: Severity, location: str | None
    ) -> Finding:
        lead, views = suspects[0], self._job.ranks
        seconds = np.nanmedian(self._steps["seconds"][lead.run.steps], axis=1)
        step = float(np.nanmean(trimmed_steps(seconds, lead.run)))
        slowdown = step / max(step - lead.lost, lead.expected, self._shortest_pipeline(suspects, step), 1e-6)
        ranks = [suspect.rank for suspect in suspects]
        peers = len(self._peer_groups.groups.of[lead.rank]) - 1
        against = f"for its {format.count(peers, 'peer')}" if peers else "in its own past"
        evidence = [
            f"Rank {suspect.rank} computes for {format.duration(suspect.own)} per step, against "
            f"{format.duration(suspect.expected)} {against}, over the last {suspect.run.length} steps."
            for suspect in suspects[:3]
        ]
        waiting = (self._job.world_size if self._job.has_processes else len(views)) - len(ranks)
        lost = format.duration(step - step / slowdown)
        evidence.append(f"Waiting for it costs {format.count(waiting, 'rank')} {lost} per step.")
        is_unexplained = cause == "unknown"
        node = views[lead.rank].identity.node or f"the node of rank {lead.rank}"
        unexplained = [f"Check the GPU and CPU of {node}. Timing alone is no reason to evict it."]
        return Finding(
            kind="straggler",
            cause=cause,
            owner="unknown" if is_unexplained else "job",
            severity=severity,
            headline=f"{format.ranks_do(ranks, 'is', 'are')} slow: {because}" + (f" at {location}" if location else ""),
            impact=f"step time +{slowdown - 1:.0%}",
            lasted_seconds=float(np.nansum(seconds)),
            culprits=[views[rank].culprit(location if rank == lead.rank else None) for rank in sorted(ranks)],
            evidence=evidence,
            next_steps=unexplained if is_unexplained else advice.next_steps(cause, None, location),
            slowdown=slowdown,
            lost_share=1 - 1 / slowdown,
        )

    def _above_peers(self, name: str, suspect: Suspect) -> tuple[float, float]:
        """Return the suspect's mean of a field and its peers' mean, or with no peer, its own early mean."""
        values, column = self._steps[name][suspect.run.steps], suspect.run.column
        peers = [other for other in self._peer_groups.of[column] if other != column]
        if peers:
            level = np.nanmedian(np.nanmean(values[:, peers], axis=0))
        else:
            level = (
                np.nanmean(self._baseline[name][: tuning.MIN_RANK_BASELINE_STEPS, column]) if self._baseline else 0.0
            )
        return float(np.nanmean(values[:, column])), float(level)

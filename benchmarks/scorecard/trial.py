"""One run: a simulated job before the real detector and the baselines. The truth is used only to end it."""

import zlib
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from benchmarks.shares import Shares
from benchmarks.simulator.job import Job
from benchmarks.simulator.layout import Layout, layouts
from benchmarks.simulator.truth import Kind, Truth
from stallwatch.config.settings import Settings
from stallwatch.detector import tuning
from stallwatch.detector.evidence.charts.drawer import ChartDrawer
from stallwatch.detector.evidence.recorder import EvidenceRecorder
from stallwatch.detector.pipeline import Pipeline
from stallwatch.exporters.push.compact import Compactor
from stallwatch.incident import EVICTIONS, Incident

from .baselines import Baselines

STALLWATCH = "Stallwatch"
_AFTER_ALARM_SECONDS = 70.0  # for a verdict to change, and for the baselines' time-out


@dataclass(frozen=True)
class Plan:
    kind: Kind
    world: int
    seed: int
    noise: float | None = None
    seconds: float | None = None  # to watch, in place of what the kind asks
    is_compact: bool = False  # its batches are so even if the detector, which has no other job, would not ask for that
    shares: int = 0  # its batches pass through so many shares
    has_owner: bool = False  # a detector other than the leader owns it
    most_whole_ranks: int = tuning.MAX_RANKS_ALL_SEARCHED  # they summarise a larger job


@dataclass(frozen=True)
class Verdict:
    time: float
    step: int
    ranks: frozenset[int]
    nodes: frozenset[int]
    cause: str = ""
    pages: bool = False
    evicts: bool = False
    summary: str = ""


@dataclass
class Outcome:
    name: str
    world: int
    per_node: int
    seed: int
    truth: Truth
    onset: float
    onset_step: int = 0
    seconds: float = 0.0
    briefs: int = 0  # batches that shares have summarised
    # By method, then by incident: each of its verdicts that was a ticket or a page.
    alarms: dict[str, dict[str, list[Verdict]]] = field(default_factory=dict)


class _NoCharts(ChartDrawer):  # type: ignore[misc]
    """Draws no charts: they change no verdict, and nobody looks at them here."""

    def add_readings(self, *_: object) -> None:
        pass

    draw_if_due = add_readings


def stage(plan: Plan, is_recorded: bool | None = None) -> tuple[Job, Truth, float]:
    """The job, what is to happen to it, and when."""
    kind = plan.kind
    random = np.random.default_rng([plan.seed, plan.world, zlib.crc32(kind.name.encode())])
    fitting = [layout for layout in layouts(plan.world) if not kind.needs or getattr(layout, kind.needs) > 1]
    fitting = [Layout(plan.world, graphs=kind.graphs)] if kind.graphs or kind.is_data_parallel else fitting
    layout, step_seconds = fitting[random.integers(len(fitting))], kind.step_seconds or random.uniform(0.8, 2.5)
    job = Job(layout, int(random.integers(2**63)), step_seconds, plan.noise, is_recorded)
    onset = random.uniform(60, 90) * step_seconds
    truth = kind.arrange(job, onset, int(random.integers(plan.world)))
    return job, truth, 0.0 if truth.from_start else onset


def play(plan: Plan, is_recorded: bool | None = None) -> Outcome:
    job, truth, onset = stage(plan, is_recorded)
    outcome = Outcome(plan.kind.name, plan.world, job.layout.per_node, plan.seed, truth, onset)
    settings = Settings.model_construct()  # the defaults, in any shell
    pipeline, baselines = Pipeline(settings, recorder=EvidenceRecorder(settings, _NoCharts())), Baselines()
    compactors: defaultdict[str, Compactor] = defaultdict(Compactor)
    shares = Shares(pipeline, plan.shares, plan.most_whole_ranks, owners=plan.has_owner) if plan.shares else None
    told = outcome.alarms[STALLWATCH] = {}
    while not _is_over(plan, job, outcome):
        batches, is_compact = [], plan.is_compact or pipeline.budget.wants_compact_batches
        for delay, batch in job.tick():
            batches.append((delay, compactors[batch.exporter].compact(batch) if is_compact else batch))
            baselines.take(batch)
        if shares:
            shares.deliver(batches, job.now)
            shares.tick(job.now)
        else:
            for delay, batch in batches:
                pipeline.ingest(batch, delay, job.now)
            pipeline.tick(job.now)
        baselines.tick(job.now)
        outcome.onset_step = job.steps_done if job.now <= onset else outcome.onset_step
        for incident in pipeline.incidents():
            if incident.severity != "info":
                verdict, earlier = _verdict(incident, job), told.setdefault(incident.id, [])
                earlier += [verdict] if not earlier or _gist(earlier[-1]) != _gist(verdict) else []
    if pipeline.errors:
        raise RuntimeError(f"the detector failed on {plan}: {dict(pipeline.errors)}")
    for method, (time, ranks) in baselines.alarms.items():
        nodes = frozenset(rank // outcome.per_node for rank in ranks)
        outcome.alarms[method] = {method: [Verdict(time, 0, frozenset(ranks), nodes, pages=True)]}
    outcome.seconds, outcome.briefs = job.now, shares.briefs if shares else 0
    return outcome


def _is_over(plan: Plan, job: Job, outcome: Outcome) -> bool:
    truth, elapsed = outcome.truth, job.now - outcome.onset
    if plan.seconds:
        return job.now >= plan.seconds
    firsts = [verdicts[0].time for verdicts in outcome.alarms[STALLWATCH].values() if verdicts[0].time > outcome.onset]
    if truth.is_fault and firsts and elapsed >= _AFTER_ALARM_SECONDS and job.now >= min(firsts) + 20:
        return True
    return elapsed >= truth.seconds and job.steps_done - outcome.onset_step >= truth.steps


def _verdict(incident: Incident, job: Job) -> Verdict:
    return Verdict(
        job.now,
        job.steps_done,
        frozenset(culprit.rank for culprit in incident.culprits if culprit.rank is not None),
        frozenset(int(name.removeprefix("node-")) for name in incident.nodes),
        incident.cause,
        incident.severity == "page",
        incident.action in EVICTIONS,
        incident.summary,
    )


def _gist(verdict: Verdict) -> tuple[object, ...]:
    return verdict.ranks, verdict.nodes, verdict.cause, verdict.pages, verdict.evicts

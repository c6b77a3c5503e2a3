"""The leader's end of the owners: it gives them jobs, takes in their reports, and notices when one is missing."""

import itertools
import logging
import secrets
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from msgspec import msgpack
from msgspec.structs import replace

from stallwatch.config.thresholds import Thresholds
from stallwatch.protocol.batch import Batch
from stallwatch.text import format

from ... import tuning
from ...pipeline import Pipeline
from ...runs.accountant import SavedRun
from ...shares.messages import OwnerRoute
from ...state.budget import BUSY_EXPORTERS, MISSING_SECONDS
from ...state.cluster import ClusterState
from ...state.job import JobState
from ...state.remote import RemoteAttempt
from ..auth.admission import Admission
from .fleet_faults import faulty_nodes_for
from .messages import Guidance, IncidentCopy, JobNews, NewsBody, OwnerReport, TickResults
from .ownership import KEPT_JOBS, LEADER, JobOwnership
from .remote_jobs import RemoteJobs, in_use

_LOST_SECONDS = 5.0  # without a report, while the bus works
_RECOUNT_SECONDS = 1.0

_decode_news = msgpack.Decoder(NewsBody).decode

log = logging.getLogger(__name__)


@dataclass
class _Answers:
    """The parts of a reply that are about single attempts."""

    incidents: dict[int, list[IncidentCopy]] = field(default_factory=dict)
    runs: list[SavedRun] = field(default_factory=list)
    withdrawn: list[int] = field(default_factory=list)


@dataclass
class _Owner:
    """Another detector, during one term."""

    heard_at: float
    awaited_since: float  # the same, but the time in which nothing could arrive is left out
    term: str = field(default_factory=lambda: secrets.token_hex(8))
    attempts: dict[int, RemoteAttempt] = field(default_factory=dict)  # by key
    assessed_at: float = 0.0  # when its last findings were taken in
    number: int = 0  # of its last report
    answers: _Answers = field(default_factory=_Answers)  # to that


class OwnerIntake:
    """It reads no clock. Call `check` before each tick."""

    def __init__(self, pipeline: Pipeline, admission: Admission, kept_jobs: int = KEPT_JOBS) -> None:
        self._pipeline, self._admission = pipeline, admission
        self._ownership, self._remote = JobOwnership(kept_jobs), RemoteJobs(pipeline)
        self._owners: dict[str, _Owner] = {}
        self._jobs_on: dict[str, set[str]] = {}  # by exporter: the names of the other owners' jobs
        self._counted_at = float("-inf")

    def route(self, batch: Batch, is_from_bus: bool, now: float) -> tuple[Batch, list[OwnerRoute]]:
        """Return a batch that was just admitted without other detectors' jobs, and those detectors."""
        identities, jobs = self._admission.identities(batch), self._ownership.jobs
        can_pass = is_from_bus and batch.devices is not None and batch.devices.is_site
        for name, ranks in dict.fromkeys((identity.job, identity.world_size) for identity in identities):
            must_stay = not can_pass or ranks > tuning.MAX_RANKS_ALL_SEARCHED
            self._ownership.assign(name, ranks, () if must_stay else self._takers(), now)
            if must_stay:
                self._take_back(name, now)
        for identity, report in itertools.zip_longest(identities, batch.ranks):
            # The end of a rank may be reported again after its attempt was retired.
            if jobs[identity.job].owner != LEADER and not (report and report.ending):
                jobs[identity.job].exporters.add(batch.exporter)
        names = {identity.job for identity in identities if jobs[identity.job].owner != LEADER}
        # An owner also needs a node whose ranks have gone from its batches, until it has retired their attempt.
        earlier = (name for name in self._jobs_on.pop(batch.exporter, ()) if name in jobs)
        known = names.union(name for name in earlier if batch.exporter in jobs[name].exporters)
        by_owner: defaultdict[str, set[str]] = defaultdict(set)
        for name in sorted(known) if can_pass else ():
            if (owner := jobs[name].owner) != LEADER:
                by_owner[owner].add(name)
                self._jobs_on.setdefault(batch.exporter, set()).add(name)
        routes = [self._route_to(owner, own, batch) for owner, own in by_owner.items()]
        return self._without(batch, [identity.job in names for identity in identities]) if names else batch, routes

    def take(self, report: OwnerReport, now: float) -> Guidance:
        owner = self._owners.get(report.owner)
        if owner and owner.term != report.term and owner.number:  # it has dropped its jobs, after an error
            self._give_up(report.owner, now)
        owner = self._owners.setdefault(report.owner, _Owner(now, now))
        owner.heard_at = owner.awaited_since = now
        if owner.term == report.term and owner.number < report.number:
            owner.number, owner.answers = report.number, _Answers()
            self._take_results(report.owner, report.results, now)
            for news in report.news:
                self._take_news(report.owner, news, now)
                owner.assessed_at = now
        return self._guidance(report.owner, report.is_about_to_tick, now)

    def wait_anew(self, now: float) -> None:
        """Note that no report could arrive until now, because the bus was down or the leader stood still."""
        for owner in self._owners.values():
            owner.awaited_since = now

    def check(self, does_bus_work: bool, now: float) -> str | None:
        """Move the jobs of lost and of crowded owners, and return a line about those that are missing."""
        if not does_bus_work:
            self.wait_anew(now)
        missing = []
        for name, owner in list(self._owners.items()):
            is_missing = now - owner.heard_at > MISSING_SECONDS
            for attempt in owner.attempts.values():
                attempt.is_unheard = is_missing
            if is_missing and self._ownership.has_jobs(name):
                missing.append(name)
                self._pipeline.note_lost_share(now)  # its nodes' exporters wait for it, and send nothing new
            if now - owner.awaited_since > _LOST_SECONDS:
                self._give_up(name, now)
        self._remote.drop_continued(now)
        if now - self._counted_at >= _RECOUNT_SECONDS:
            self._counted_at = now
            for exporter in self._jobs_on.keys() - self._pipeline.registry.exporters.keys():
                del self._jobs_on[exporter]
            self._ownership.recount(in_use(self._pipeline.registry.all_attempts), now)
            if does_bus_work and not missing and self._ownership.is_uneven(takers := self._takers()):
                self._move(self._ownership.even_out(takers, self._untroubled_jobs(now), now), now)
        if missing:
            return f"the jobs of detector {format.names(missing)} are not monitored until the others have taken them"
        return None

    def _route_to(self, owner: str, names: set[str], batch: Batch) -> OwnerRoute:
        launches = {(item.job, item.launch) for item in self._admission.identities(batch) if item.job in names}
        grants = [self._admission.grant_of(*launch) for launch in sorted(launches)]
        retired = [report.ring for report in batch.ranks if self._pipeline.registry.is_retired(report.ring)]
        return OwnerRoute(owner, self._owners[owner].term, grants, frozenset(names), retired)

    def _without(self, batch: Batch, is_passed: list[bool]) -> Batch:
        """Return the batch without the `ranks` and the `steady` that are passed on, which are listed in that order."""
        passed = itertools.compress(self._admission.rings(batch), is_passed)
        self._pipeline.registry.remove_renamed(itertools.chain.from_iterable(passed))
        kept = [not item for item in is_passed]
        steady = list(itertools.compress(batch.steady, kept[len(batch.ranks) :]))
        return replace(batch, ranks=list(itertools.compress(batch.ranks, kept)), steady=steady)

    def _takers(self) -> list[str]:
        """Return the detectors that are given jobs. In a large fleet the leader has enough to do without."""
        is_busy = len(self._pipeline.registry.exporters) > BUSY_EXPORTERS
        return [*self._owners] if is_busy and self._owners else [*self._owners, LEADER]

    def _untroubled_jobs(self, now: float) -> set[str]:
        """Return the small jobs that train on, with no open incident and no action."""
        names: set[str] = set()
        troubled = {item.incident.job for item in self._pipeline.tracker.open()}
        for attempt in self._pipeline.registry.all_attempts:
            job = attempt.job
            if isinstance(attempt, RemoteAttempt):
                is_calm = attempt.outline.row.state == "running"
            else:
                is_calm = _can_move(job, now, self._pipeline.thresholds)
            (names if is_calm else troubled).add(job.name)
        return names - troubled - self._pipeline.monitor.orders.jobs

    def _take_back(self, name: str, now: float) -> None:
        job = self._ownership.jobs[name]
        self._ownership.pin(job, now)
        if job.owner != LEADER:
            self._ownership.give(job, LEADER, now)
            self._move({name}, now)

    def _give_up(self, lost: str, now: float) -> None:
        running = {attempt.job.name for attempt in self._owners.pop(lost).attempts.values()}
        self._move(self._ownership.give_away(lost, running, self._takers(), now), now)

    def _move(self, names: Collection[str], now: float) -> None:
        """Hand over jobs that have just been given to other owners."""
        if not names:
            return
        self._remote.release(names, now)
        for owner in self._owners.values():
            owner.attempts = {key: item for key, item in owner.attempts.items() if item.released_at is None}
        for job in map(self._ownership.jobs.__getitem__, names):
            self._pipeline.accountant.adopt(job.open_runs.values(), now)
            job.open_runs = {}
        routed = (exporter for exporter, own in self._jobs_on.items() if not own.isdisjoint(names))
        self._pipeline.registry.exporters.ask_for_whole_batches(routed)

    def _take_results(self, name: str, results: TickResults, now: float) -> None:
        owner, jobs = self._owners[name], self._ownership.jobs
        monitor, accountant = self._pipeline.monitor, self._pipeline.accountant
        for encoded in results.evidence:
            self._remote.add_evidence(encoded)
        for incident_id, charge in results.charges:
            accountant.charge(incident_id, charge, owner.assessed_at)  # it belongs to the tick of those findings
        for run_id, saved in results.runs.items():
            if saved is None:
                accountant.add_change(run_id, None)
            elif (job := jobs.get(saved.summary.job)) and job.owner == name:
                accountant.add_change(run_id, saved)
                job.open_runs[run_id] = saved
                if run_id not in results.open_runs:
                    accountant.adopt([job.open_runs.pop(run_id)], now)
        for totals in results.totals:
            accountant.add_totals(totals, now)
        for key, has_ranks in results.retired.items():
            if attempt := owner.attempts.pop(key, None):
                self._remote.retire(attempt, has_ranks, now)
                self._stop_routing(attempt.job.name, owner)
        monitor.errors.update(results.errors)
        monitor.watched_gpu_seconds += results.watched_gpu_seconds

    def _stop_routing(self, name: str, owner: _Owner) -> None:
        """Route those nodes of a job anew on which its owner has no attempt any more."""
        if job := self._ownership.jobs.get(name):
            left = job.exporters.difference(
                *(item.exporters for item in owner.attempts.values() if item.job.name == name)
            )
            job.exporters -= left
            self._pipeline.registry.exporters.ask_for_whole_batches(left)

    def _take_news(self, name: str, news: JobNews, now: float) -> None:
        owner, job = self._owners[name], self._ownership.jobs.get(news.name)
        answers = owner.answers
        if job is None or job.owner != name:
            answers.withdrawn.append(news.key)
            return
        try:
            (digest, assessment), attempt = _decode_news(news.body), owner.attempts.get(news.key)
            if attempt is None and not (digest and digest.ranks):  # the job has been elsewhere meanwhile
                answers.withdrawn.append(news.key)
                return
            if attempt is None:
                assert digest
                attempt = owner.attempts[news.key] = self._remote.add(digest, name, now)
                answers.runs += self._pipeline.accountant.runs_for(attempt)
            elif digest:
                self._remote.update(attempt, digest, now)
            if assessment:
                answers.incidents[news.key] = self._remote.assess(attempt, assessment, now)
        except Exception:
            log.exception("the report of detector %s on %r cannot be taken in, so it is analysed here", name, news.name)
            answers.withdrawn.append(news.key)
            self._take_back(news.name, now)
            job.pinned_until = float("inf")

    def _guidance(self, name: str, with_nodes: bool, now: float) -> Guidance:
        owner, pipeline = self._owners[name], self._pipeline
        orders, nodes = pipeline.monitor.orders, None
        # Those that it has just been given count too, so that its first tick knows which ranks an action is ending.
        jobs, attempts = self._ownership.jobs, pipeline.registry.all_attempts if orders.jobs else ()
        concerned = {job for job in orders.jobs if job in jobs and jobs[job].owner == name}
        rings = {view.ring for item in attempts if item.job.name in concerned for view in item.job.ranks.values()}
        if with_nodes:
            cluster = ClusterState(pipeline.registry.hardware, [], now, pipeline.thresholds)
            nodes = faulty_nodes_for(cluster, lambda exporter: name in self._owners_of(exporter))
        explained_seconds = max(0.0, pipeline.silence_explained_until - now)
        return Guidance(
            owner.term,
            now,
            pipeline.tracker.wall_clock(),
            len(pipeline.registry.exporters),
            explained_seconds,
            orders.of_rings(rings),
            nodes,
            owner.answers.incidents,
            owner.answers.runs,
            owner.answers.withdrawn,
        )

    def _owners_of(self, exporter: str) -> Iterable[str]:
        jobs = self._ownership.jobs
        return (jobs[name].owner for name in self._jobs_on.get(exporter, ()) if name in jobs)


def _can_move(job: JobState, now: float, thresholds: Thresholds) -> bool:
    """Return whether one of the leader's own jobs is small, and all its ranks report and train."""
    if job.world_size > tuning.MAX_RANKS_ALL_SEARCHED or len(job.ranks) < job.world_size or job.ended_views():
        return False
    return job.longest_idle() < thresholds.stuck_seconds and not job.silent_ranks(now, thresholds.silent_seconds)

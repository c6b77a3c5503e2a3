"""Analyses the jobs that the leader has given to this detector. It reads no clock and does no I/O."""

import itertools
import logging
from collections import Counter
from dataclasses import dataclass
from datetime import timedelta
from typing import Final, NamedTuple

from msgspec import msgpack
from msgspec.structs import replace

from stallwatch.config.settings import Settings
from stallwatch.protocol.batch import BATCH_LIMIT_BYTES, Batch, RankReport, SteadyRanks
from stallwatch.protocol.replies import Reply
from stallwatch.protocol.steady import fixed_reports, packed_fixed

from ...evidence.recorder import EvidenceRecorder
from ...pipeline import Pipeline
from ...shares.messages import OwnedBatch, OwnerRoute
from ...state.attempt import Attempt
from ...state.cluster import ClusterState
from ..auth.admission import admitted_ring, as_node, for_sender, granted
from .digests import digest_of
from .fleet_faults import FleetFaults
from .messages import Guidance, IncidentEvidence, JobNews, OwnerReport, TickResults, encode
from .tracker_copy import TrackerCopy

DIGEST_SECONDS: Final = (1.0, 8.0)  # between two of a job in which nothing happens, with few jobs and with many
_DIGESTS_PER_SECOND = 100
_FORGET_SECONDS = 60.0

_decode_batch = msgpack.Decoder(Batch).decode

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Told:
    """What the leader knows of an attempt."""

    key: int
    ranks: object = None
    state: object = None
    due_at: float = float("-inf")  # its next digest, whatever happens


class _KnownSteady(NamedTuple):
    """The steady ranks of an exporter's last batch."""

    route: OwnerRoute
    fixed: dict[bytes, bytes | None]  # as they were sent and admitted. None for another detector's job


class JobOwner:
    """One term of an owner. Answer each report with `take`, and take in no batch from `assess` until `follow_up`.

    A tick is `report`, then `assess`, then `follow_up`.
    """

    def __init__(self, settings: Settings, name: str, term: str, recorder: EvidenceRecorder | None = None) -> None:
        self.name, self.term = name, term
        self._tracker = TrackerCopy()
        self.pipeline = Pipeline(settings, self._tracker, recorder)
        self._faults = FleetFaults(self.pipeline.registry.hardware)
        self._numbers, self._keys = itertools.count(1), itertools.count()
        self._told: dict[Attempt, _Told] = {}
        self._assessed: dict[int, Attempt] = {}  # those in the last report, by key
        self._steady: dict[str, _KnownSteady] = {}
        self._cluster: ClusterState | None = None  # of the last tick
        self._pruned_at = float("-inf")
        self._wall_clock_at_zero = self._tracker.wall_clock()  # the leader's, from its first reply on

    def ingest(self, owned: OwnedBatch, waited_seconds: float, now: float) -> Reply:
        """Take in the granted jobs of a batch. The leader has checked its limits."""
        batch, principal = _decode_batch(owned.body), owned.principal
        batch = as_node(batch, principal) if principal.role == "node" else batch
        self.pipeline.registry.retire_rings(owned.route.retired)
        ranks, steady = self._granted(batch.ranks, owned), self._granted_steady(batch, owned)
        own = replace(batch, ranks=ranks, steady=steady, last=False)
        return for_sender(self.pipeline.ingest(own, owned.delay + waited_seconds, now))

    def report(self, is_about_to_tick: bool) -> OwnerReport:
        """Return a report with the results of the last tick."""
        return OwnerReport(self.name, self.term, next(self._numbers), self._results(), [], is_about_to_tick)

    def assess(self, now: float) -> OwnerReport | None:
        """Analyse every job, and return a report if the leader must hear of any."""
        pipeline, registry = self.pipeline, self.pipeline.registry
        pipeline.begin_tick(now)
        jobs = [attempt.job for attempt in registry.attempts if attempt.job.ranks]
        self._cluster = ClusterState(registry.hardware, jobs, now, pipeline.thresholds, has_all_nodes=False)
        evicting, runs = pipeline.monitor.orders.evicting, pipeline.accountant.running()
        self._tracker.assessments.clear()
        self._assessed, news = {}, []
        for attempt in registry.attempts:
            pipeline.monitor.evaluate(attempt, self._cluster, evicting)
            if attempt.job.ranks and (item := self._news_of(attempt, runs[attempt].id if attempt in runs else "", now)):
                self._assessed[item.key] = attempt
                news.append(item)
        return OwnerReport(self.name, self.term, next(self._numbers), news=news) if news else None

    def take(self, guidance: Guidance, now: float) -> None:
        """Take in the reply to the last report, which has this owner's term."""
        pipeline = self.pipeline
        pipeline.budget.fleet_exporters, pipeline.monitor.orders = guidance.exporters, guidance.orders
        pipeline.explain_silence(now + guidance.silence_explained_seconds)
        if guidance.nodes is not None:
            self._faults.replace(guidance.nodes, now - guidance.now)
        self._wall_clock_at_zero = guidance.wall_clock - timedelta(seconds=now)
        self._set_wall_clock(now)
        pipeline.accountant.adopt(guidance.runs, now)
        for key, copies in guidance.incidents.items():
            assert self._cluster
            self._tracker.take_copies(self._assessed[key], copies, self._cluster.now)
        for key in guidance.withdrawn:
            del self._told[self._assessed[key]]
            pipeline.monitor.release(self._assessed[key], now)

    def follow_up(self) -> None:
        """End the tick: record evidence, keep the accounts, and retire what is over."""
        assert self._cluster
        self._set_wall_clock(self._cluster.now)
        for attempt in list(self.pipeline.registry.attempts):
            self.pipeline.monitor.follow_up(attempt, self._cluster)
        self.pipeline.end_tick(self._cluster)
        self._forget_unused_exporters(self._cluster.now)

    def _set_wall_clock(self, now: float) -> None:
        moment = self._wall_clock_at_zero + timedelta(seconds=now)
        self._tracker.wall_clock = lambda: moment

    def _granted(self, sent: list[RankReport], owned: OwnedBatch) -> list[RankReport]:
        """Return the reports of the granted launches, as the leader would admit them."""
        reports = [granted(report, owned.principal, owned.route.grants) for report in sent]
        others = (admitted_ring(report) for report, own in zip(sent, reports, strict=True) if own is None)
        self.pipeline.registry.remove_renamed(others, owned.route.jobs)
        return list(filter(None, reports))

    def _granted_steady(self, batch: Batch, owned: OwnedBatch) -> list[SteadyRanks]:
        earlier = self._steady.get(batch.exporter)
        known = earlier.fixed if earlier and earlier.route == owned.route else {}
        fixed = {
            item.fixed: known[item.fixed] if item.fixed in known else self._granted_fixed(item, owned)
            for item in batch.steady
        }
        self._steady[batch.exporter] = _KnownSteady(owned.route, fixed)
        return [replace(item, fixed=own) for item in batch.steady if (own := fixed[item.fixed])]

    def _granted_fixed(self, ranks: SteadyRanks, owned: OwnedBatch) -> bytes | None:
        sent = fixed_reports(ranks.fixed, BATCH_LIMIT_BYTES)[0]
        reports = self._granted(sent, owned)
        return packed_fixed(reports) if len(reports) == len(sent) else None

    def _news_of(self, attempt: Attempt, run_id: str, now: float) -> JobNews | None:
        job, pipeline = attempt.job, self.pipeline
        told = self._told.get(attempt) or self._told.setdefault(attempt, _Told(next(self._keys)))
        ended, silent = job.ended_views(), job.silent_ranks(now, pipeline.thresholds.silent_seconds)
        ranks = (job.layout, len(ended), sum(view.gone_at is None for view in ended))
        assessment = self._tracker.assessments.get(attempt)
        kinds = [finding.kind for finding in assessment.findings] if assessment else None
        state = (ranks, len(silent), kinds, run_id, job.is_closed, attempt.failure, attempt.is_looping)
        is_followed = attempt.failure is not None or job.name in pipeline.monitor.orders.jobs  # by remediation
        has_digest = state != told.state or now >= told.due_at or is_followed
        if not (has_digest or kinds or self._tracker.has_incidents(attempt)):
            return None
        try:
            digest = digest_of(attempt, pipeline, run_id, ranks != told.ranks, now) if has_digest else None
            body = encode((digest, assessment))
        except Exception:  # the leader cannot read it, so it takes the job back
            log.exception("the state of %r cannot be sent to the leader", job.name)
            body = b""
        if has_digest:
            least, most = DIGEST_SECONDS
            seconds = min(max(len(self._told) / _DIGESTS_PER_SECOND, least), most)
            # Each job has its own place in the interval, so that those that began together stay apart.
            told.ranks, told.state, told.due_at = ranks, state, now + seconds - (now + told.key / 7) % seconds
        return JobNews(told.key, job.name, body)

    def _results(self) -> TickResults:
        tracker, monitor, accountant = self._tracker, self.pipeline.monitor, self.pipeline.accountant
        evidence, runs = self._evidence(), accountant.take_changes()
        open_runs = frozenset(state.id for state in accountant.running().values() if state.id in runs)
        retired = {told.key: bool(item.job.ranks) for item in tracker.closed if (told := self._told.pop(item, None))}
        counts = (dict(monitor.errors), monitor.watched_gpu_seconds)
        results = TickResults(evidence, tracker.charges, runs, open_runs, accountant.take_totals(), retired, *counts)
        tracker.charges, tracker.closed, monitor.errors, monitor.watched_gpu_seconds = [], [], Counter(), 0.0
        return results

    def _evidence(self) -> list[bytes]:
        recorder, encoded = self.pipeline.recorder, []
        snapshots, charts, traces = recorder.take_snapshots(), recorder.take_charts(), self.pipeline.traces.take()
        for name in {*snapshots, *charts, *traces}:
            try:
                encoded.append(encode(IncidentEvidence(name, snapshots.get(name), charts.get(name), traces.get(name))))
            except Exception:
                self.pipeline.monitor.errors["exhibits"] += 1
                log.exception("the evidence of incident %s cannot be sent to the leader", name)
        return encoded

    def _forget_unused_exporters(self, now: float) -> None:
        if now - self._pruned_at > _FORGET_SECONDS / 4:
            self._pruned_at, registry = now, self.pipeline.registry
            in_use = {name for attempt in registry.attempts for name in attempt.exporters}
            for name, state in list(registry.exporters.items()):
                if name not in in_use and now - state.reported_at > _FORGET_SECONDS:
                    registry.exporters.forget(name)
                    self._steady.pop(name, None)

"""Restricts a batch to what its sender's token may report, and keeps the jobs of different users apart."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from msgspec.structs import replace

from stallwatch.config.settings import Settings
from stallwatch.devices.status import Devices
from stallwatch.protocol.batch import (
    BATCH_LIMIT_BYTES,
    MAX_RINGS,
    Batch,
    Identity,
    RankReport,
    SchedulerIdentity,
    SteadyRanks,
    run_of,
)
from stallwatch.protocol.replies import Reply
from stallwatch.protocol.steady import fixed_reports, packed_fixed
from stallwatch.protocol.tokens import Principal

from ...scrubbing import scrubbed_report
from ...shares.messages import Grant
from ...state.attempt import Attempt
from ...state.exporters import JOBS_EXPORTER
from ...state.registry import JobRegistry

_NAME_SECONDS = 3700.0  # longer than the pipeline waits for a silent job
_PRUNE_SECONDS = 60.0
_MAX_BLIND_SPOTS = 32

Tenant = tuple[str, str]
"""A user and a namespace."""


class Refusal(Exception):
    """A batch is refused, with this HTTP status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass
class _Name:
    """Which tenant has a job name, and when it last used it."""

    tenant: Tenant
    used_at: float
    given: str  # in its reports


class _Sender(NamedTuple):
    principal: Principal
    is_site: bool


@dataclass(slots=True)
class _BatchTally:
    """What is known so far of the batch that is being admitted."""

    sender: _Sender
    now: float
    spots: list[str]
    ranks: int
    arriving: dict[tuple[str, str], tuple[Tenant, int]] = field(default_factory=dict)  # new jobs, with their sizes
    steady_bytes: int = 0

    def count(self, ranks: int, size: int) -> None:
        """Count steady ranks against the limits of a batch. Raises Refusal."""
        self.ranks, self.steady_bytes = self.ranks + ranks, self.steady_bytes + size
        if self.steady_bytes > BATCH_LIMIT_BYTES:
            raise Refusal(413, f"the batch is too large: the limit is {BATCH_LIMIT_BYTES:,} bytes once decompressed")
        if self.ranks > MAX_RINGS:
            raise Refusal(400, f"malformed batch: it has more than {MAX_RINGS:,} ranks")


class _AdmittedRanks(NamedTuple):
    """The fixed part of some steady ranks, as it was sent and as it was admitted."""

    sender: _Sender
    sent: bytes
    fixed: bytes
    first: RankReport
    name: _Name
    rings: list[str]
    size: int  # in bytes, once decompressed


def exporter_of(principal: Principal, name: str) -> str:
    """Return the detector's internal name for an exporter.

    With a job's token the name depends on the token, so that no job can report for another's `run`, or read about it.
    """
    if principal.role != "job":
        return name
    run = run_of(name)
    return f"{JOBS_EXPORTER}{_tag(principal.name, run)}{name.removeprefix(run)[:32]}"


def for_sender(reply: Reply) -> Reply:
    """Return the reply with each ring under its exporter's own name for it, without the tenant's suffix."""
    if not (reply.stack_requests or reply.orders):
        return reply
    return replace(
        reply,
        stack_requests=[replace(item, ring=item.ring.partition("@")[0]) for item in reply.stack_requests],
        orders=[replace(item, ring=item.ring.partition("@")[0]) for item in reply.orders],
    )


class Admission:
    """Checks and rewrites each batch before the pipeline sees it."""

    def __init__(self, settings: Settings, registry: JobRegistry) -> None:
        self._limits = settings.limits
        self._names_namespaces = settings.backend == "kubernetes"
        self._registry = registry
        self._names: dict[str, _Name] = {}
        self._shown: dict[tuple[Tenant, str], str] = {}  # the unique name of each tenant's job
        self._principals: dict[str, Principal] = {}  # by exporter
        self._steady: dict[str, list[_AdmittedRanks]] = {}  # of each exporter's last batch
        self._counts: Counter[Principal] = Counter()
        self._pruned_at = float("-inf")
        self._counted: Sequence[Attempt] = ()
        self._sizes: defaultdict[Tenant, list[int]] = defaultdict(list)  # of those attempts

    def admit(self, batch: Batch, principal: Principal, now: float) -> Batch:
        """Return the batch as the pipeline may trust it, with secrets scrubbed. Raises Refusal."""
        if now - self._pruned_at > _PRUNE_SECONDS:
            self._prune(now)
        batch = as_node(batch, principal) if principal.role == "node" else batch
        batch = _as_job(batch, principal) if principal.role == "job" else batch
        self._count_exporter(batch.exporter, principal)
        sender = _Sender(principal, batch.devices is not None and batch.devices.is_site)
        tally = _BatchTally(sender, now, batch.blind_spots[:_MAX_BLIND_SPOTS], len(batch.ranks))
        reports = self._admit_reports(batch.ranks, tally)
        known, steady = self._steady.pop(batch.exporter, []), []
        for ranks in batch.steady:
            admitted = self._still_admitted(ranks, known, tally) or self._admit_steady(ranks, tally)
            if admitted:
                self._steady.setdefault(batch.exporter, []).append(admitted)
                steady.append(replace(ranks, fixed=admitted.fixed))
        return replace(batch, ranks=reports, steady=steady, blind_spots=tally.spots)

    def identities(self, batch: Batch) -> list[Identity]:
        """Return an identity for each of the `ranks` and then of the `steady` of the batch that was just admitted."""
        steady = self._steady.get(batch.exporter, ())
        return [*(report.identity for report in batch.ranks), *(item.first.identity for item in steady)]

    def rings(self, batch: Batch) -> list[list[str]]:
        """Return the rings of each of the `identities`."""
        steady = self._steady.get(batch.exporter, ())
        return [*([report.ring] for report in batch.ranks), *(item.rings for item in steady)]

    def grant_of(self, name: str, launch: str) -> Grant:
        """Return what another detector needs to admit the reports of a launch as this one has."""
        return Grant(self._names[name].tenant, self._names[name].given, launch, name)

    def forget_steady(self, exporter: str) -> None:
        """Drop what is kept of an exporter's last batch, since its next ones come in summaries."""
        self._steady.pop(exporter, None)

    def _admit_reports(self, reports: list[RankReport], tally: _BatchTally) -> list[RankReport]:
        (principal, is_site), arriving, admitted = tally.sender, tally.arriving, []
        for report in reports:
            report = self._placed(report, principal)
            tenant = _tenant_of(report)
            if is_site or principal.role == "job":
                report = self._separate_tenant(report, tenant, tally.now)
            else:  # its token may do everything, so its report is trusted
                self._names.setdefault(
                    report.identity.job, _Name(tenant, tally.now, report.identity.job)
                ).used_at = tally.now
            launch = (report.identity.job, report.identity.launch)
            if launch not in arriving and not self._registry.knows(report):
                if problem := self._exceeded_limit(tenant, [*arriving.values(), (tenant, report.identity.world_size)]):
                    if not is_site:
                        raise Refusal(429, problem)
                    # Only this job is dropped. The node's other jobs stay monitored.
                    tally.spots = list(dict.fromkeys([*tally.spots, f"a job is not monitored: {problem}"]))
                    continue
                arriving[launch] = (tenant, report.identity.world_size)
            admitted.append(scrubbed_report(report))
        return admitted

    def _admit_steady(self, ranks: SteadyRanks, tally: _BatchTally) -> _AdmittedRanks | None:
        """Check and rewrite the fixed parts of steady ranks. Their moving parts name no job, rank or node."""
        try:
            reports, size = fixed_reports(ranks.fixed, BATCH_LIMIT_BYTES)
        except ValueError as error:
            raise Refusal(400, f"malformed batch (its steady ranks cannot be read): {error}"[:500]) from None
        if len({(item.identity.job, item.identity.launch, _tenant_of(item)) for item in reports}) > 1:
            raise Refusal(400, "malformed batch: steady ranks that are sent together must be of one job")
        tally.count(len(reports), size)
        reports = self._admit_reports(reports, tally)
        if not reports:
            return None
        name, rings = self._names[reports[0].identity.job], [report.ring for report in reports]
        return _AdmittedRanks(tally.sender, ranks.fixed, packed_fixed(reports), reports[0], name, rings, size)

    def _still_admitted(
        self, ranks: SteadyRanks, known: list[_AdmittedRanks], tally: _BatchTally
    ) -> _AdmittedRanks | None:
        """Return what these ranks became in the last batch, if they are the same and their job is still known."""
        for item in known:
            is_known = self._names.get(item.first.identity.job) is item.name and self._registry.knows(item.first)
            if is_known and item.sent == ranks.fixed and item.sender == tally.sender:
                item.name.used_at = tally.now
                tally.count(len(item.rings), item.size)
                return item
        return None

    def _placed(self, report: RankReport, principal: Principal) -> RankReport:
        """Return the report with the token's user or namespace, or its node, so that it gets no other evicted."""
        identity = report.identity
        if principal.role != "job":
            return _on_own_node(report, principal)
        user, namespace = ("", principal.name) if principal.is_pod or self._names_namespaces else (principal.name, "")
        labels = identity.labels | {"user": user, "namespace": namespace}
        seat = replace(identity.seat or SchedulerIdentity(), user=user, namespace=namespace)
        identity = replace(identity, seat=seat, labels={name: value for name, value in labels.items() if value})
        return replace(report, identity=identity)

    def _separate_tenant(self, report: RankReport, tenant: Tenant, now: float) -> RankReport:
        """Return the report with a job name and a ring that no other tenant has.

        A job can give itself any name. If another tenant's job has that name, the owner is appended to it.
        """
        job = report.identity.job
        if (shown := self._shown.get((tenant, job))) is None:
            owner, tag = (tenant[1] or tenant[0])[:32], _tag(*tenant, job)
            choices = (job, f"{job[:200]} ({owner})", f"{job[:200]} ({owner} {tag})")
            free = (name for name in choices if name not in self._names or self._names[name].tenant == tenant)
            shown = self._shown[tenant, job] = next(free, f"{job[:160]} ({owner} {tag} {now})")
        (self._names.get(shown) or self._names.setdefault(shown, _Name(tenant, now, job))).used_at = now
        return _renamed(report, tenant, shown)

    def _exceeded_limit(self, tenant: Tenant, arriving: list[tuple[Tenant, int]]) -> str | None:
        """Return the limit that the `arriving` jobs would exceed, or None. Each is a tenant and a number of ranks."""
        attempts, limits = self._registry.all_attempts, self._limits
        if attempts is not self._counted:
            self._counted, self._sizes = attempts, defaultdict(list)
            for attempt in attempts:
                if name := self._names.get(attempt.job.name):
                    self._sizes[name.tenant].append(attempt.job.world_size)
        own = [size for other, size in arriving if other == tenant] + self._sizes[tenant]
        if len(attempts) + len(arriving) > limits.jobs:
            return f"too many jobs: limits.jobs is {limits.jobs:,}"
        if len(own) > limits.jobs_per_user:
            return f"too many jobs of one user: limits.jobs_per_user is {limits.jobs_per_user:,}"
        if sum(own) > limits.ranks_per_user:
            return f"too many ranks of one user: limits.ranks_per_user is {limits.ranks_per_user:,}"
        return None

    def _count_exporter(self, exporter: str, principal: Principal) -> None:
        if exporter not in self._principals:
            if self._counts[principal] >= (most := self._limits.exporters_per_token):
                raise Refusal(429, f"too many exporters with one token: limits.exporters_per_token is {most:,}")
            self._principals[exporter] = principal
            self._counts[principal] += 1

    def _prune(self, now: float) -> None:
        """Forget unused names and exporters.

        An ended job's name is kept a while, since the job or its incident may recur.
        """
        self._pruned_at = now
        self._names = {name: item for name, item in self._names.items() if now - item.used_at < _NAME_SECONDS}
        self._shown = {key: name for key, name in self._shown.items() if name in self._names}
        self._principals = {
            name: principal for name, principal in self._principals.items() if name in self._registry.exporters
        }
        self._counts = Counter(self._principals.values())
        self._steady = {name: known for name, known in self._steady.items() if name in self._principals}


def as_node(batch: Batch, principal: Principal) -> Batch:
    """Return the batch with its devices as those of a site's exporter, if it is from the token's node."""
    if (batch.exporter, batch.node) != (principal.name, principal.name):
        advice = (
            "`stallwatch run` needs a job's token" if batch.exporter.startswith("run-") else "check STALLWATCH_NODE"
        )
        raise Refusal(403, f"this is the token of node {principal.name}, and the batch is from {batch.node}; {advice}")
    devices = batch.devices
    if devices and devices.is_site and not devices.from_files:
        return batch
    return replace(batch, devices=replace(devices or Devices(), is_site=True, from_files=False))


def granted(report: RankReport, principal: Principal, grants: Sequence[Grant]) -> RankReport | None:
    """Return a report of a site's exporter as the leader would admit it, or None if none of `grants` is its launch."""
    tenant, launch = _tenant_of(report), (report.identity.job, report.identity.launch)
    name = next((item.name for item in grants if (item.given, item.launch) == launch and item.tenant == tenant), None)
    return None if name is None else scrubbed_report(_renamed(_on_own_node(report, principal), tenant, name))


def admitted_ring(report: RankReport) -> str:
    """Return the name that the ring of a site exporter's report has once it is admitted."""
    return _ring_of(report, _tenant_of(report))


def _ring_of(report: RankReport, tenant: Tenant) -> str:
    return f"{report.ring[:200]}@{_tag(*tenant)}"


def _on_own_node(report: RankReport, principal: Principal) -> RankReport:
    if principal.role == "node" and report.identity.node != principal.name:
        return replace(report, identity=replace(report.identity, node=principal.name))
    return report


def _renamed(report: RankReport, tenant: Tenant, name: str) -> RankReport:
    identity = report.identity if name == report.identity.job else replace(report.identity, job=name)
    return replace(report, ring=_ring_of(report, tenant), identity=identity)


def _as_job(batch: Batch, principal: Principal) -> Batch:
    """Return the batch under the token's own name for its exporter, and without device readings."""
    if not batch.exporter.startswith("run-"):
        raise Refusal(403, "a job's token is for `stallwatch run`; a site's exporter needs its node's token")
    return replace(batch, exporter=exporter_of(principal, batch.exporter), devices=None)


def _tenant_of(report: RankReport) -> Tenant:
    return report.identity.labels.get("user", ""), report.identity.labels.get("namespace", "")


@lru_cache(maxsize=4096)
def _tag(*parts: str) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]

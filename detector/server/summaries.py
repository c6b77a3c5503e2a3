"""Takes the summaries of all shares into the leader, and notices when a share is missing."""

import logging
from collections import Counter
from collections.abc import Callable

from msgspec import msgpack

from stallwatch.protocol.batch import Batch
from stallwatch.protocol.replies import Reply
from stallwatch.text import format

from ..evidence.charts.traces import Trace
from ..pipeline import Pipeline
from ..shares.messages import NodeRoute, RefusedBatch, Summary, SummaryReply, WholeBatch
from ..state.budget import MISSING_SECONDS
from .auth.admission import Admission, Refusal, for_sender
from .owners.intake import OwnerIntake
from .owners.ownership import KEPT_JOBS

_FORGET_SECONDS = 10.0  # by then the others have taken its slots

_decode_batch = msgpack.Decoder(Batch).decode

log = logging.getLogger(__name__)

Ingest = Callable[[Batch, float, float, bool], Reply]
"""Takes in a batch, with its delay, the time, and whether its node is summarised from now on."""


class SummaryIntake:
    """The leader's end of the shares. It reads no clock."""

    def __init__(self, pipeline: Pipeline, admission: Admission, ingest: Ingest, kept_jobs: int = KEPT_JOBS) -> None:
        self._pipeline, self._admission, self._ingest = pipeline, admission, ingest
        self.owners = OwnerIntake(pipeline, admission, kept_jobs)
        self._heard_at: dict[str, float] = {}  # by share
        self._began_at: float | None = None
        self.batches: Counter[str] = Counter()  # by the label `result` of the metric

    def take(self, summary: Summary, now: float) -> SummaryReply:
        if not self.shares(now):
            self.owners.wait_anew(now)
        self._heard_at[summary.share] = now
        replies: dict[str, Reply] = {}
        refusals: dict[str, RefusedBatch] = {}
        routes: dict[str, NodeRoute] = {}
        unknown: list[str] = []
        for whole in summary.whole:
            try:
                replies[whole.exporter], route = self._take_whole(whole, now)
                routes |= {whole.exporter: route} if route.owners else {}
            except Refusal as refusal:
                refusals[whole.exporter] = RefusedBatch(refusal.status, str(refusal))
            except Exception:  # one node's odd batch must not cost the others theirs
                log.exception("a batch of %r could not be taken in", whole.exporter)
                refusals[whole.exporter] = RefusedBatch(500, "the leader has failed on this batch; see its log")
        for part in summary.parts:
            try:
                own, missed = self._pipeline.ingest_part(part, now)
            except Exception:  # as whole batches, they fail one by one
                log.exception("a part of a summary of %s could not be taken in", summary.share)
                own, missed = {}, [brief.exporter for brief in part.nodes]
            replies |= own
            unknown += missed
            self.batches["accepted"] += len(part.nodes) - len(missed)
        self.batches.update(accepted=len(summary.whole) - len(refusals), refused=len(refusals) + summary.refused)
        usual = self._pipeline.usual_reply
        replies = {exporter: for_sender(reply) for exporter, reply in replies.items() if reply != usual}
        return SummaryReply(usual, replies, refusals, unknown, self._pipeline.detailed_exporters(), routes)

    def shares(self, now: float) -> int:
        """Return how many detectors send summaries."""
        return sum(now - heard_at <= MISSING_SECONDS for heard_at in self._heard_at.values())

    def check(self, now: float) -> str | None:
        """Tell the pipeline if a detector is missing, and return a line that says so. Call it before each tick."""
        self._began_at = now if self._began_at is None else self._began_at
        self._heard_at = {share: at for share, at in self._heard_at.items() if now - at < _FORGET_SECONDS}
        missing = sorted(share for share, heard_at in self._heard_at.items() if now - heard_at > MISSING_SECONDS)
        if missing or not self._heard_at:
            self._pipeline.note_lost_share(now)
        about_owners = self.owners.check(self.shares(now) > 0, now)
        if not self.shares(now):
            has_waited = now - self._began_at > MISSING_SECONDS
            return (
                "nothing arrives over the bus, so the nodes that report there are not monitored" if has_waited else None
            )
        line = f"the share of detector {format.names(missing)} is not monitored until the others have taken it"
        return "; ".join(filter(None, [line if missing else None, about_owners])) or None

    def _take_whole(self, whole: WholeBatch, now: float) -> tuple[Reply, NodeRoute]:
        sent = _decode_batch(whole.body)
        admitted = self._admission.admit(sent, whole.principal, now)
        batch, owners = self.owners.route(admitted, True, now)
        if whole.readings:
            self._pipeline.recorder.drawer.set_readings(batch.node, Trace.unpacked(whole.readings, now))
        if whole.is_summarised:
            self._admission.forget_steady(whole.exporter)
        # A job that was over a limit is tried again with each whole batch.
        is_all_admitted = (len(admitted.ranks), len(admitted.steady)) == (len(sent.ranks), len(sent.steady))
        route = NodeRoute(owners, is_all_admitted and not (batch.ranks or batch.steady))
        return self._ingest(batch, whole.delay, now, whole.is_summarised), route

"""Gets the stacks or the trace of a running job from its exporters, for the API and for questions in the database."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import msgspec

from stallwatch.errors import NotFoundError, StallwatchError
from stallwatch.protocol.replies import QuestionKind

from ..evidence.inquiries import Inquiry
from ..evidence.live_stacks import group_stacks
from ..evidence.trace.chrome import chrome_trace
from ..evidence.trace.collect import ranks_to_trace, trace_of
from ..pipeline import Pipeline
from ..state.attempt import Attempt
from ..state.rank_view import RankView
from ..state.remote import RemoteAttempt
from ..store import Database
from ..store.questions import QuestionStore, StoredQuestion
from ..store.run_queries import RunQueries, ambiguous

_POLL_SECONDS = 0.05
_STORE_POLL_SECONDS = 0.4
_ANSWER_SECONDS = {"stacks": 1.8, "trace": 5.0}  # that an exporter gets, once it has the question


class _RunNames(NamedTuple):
    """All that a user may call a running job."""

    id: str
    job: str
    name: str


class LiveQueries:
    """Call its methods on the event loop."""

    def __init__(self, pipeline: Pipeline, database: Database) -> None:
        self._pipeline, self._database = pipeline, database
        self._under_way: dict[tuple[Attempt, QuestionKind], asyncio.Task[bytes]] = {}
        self._from_store: dict[str, asyncio.Task[None]] = {}
        self.ask_owner: Callable[[RemoteAttempt, QuestionKind], Awaitable[bytes]] | None = None
        """On a bus, it gets the answer from the detector that has a job."""

    async def answer(self, kind: QuestionKind, wanted: str) -> bytes:
        """Return a job's `JobStacks` or its trace as JSON. Raises NotFoundError if no such job is running."""
        attempt = await self._attempt_called(wanted)
        if (task := self._under_way.get((attempt, kind))) is None:  # many viewers cost the job no more than one
            task = self._under_way[attempt, kind] = asyncio.create_task(self._answer(attempt, kind))
            task.add_done_callback(lambda _: self._under_way.pop((attempt, kind)))
        return await asyncio.shield(task)

    async def answer_store_forever(self) -> None:
        store = QuestionStore(self._database)
        while True:
            await asyncio.sleep(_STORE_POLL_SECONDS)
            self._from_store = {name: task for name, task in self._from_store.items() if not task.done()}
            if own := {names.id for names in self._running().values()}:
                with contextlib.suppress(StallwatchError):  # the writer reports a database that is down
                    for question in await asyncio.to_thread(store.unanswered):
                        if question.run in own and question.id not in self._from_store:
                            self._from_store[question.id] = asyncio.create_task(self._answer_store(store, question))

    async def _answer_store(self, store: QuestionStore, question: StoredQuestion) -> None:
        answer: bytes | StallwatchError
        try:
            answer = await self.answer("trace" if question.kind == "trace" else "stacks", question.run)
        except StallwatchError as error:
            answer = error
        with contextlib.suppress(StallwatchError):
            await asyncio.to_thread(store.answer, question.id, answer)

    def _running(self) -> dict[Attempt, _RunNames]:
        own = self._pipeline.accountant.running().items()
        running = {attempt: _RunNames(state.id, state.job, state.name) for attempt, state in own}
        for attempt in self._pipeline.registry.all_attempts:
            if isinstance(attempt, RemoteAttempt) and attempt.released_at is None and (row := attempt.reported.row).run:
                running[attempt] = _RunNames(row.run, row.job, row.name)
        return running

    def _is_heard(self, attempt: Attempt) -> bool:
        if isinstance(attempt, RemoteAttempt):
            return attempt.outline.status.state != "blind"
        return time.monotonic() - attempt.job.progress.seen_at <= self._pipeline.thresholds.silent_seconds

    async def _answer(self, attempt: Attempt, kind: QuestionKind) -> bytes:
        if isinstance(attempt, RemoteAttempt):
            assert self.ask_owner
            return await self.ask_owner(attempt, kind)
        return await (self._stacks(attempt) if kind == "stacks" else self._trace(attempt))

    async def _attempt_called(self, wanted: str) -> Attempt:
        running = self._running()
        called = [attempt for attempt, names in running.items() if wanted in names]
        alive = [attempt for attempt in called if not attempt.is_over]
        alive = [*filter(self._is_heard, alive)] or alive[-1:]
        if len(alive) > 1:
            raise ambiguous(wanted, [running[attempt].id for attempt in alive])
        if alive:
            return alive[0]
        if called:
            raise NotFoundError(f"job {wanted!r} has just ended")
        await asyncio.to_thread(RunQueries([self._database]).running, wanted)
        raise NotFoundError(f"no exporter reports job {wanted!r} to this detector now")

    async def _stacks(self, attempt: Attempt) -> bytes:
        inquiry = await self._ask(attempt, "stacks", [v for v in attempt.job.ranks.values() if v.gone_at is None])
        return msgspec.json.encode(group_stacks(inquiry, time.monotonic(), self._pipeline.thresholds.silent_seconds))

    async def _trace(self, attempt: Attempt) -> bytes:
        culprits = {rank for item in self._pipeline.tracker.open() if item.attempt is attempt for rank in item.ranks}
        views = ranks_to_trace(attempt.job, culprits)
        trace = trace_of(await self._ask(attempt, "trace", views), views, culprits)
        if not trace.ranks:
            raise NotFoundError(f"no rank of job {attempt.job.name!r} has sent its steps")
        return await asyncio.to_thread(chrome_trace, trace)

    async def _ask(self, attempt: Attempt, kind: QuestionKind, views: list[RankView]) -> Inquiry:
        pipeline, now = self._pipeline, time.monotonic()
        heard = [view for view in views if now - view.seen_at <= pipeline.thresholds.silent_seconds]
        deadline = now + pipeline.budget.batch_seconds + _ANSWER_SECONDS[kind]
        inquiry = pipeline.inquiries.ask(attempt, kind, heard, deadline)
        while not inquiry.is_over(time.monotonic()):
            await asyncio.sleep(_POLL_SECONDS)
        return inquiry

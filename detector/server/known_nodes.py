"""Remembers each node that has reported, so that a dead exporter is not forgotten at a restart."""

import asyncio
import contextlib

from ..remediation.backends import Backend, BackendError
from ..state.exporters import ExporterRegistry
from ..store import NodeStore

_ASK_AGAIN_SECONDS = 10.0
_ASK_ABOUT_UNKNOWN_SECONDS = 600.0
_QUESTIONS_AT_ONCE = 50


class KnownNodes:
    """Keeps the stored list of nodes in step with the exporters and the scheduler.

    A silent node is forgotten only if a person says that it has gone, or a scheduler that once had it drops it.
    """

    def __init__(self, store: NodeStore, exporters: ExporterRegistry, backend: Backend) -> None:
        self._store, self._exporters, self._backend = store, exporters, backend
        self._stored = store.load()
        self._revision: int | None = None
        self._ask_at: dict[str, float] = {}
        exporters.expect_nodes(self._stored)

    async def update(self, log_revision: int, now: float, silent_seconds: float) -> None:
        """Store new nodes, and ask the scheduler about silent or unconfirmed ones. Raises StallwatchError.

        The list is read again when `log_revision` changes, since `stallwatch forget` deletes a row and raises the
        revision.
        """
        if log_revision != self._revision:
            stored = await asyncio.to_thread(self._store.load)
            self._forget_if_silent(self._stored.keys() - stored.keys(), now, silent_seconds)
            self._stored, self._revision = stored, log_revision
        reported_at = self._exporters.site_nodes
        await self._write(
            dict.fromkeys(reported_at.keys() - self._stored.keys(), False), self._stored.keys() - reported_at.keys()
        )
        uncertain = [
            name for name, is_in in self._stored.items() if not is_in or now - reported_at[name] > silent_seconds
        ]
        due = [name for name in uncertain if self._ask_at.get(name, now) <= now]
        due = sorted(due, key=lambda name: self._ask_at.get(name, 0.0))[:_QUESTIONS_AT_ONCE]
        answers = await asyncio.to_thread(self._ask, due) if due else {}
        for name in due:
            is_unknown = name in answers and not (answers[name] or self._stored[name])
            self._ask_at[name] = now + (_ASK_ABOUT_UNKNOWN_SECONDS if is_unknown else _ASK_AGAIN_SECONDS)
        self._forget_if_silent(
            {n for n, known in answers.items() if known is False and self._stored[n]}, now, silent_seconds
        )
        await self._write({name: True for name, known in answers.items() if known and not self._stored[name]}, set())

    def _ask(self, names: list[str]) -> dict[str, bool | None]:
        answers = {}
        with contextlib.suppress(BackendError):  # a scheduler that is down has not said that a node has gone
            for name in names:
                answers[name] = self._backend.knows(name)
        return answers

    def _forget_if_silent(self, names: set[str], now: float, silent_seconds: float) -> None:
        reported_at = self._exporters.site_nodes if names else {}
        for name in names:
            if now - reported_at.get(name, now) > silent_seconds:
                self._exporters.forget_node(name)

    async def _write(self, changed: dict[str, bool], gone: set[str]) -> None:
        if changed or gone:
            await asyncio.to_thread(self._store.write, changed, gone)
            self._stored = {name: is_in for name, is_in in (self._stored | changed).items() if name not in gone}
            self._ask_at = {name: at for name, at in self._ask_at.items() if name not in gone}

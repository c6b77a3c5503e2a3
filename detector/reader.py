"""A detector that judges nothing: it serves a state directory to `top` and the explorer."""

import asyncio
import os
import time

from starlette.applications import Starlette

from stallwatch import wording
from stallwatch.audit import AuditEntry, Command, Receipt
from stallwatch.errors import StallwatchError
from stallwatch.exhibit import Exhibit
from stallwatch.incident import Incident
from stallwatch.overview import NodeRow, Overview
from stallwatch.settings import Settings, load_settings
from stallwatch.supervision import VIEWER_VARIABLE, Supervisor

from .operator_token import operator_token
from .people_api import Access, people_routes
from .remediation.operators import Refused
from .remediation.presentation import notices
from .serving import ERROR_HANDLERS, serve
from .source import StateDirectory
from .store import bulletins

_STALE_SECONDS = 15.0
_WORST_FIRST = ("evicted", "faulty", "blind", "ok")


class Reader:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    async def incidents(self, id_prefix: str) -> list[Incident]:
        return await asyncio.to_thread(lambda: self._source().find(id_prefix))

    async def audit(self, after: int) -> list[AuditEntry]:
        return await asyncio.to_thread(lambda: self._source().audit(after))

    async def exhibit(self, incident_id: str) -> Exhibit:
        return await asyncio.to_thread(lambda: self._source().exhibit(incident_id))

    async def evidence(self, incident_id: str) -> bytes:
        return await asyncio.to_thread(lambda: self._source().evidence(incident_id))

    async def command(self, command: Command) -> Receipt:
        return await asyncio.to_thread(self._carry_out, command)

    async def overview(self) -> Overview:
        return await asyncio.to_thread(self._overview)

    def _source(self) -> StateDirectory:
        """Opened anew each time, since the database may appear later."""
        return StateDirectory(self._settings)

    def _carry_out(self, command: Command) -> Receipt:
        source = self._source()
        try:
            receipt = source.command(command)
        except StallwatchError as error:
            raise Refused(str(error)) from None
        source.stand_in_for_detector()
        return receipt

    def _overview(self) -> Overview:
        source, spots, fresh = self._source(), [], []
        for item in bulletins.read_all(self._settings.state_directory):
            who = "the site's detector" if item.owner == "site" else f"the detector of {item.owner}"
            if item.overview is None:
                spots.append(f"the news of {who} cannot be read")
            elif item.age > _STALE_SECONDS:
                jobs = wording.names([row.job for row in item.overview.jobs])
                silence = f"{who} has been silent for {wording.duration(item.age)}"
                # A `run` with no job to watch does not wait for its detector to tidy up.
                spots += [f"{silence}; it watched {jobs}"] if jobs else [silence] * (item.owner == "site")
            else:
                fresh.append(item.overview)
        if not fresh:
            spots.append(f"no detector is running on {source.url}, so nothing is watched now")
        ledger = source.ledger()
        rows = [row for overview in fresh for row in overview.nodes if row.state != "evicted"]
        rows += [NodeRow(name, "evicted") for name in ledger.nodes_out]
        nodes = {row.node: row for row in sorted(rows, key=lambda row: -_WORST_FIRST.index(row.state))}
        return Overview(
            [row for overview in fresh for row in overview.jobs],
            [nodes[name] for name in sorted(nodes)],
            source.still_open(ledger),
            list(dict.fromkeys([*spots, *(spot for overview in fresh for spot in overview.blind_spots)])),
            notices(ledger, time.time()),
        )


def reader() -> None:
    settings, supervisor = load_settings(), Supervisor.of_this_process()
    if supervisor is None:
        raise StallwatchError("this command is started by `explorer` and `top`")
    access = Access(os.environ[VIEWER_VARIABLE], lambda: operator_token(settings), only_operators_act=True)
    app = Starlette(routes=people_routes(Reader(settings), access), exception_handlers=ERROR_HANDLERS)
    serve(app, supervisor.listener(), supervisor)

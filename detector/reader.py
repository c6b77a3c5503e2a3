"""A detector that judges nothing: it serves a database, with all its partitions, to `top` and the explorer."""

import asyncio
import os
import time

from msgspec.structs import replace

from stallwatch import wording
from stallwatch.audit import AuditEntry, Command, Receipt
from stallwatch.errors import StallwatchError
from stallwatch.exhibit import Exhibit
from stallwatch.incident import Incident
from stallwatch.overview import NodeRow, Overview
from stallwatch.settings import Settings, load_settings
from stallwatch.supervision import VIEWER_VARIABLE, Supervisor

from .access.gate import Gate
from .access.root import root_token
from .api.people import people_endpoints
from .api.server import serve
from .remediation.operators import Refused
from .remediation.presentation import notices
from .source import StoreSource, partitions
from .store import NO_EVIDENCE, bulletins

_STALE_SECONDS = 15.0
_WORST_FIRST = ("evicted", "faulty", "blind", "ok")


class Reader:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    async def incidents(self, id_prefix: str) -> list[Incident]:
        return await asyncio.to_thread(self._incidents, id_prefix)

    async def audit(self, after: int) -> list[AuditEntry]:
        """Each partition numbers its own, so this is of the one in the settings."""
        return await asyncio.to_thread(lambda: StoreSource(self._settings).audit(after))

    async def exhibit(self, incident_id: str) -> Exhibit:
        found = await asyncio.to_thread(lambda: [item.exhibit(incident_id) for item in self._sources().values()])
        return next((item for item in found if item != Exhibit()), Exhibit())

    async def evidence(self, incident_id: str) -> bytes:
        found = await asyncio.to_thread(lambda: [item.evidence(incident_id) for item in self._sources().values()])
        return next((item for item in found if item != NO_EVIDENCE), NO_EVIDENCE)

    async def command(self, command: Command) -> Receipt:
        return await asyncio.to_thread(self._carry_out, command)

    async def overview(self) -> Overview:
        return await asyncio.to_thread(self._overview)

    def _sources(self) -> dict[str, StoreSource]:
        """Opened anew each time, since a database or a partition may appear later."""
        names = partitions(self._settings) or [self._settings.partition]
        return {name: StoreSource(self._settings.model_copy(update={"partition": name})) for name in names}

    def _incidents(self, id_prefix: str) -> list[Incident]:
        sources = self._sources()
        found = [
            replace(item, labels=item.labels | {"partition": name}) if len(sources) > 1 else item
            for name, source in sources.items()
            for item in source.find(id_prefix)
        ]
        return sorted(found, key=lambda incident: incident.opened_at, reverse=True)

    def _carry_out(self, command: Command) -> Receipt:
        sources, subject = list(self._sources().values()), command.subject
        if len(sources) > 1:
            sources = [
                item for item in sources if subject and (subject in item.ledger().nodes_out or item.find(subject))
            ]
        if len(sources) != 1:
            raise Refused(f"no single partition knows {subject!r}; give the command to its detector")
        try:
            receipt = sources[0].command(command)
        except StallwatchError as error:
            raise Refused(str(error)) from None
        sources[0].stand_in_for_detector()
        return receipt

    def _overview(self) -> Overview:
        sources = self._sources()
        parts = {f"{name}: " * (len(sources) > 1): _overview_of(source) for name, source in sources.items()}
        rows = sorted(
            (row for part in parts.values() for row in part.nodes), key=lambda r: -_WORST_FIRST.index(r.state)
        )
        nodes = {row.node: row for row in rows}
        return Overview(
            [row for part in parts.values() for row in part.jobs],
            [nodes[name] for name in sorted(nodes)],
            [incident for part in parts.values() for incident in part.incidents],
            [title + spot for title, part in parts.items() for spot in part.blind_spots],
            [title + notice for title, part in parts.items() for notice in part.notices],
        )


def _overview_of(source: StoreSource) -> Overview:
    spots, fresh = [], []
    for item in bulletins.read_all(source.database) if source.database else ():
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
    return Overview(
        [row for overview in fresh for row in overview.jobs],
        [*rows, *(NodeRow(name, "evicted") for name in ledger.nodes_out)],
        source.still_open(ledger),
        list(dict.fromkeys([*spots, *(spot for overview in fresh for spot in overview.blind_spots)])),
        notices(ledger, time.time()),
    )


def reader() -> None:
    settings, supervisor = load_settings(), Supervisor.of_this_process()
    if supervisor is None:
        raise StallwatchError("this command is started by `explorer` and `top`")
    if not os.environ.get("STALLWATCH_DATABASE"):  # the dashboard has chosen
        settings = settings.on_state_directory()
    gate, records = Gate(settings, lambda: root_token(settings), True, os.environ[VIEWER_VARIABLE]), Reader(settings)
    serve(people_endpoints(lambda: records, gate), gate, supervisor.listener(), supervisor)

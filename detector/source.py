"""Where a command reads and writes: a detector's API, or a state directory."""

import time
from pathlib import Path

from stallwatch.audit import AuditEntry, Command, Receipt
from stallwatch.client import DetectorClient
from stallwatch.errors import StallwatchError
from stallwatch.exhibit import Exhibit
from stallwatch.incident import Incident, Status
from stallwatch.settings import Settings, load_settings

from .remediation.ledger import Ledger
from .remediation.operators import carry_out
from .remediation.presentation import ALARM_SECONDS, notices, presented
from .remediation.remediator import Remediator
from .store import FILE_NAME, NO_EVIDENCE, Database, EvidenceStore, ExhibitStore, IncidentStore, LedgerStore, presence


class StateDirectory:
    """Answers as `DetectorClient` does. A detector that runs on the directory reads the commands from the database."""

    def __init__(self, settings: Settings) -> None:
        self.url = str(settings.state_directory)
        self._settings = settings
        if settings.state_dir and not settings.state_directory.is_dir():
            raise StallwatchError(f"{self.url} is not a directory")
        self._database = Database(settings.state_directory) if (settings.state_directory / FILE_NAME).exists() else None

    @property
    def is_empty(self) -> bool:
        return self._database is None

    def find(self, id_prefix: str) -> list[Incident]:
        stored = IncidentStore(self._database).newest_first(id_prefix) if self._database else []
        return presented(stored, self.ledger(), time.time(), None, id_prefix)

    def still_open(self, ledger: Ledger) -> list[Incident]:
        now = time.time()
        stored = (
            IncidentStore(self._database).still_open(ledger.alarming(now - ALARM_SECONDS)) if self._database else []
        )
        return [item for item in presented((item.incident for item in stored), ledger, now) if item.status == "open"]

    def exhibit(self, incident_id: str) -> Exhibit:
        return ExhibitStore(self._database).load(incident_id) if self._database else Exhibit()

    def evidence(self, incident_id: str) -> bytes:
        return EvidenceStore(self._database).load(incident_id) if self._database else NO_EVIDENCE

    def ledger(self) -> Ledger:
        return LedgerStore(self._database).load() if self._database else Ledger()

    def status(self) -> Status:
        return Status([], [], notices(self.ledger(), time.time()))

    def audit(self, after: int = 0) -> list[AuditEntry]:
        return LedgerStore(self._database).audit(after) if self._database else []

    def command(self, command: Command) -> Receipt:
        if command.verb in ("approve", "evict") and not presence.has_detector(self._settings.state_directory):
            raise StallwatchError(f"no detector is running on {self.url}; start one, or give --detector URL")
        self._database = self._database or Database(self._settings.state_directory)
        incidents = self.find(command.subject) if command.verb in ("approve", "dismiss") else []
        return carry_out(command, incidents, LedgerStore(self._database), self._settings)

    def stand_in_for_detector(self) -> None:
        """A node can be released after the detector that took it out has gone, as one of `run` does."""
        if self._database and not presence.has_detector(self._settings.state_directory):
            store = LedgerStore(self._database)
            for backend in {work.backend for work in store.load().interventions if work.releasing}:
                Remediator(self._settings.model_copy(update={"backend": backend}), store).release_all()


Source = DetectorClient | StateDirectory


def open_source(state_dir: Path | None, detector: str | None) -> Source:
    if state_dir and detector:
        raise StallwatchError("give --state-dir or --detector, not both")
    settings = load_settings(state_dir=state_dir, detector=detector)
    if settings.detector and not state_dir:
        return DetectorClient(settings.detector, settings, timeout_seconds=15)
    return StateDirectory(settings)


def the_one(found: list[Incident], id_prefix: str, source: Source) -> Incident:
    if len(found) != 1:
        problem = f"matches {len(found)} incidents; give more of it" if found else "matches no incident"
        raise StallwatchError(f"{id_prefix!r} {problem} in {source.url}")
    return found[0]

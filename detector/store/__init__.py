"""Incidents, their exhibits, actions, the outbox and the audit log, in SQLite."""

from .database import FILE_NAME, Database
from .exhibits import ExhibitStore
from .incidents import IncidentStore, StoredIncident
from .ledger import LedgerStore
from .outbox import OutboxStore

__all__ = ["FILE_NAME", "Database", "ExhibitStore", "IncidentStore", "LedgerStore", "OutboxStore", "StoredIncident"]

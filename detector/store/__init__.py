"""Incidents, actions and the audit log, in SQLite."""

from .database import FILE_NAME, Database
from .incidents import IncidentStore, StoredIncident
from .ledger import LedgerStore

__all__ = ["FILE_NAME", "Database", "IncidentStore", "LedgerStore", "StoredIncident"]

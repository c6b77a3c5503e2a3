"""Incidents in SQLite."""

from .incidents import IncidentStore, StoredIncident

__all__ = ["IncidentStore", "StoredIncident"]

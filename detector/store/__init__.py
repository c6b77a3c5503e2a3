"""Incidents in SQLite."""

from .incidents import FILE_NAME, IncidentStore, StoredIncident

__all__ = ["FILE_NAME", "IncidentStore", "StoredIncident"]

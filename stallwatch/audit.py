"""An operator's command, and the audit log's record of it and of every step that follows."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

from stallwatch.fields import Name, Text

Verb = Literal["approve", "dismiss", "evict", "release", "pause", "resume"]


class Command(Struct, frozen=True, forbid_unknown_fields=True):
    verb: Verb
    actor: Name
    subject: Text = ""  # an incident's id or a node
    reason: Text = ""


class Receipt(Struct, frozen=True):
    after: int  # the command's entries, and all that follows from them, have higher numbers
    entries: int
    awaited: list[str]  # the actions that a detector has yet to answer


class AuditEntry(Struct, frozen=True):
    at: datetime
    actor: str
    event: str
    text: str
    action: str | None = None
    nodes: list[str] = []
    incident: str | None = None
    verdict: str | None = None
    evidence: list[str] = []
    number: int = 0

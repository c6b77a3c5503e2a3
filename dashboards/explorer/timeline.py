"""What happened in an incident, in order."""

from datetime import datetime

from stallwatch.incident import Incident


def timeline(incident: Incident) -> list[tuple[datetime, str]]:
    opened = incident.opened_at.replace(microsecond=0)  # an action's time is in whole seconds
    events = [(opened, "The incident opened.")]
    for line in incident.remediation:
        stamp, _, text = line.partition(" ")
        events.append((max(datetime.fromisoformat(stamp.replace("Z", "+00:00")), opened), text))
    events += [(incident.resolved_at, "The incident was resolved.")] if incident.resolved_at else []
    return sorted(events, key=lambda event: event[0])

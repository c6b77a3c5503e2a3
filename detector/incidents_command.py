"""`stallwatch incidents`"""

import shutil
import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from stallwatch import wording
from stallwatch.client import DetectorClient
from stallwatch.errors import StallwatchError
from stallwatch.incident import Incident, report_json
from stallwatch.settings import Settings, load_settings
from stallwatch.terminal import printable, say, wants_colour

from .store import FILE_NAME, IncidentStore


def incidents(
    id: str = "",
    /,
    *,
    json: Annotated[bool, Parameter(negative=())] = False,
    state_dir: Path | None = None,
    detector: str | None = None,
) -> None:
    """List incidents, newest first, or show one verdict in full.

    Parameters
    ----------
    id
        An incident's id, or the start of one.
    json
        Print JSON.
    state_dir
        Read this state directory. Default: ~/.local/state/stallwatch.
    detector
        Ask the detector at this URL, which also tells what it cannot see.
    """
    if state_dir and detector:
        raise StallwatchError("give --state-dir or --detector, not both")
    settings = load_settings(state_dir=state_dir, detector=detector)
    blind_spots = []
    if settings.detector and not state_dir:
        client = DetectorClient(settings.detector, settings)
        found, blind_spots, source = client.find(id), client.status().blind_spots, client.url
    else:
        source = str(settings.state_directory)
        found = _stored(settings, id)
    if id and len(found) != 1:
        problem = f"matches {len(found)} incidents; give more of it" if found else "matches no incident"
        raise StallwatchError(f"{id!r} {problem} in {source}")
    if json:
        sys.stdout.buffer.write(report_json(found))
    elif id:
        print(wording.verdict(found[0], shutil.get_terminal_size((120, 0)).columns, wants_colour(sys.stdout.fileno())))
    else:
        print(_table(found) if found else f"No incidents in {printable(source)}.")
    sys.stdout.flush()
    for spot in blind_spots:
        say(f"blind: {spot}")


def _stored(settings: Settings, id_prefix: str) -> list[Incident]:
    directory = settings.state_directory
    if (directory / FILE_NAME).exists():
        return IncidentStore(directory).newest_first(id_prefix)
    if settings.state_dir and not directory.is_dir():
        raise StallwatchError(f"{directory} is not a directory")
    say(f"{directory} holds no {FILE_NAME}: no job has been watched with this state directory")
    return []


def _table(found: list[Incident]) -> str:
    rows = [("ID", "OPENED", "STATUS", "SEVERITY", "SUMMARY")]
    for item in found:
        opened = item.opened_at.astimezone().strftime("%Y-%m-%d %H:%M:%S")
        rows.append((item.id, opened, item.status, item.severity, printable(item.summary)))
    return "\n".join("{:<8}  {:<19}  {:<8}  {:<8}  {}".format(*row) for row in rows)

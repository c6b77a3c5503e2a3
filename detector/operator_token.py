"""The token that lets a person act from the explorer."""

import contextlib
import os
import secrets

from stallwatch.settings import Settings

FILE_NAME = "operator.token"


def operator_token(settings: Settings) -> tuple[str | None, str]:
    """The token, and where a person finds it. Without a token in the settings it is a file that only we can read."""
    if settings.token:
        return settings.token.get_secret_value(), "It is the detector's STALLWATCH_TOKEN."
    path = settings.state_directory / FILE_NAME
    with contextlib.suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        file.write(secrets.token_urlsafe(24) + "\n")
    try:
        return path.read_text().strip() or None, f"It is in the file {path}."
    except (OSError, UnicodeError):
        return None, f"There is none, since {path} cannot be made or read."

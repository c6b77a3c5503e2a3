"""The addresses in the setting `bus`."""

from typing import NamedTuple
from urllib.parse import unquote, urlsplit

_DEFAULT_PORT = 4222


class BusAddress(NamedTuple):
    """One NATS server, and the login for it."""

    is_tls: bool
    host: str
    port: int
    user: str | None
    password: str | None
    token: str | None

    @property
    def title(self) -> str:
        """The URL without its login."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'tls' if self.is_tls else 'nats'}://{host}:{self.port}"


def addresses_of(urls: str) -> list[BusAddress]:
    """Return the servers in a list of URLs with commas. Raises ValueError, which quotes nothing of them."""
    try:
        return [_address(url.strip()) for url in urls.split(",")]
    except ValueError:
        raise ValueError(
            "give a URL such as nats://HOST:4222, or tls://USER:PASSWORD@HOST:4222; "
            "in a password, write , / # ? as %2C %2F %23 %3F"
        ) from None


def _address(url: str) -> BusAddress:
    parts = urlsplit(url)
    if (
        parts.scheme not in ("nats", "tls")
        or not parts.hostname
        or parts.path.strip("/")
        or parts.query
        or parts.fragment
    ):
        raise ValueError
    name, password = (text and unquote(text) for text in (parts.username, parts.password))
    login = (name, password, None) if password is not None else (None, None, name)
    return BusAddress(parts.scheme == "tls", parts.hostname, parts.port or _DEFAULT_PORT, *login)

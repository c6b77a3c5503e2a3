"""Listening sockets, their addresses, and the checks that a server makes before it listens."""

import contextlib
import ipaddress
import resource
import socket
import ssl

from stallwatch.config.settings import Settings
from stallwatch.errors import StallwatchError
from stallwatch.text.terminal import say


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def needs_no_proxy(host: str) -> bool:
    """Return whether to bypass HTTP_PROXY. A host given by IP address, even a public one, is inside the cluster."""
    try:
        return ipaddress.ip_address(host) is not None
    except ValueError:
        return host == "localhost"


def host_of(address: str) -> str:
    """Return the host of `HOST:PORT`, or loopback if it has none. Raises StallwatchError for a bad port."""
    host, _, port = address.rpartition(":")
    if not port.isdecimal() or int(port) > 65535:
        raise StallwatchError(f"cannot listen on {address!r}: give HOST:PORT, such as 127.0.0.1:8747")
    return host.strip("[]") or "127.0.0.1"


def listen_on(address: str) -> socket.socket:
    """Return a socket that listens on `HOST:PORT`. Port 0 picks a free one. Raises StallwatchError."""
    host, port = host_of(address), address.rpartition(":")[2]
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, int(port)), family=family, backlog=4096)
    except (OSError, UnicodeError, TypeError) as error:
        raise StallwatchError(f"cannot listen on {address}: {error}") from error


def raise_open_file_limit() -> None:
    """Raise the limit of open files to the most allowed.

    A detector keeps a connection for each exporter, and an exporter two descriptors for each rank.
    """
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


def url_of(listener: socket.socket, has_tls: bool = False) -> str:
    host, port = listener.getsockname()[:2]
    return f"{'https' if has_tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


def check_exposure(server: str, host: str, settings: Settings, strangers_can: str) -> None:
    """Raise StallwatchError if a server would listen beyond loopback without a token, and warn of lesser risks.

    `strangers_can` completes the sentence "anyone who can reach this address can ...".
    """
    if settings.allow_anonymous:
        say(f"warning: anyone who can reach this address can {strangers_can}")
    elif is_loopback(host):
        return
    elif settings.read_token() is None:
        raise StallwatchError(
            f"the {server} does not listen on {host} without a token: set STALLWATCH_TOKEN, "
            f"or give --allow-anonymous to let anyone who can reach it {strangers_can}"
        )
    elif settings.tls_cert is None:
        say("warning: without --tls-cert, tokens cross the network unencrypted")


def check_certificate(settings: Settings) -> bool:
    """Return whether TLS is on. Raises StallwatchError if the certificate or the key is unusable."""
    if settings.tls_cert is None and settings.tls_key is None:
        return False
    if settings.tls_cert is None or settings.tls_key is None:
        raise StallwatchError("TLS needs both --tls-cert and --tls-key")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    except OSError as error:
        is_content = isinstance(error, ssl.SSLError)
        problem = "they must be PEM, belong together and have no passphrase" if is_content else error.strerror
        raise StallwatchError(f"cannot use {settings.tls_cert} and {settings.tls_key} for TLS: {problem}") from None
    return True


def trusted_certificates(settings: Settings) -> ssl.SSLContext:
    """Return a client's context that trusts `tls_ca`, or else the public authorities. Raises StallwatchError."""
    try:
        return ssl.create_default_context(cafile=settings.tls_ca)
    except OSError as error:
        problem = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise StallwatchError(f"cannot use tls_ca {settings.tls_ca}: {problem}") from None

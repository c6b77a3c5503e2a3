"""Listening addresses."""

import ipaddress
import socket

from stallwatch.errors import StallwatchError


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_private(host: str) -> bool:
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return host == "localhost"


def host_of(address: str) -> str:
    """Of `HOST:PORT`. With no host it is loopback."""
    host, _, port = address.rpartition(":")
    if not port.isdecimal() or int(port) > 65535:
        raise StallwatchError(f"cannot listen on {address!r}: give HOST:PORT, such as 127.0.0.1:8747")
    return host.strip("[]") or "127.0.0.1"


def listen_on(address: str) -> socket.socket:
    """Port 0 takes a free one."""
    host, port = host_of(address), address.rpartition(":")[2]
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, int(port)), family=family, backlog=4096)
    except (OSError, UnicodeError, TypeError) as error:
        raise StallwatchError(f"cannot listen on {address}: {error}") from error


def url_of(listener: socket.socket, has_tls: bool = False) -> str:
    host, port = listener.getsockname()[:2]
    return f"{'https' if has_tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"

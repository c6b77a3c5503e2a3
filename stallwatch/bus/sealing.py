"""Compresses and encrypts the messages on the bus, with a key that is derived from the sender's token.

A detector can make any node's token from its own. So a message names its sender and holds no token, and whoever else
has access to NATS can neither read it nor send one under another's name.
"""

import hashlib
import hmac
import os

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from stallwatch.process.compression import zstd
from stallwatch.protocol import tokens

ROOT_SENDER = "root"

_SALT_BYTES = 16
_NONCE = bytes(12)  # each key is used once


class TooLargeError(ValueError):
    """A message is over its limit once decompressed."""


def sender_of(token: str | None) -> str:
    """Return what tells a detector which token a message is sealed with.

    Only Kubernetes can check a pod's token, so that one is sent as it is.
    """
    if not token:
        return ""
    if tokens.is_minted(token):
        return token.rpartition(".")[0]
    return token if tokens.is_of_pod(token) else ROOT_SENDER


def sealed(body: bytes, token: str | None, purpose: str) -> bytes:
    """Return the sealed body. It can be opened only with the same token and `purpose`."""
    salt = os.urandom(_SALT_BYTES)
    return salt + _cipher(token, salt).encrypt(_NONCE, zstd.compress(body, 1), purpose.encode())


def opened(message: bytes, token: str | None, purpose: str, limit_bytes: int) -> bytes | None:
    """Return the body, or None if it was not sealed with this token and `purpose`. Raises TooLargeError."""
    try:
        compressed = _cipher(token, message[:_SALT_BYTES]).decrypt(_NONCE, message[_SALT_BYTES:], purpose.encode())
        body: bytes = zstd.ZstdDecompressor().decompress(compressed, limit_bytes + 1)
    except (InvalidTag, zstd.ZstdError):
        return None
    if len(body) > limit_bytes:
        raise TooLargeError
    return body


def _cipher(token: str | None, salt: bytes) -> AESGCM:
    # A fleet sends too many messages for random nonces under one key.
    return AESGCM(hmac.digest((token or "").encode(errors="replace"), b"stallwatch bus " + salt, hashlib.sha256))

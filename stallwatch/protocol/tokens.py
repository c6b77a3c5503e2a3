"""Access tokens, which carry a role and a name. They are signed with the root token, so nothing stores them."""

import base64
import hashlib
import hmac
import re
from dataclasses import dataclass
from typing import Final, Literal, cast

TokenRole = Literal["node", "job", "viewer", "operator"]
Role = Literal[TokenRole, "root", "anonymous"]

_MINTED: Final = re.compile(r"sw1\.(node|job|viewer|operator)\.([\w-]{1,700})\.[\w-]{43}", re.ASCII)


@dataclass(frozen=True)
class Principal:
    """Who a request comes from."""

    role: Role
    name: str = ""
    is_pod: bool = False  # Kubernetes authenticated it; for the role `job`, `name` is then its namespace


def mint(root: str, role: TokenRole, name: str) -> str:
    """Return a token for this role and name, signed with the root token."""
    return _signed(root, f"sw1.{role}.{_encoded(name.encode())}")


def is_minted(token: str) -> bool:
    """Return whether the token has the form that `mint` makes. Its signature is not checked."""
    return _MINTED.fullmatch(token) is not None


def is_of_pod(token: str) -> bool:
    """Return whether the token has the form of those that Kubernetes gives to pods, which are JWTs."""
    return token.count(".") == 2 and token.startswith("eyJ")


def completed(claim: str, root: str) -> str | None:
    """Return the token that begins with `claim`, which is all of one but its signature, or None if there is none."""
    token = _signed(root, claim) if claim.isascii() else ""
    try:
        return token if claimed_principal(token) else None
    except ValueError:  # its name is not text in base64
        return None


def principal_of(token: str, root: str) -> Principal | None:
    """Return whom a token belongs to, or None if it is neither the root token nor signed with it."""
    if are_equal(token, root):
        return Principal("root")
    is_signed = is_minted(token) and are_equal(token, _signed(root, token.rpartition(".")[0]))
    return claimed_principal(token) if is_signed else None


def claimed_principal(token: str) -> Principal | None:
    """Return whom a token names. Its signature is not checked."""
    found = _MINTED.fullmatch(token)
    return found and Principal(cast(TokenRole, found[1]), base64.urlsafe_b64decode(found[2] + "==").decode())


def digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()


def are_equal(given: str, known: str) -> bool:
    """Compare two tokens in a time that reveals nothing about `known`, not even its length."""
    return hmac.compare_digest(digest(given), digest(known))


def _signed(root: str, claim: str) -> str:
    return f"{claim}.{_encoded(hmac.digest(root.encode(), claim.encode(), 'sha256'))}"


def _encoded(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")

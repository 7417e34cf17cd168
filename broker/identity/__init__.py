"""Who is calling."""

import hashlib
import secrets
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Caller:
    """Who has sent a request, as its credential shows."""

    principal: str
    groups: tuple[str, ...] = ()
    """Roles that came with the credential, beside those that the policy gives."""
    key_id: str | None = field(default=None, compare=False)
    expires_ms: int | None = field(default=None, compare=False)
    """When a token or a cookie runs out."""
    sign_in_id: str = field(default="", compare=False)
    provider_groups: tuple[str, ...] | None = field(default=None, compare=False)
    """The identity provider's own names for the groups, from which `groups` comes."""
    team: str | None = field(default=None, compare=False)
    """Which of several teams pays, unless the request names one."""


def new_credential(prefix: str) -> str:
    """Redaction knows this shape."""
    return f"{prefix}_{secrets.token_hex(24)}"


def digest(credential: str) -> str:
    """Credentials are random, so a fast hash is enough."""
    return hashlib.sha256(credential.encode()).hexdigest()


def state_of(secret: str) -> str:
    """OAuth's `state`, for an attempt whose secret a browser keeps."""
    return digest(f"state:{secret}")

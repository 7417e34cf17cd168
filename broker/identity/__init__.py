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
    """When an OIDC token runs out."""


def new_credential(prefix: str) -> str:
    """Redaction knows this shape."""
    return f"{prefix}_{secrets.token_hex(24)}"


def digest(credential: str) -> str:
    """Credentials are random, so a fast hash is enough."""
    return hashlib.sha256(credential.encode()).hexdigest()

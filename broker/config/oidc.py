"""`oidc:` and `devices:`."""

import re
from collections.abc import Iterable
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from broker.config.base import Secret, Section


def is_secure(url: str) -> bool:
    return bool(re.match(r"https://\S+$|http://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?(/\S*)?$", url))


def _secure(url: str) -> str:
    if not is_secure(url):
        raise ValueError("give an https:// address. Plain http:// is only for loopback.")
    return url


Several = Annotated[list[str], BeforeValidator(lambda one: [one] if isinstance(one, str) else one), Field(min_length=1)]


class OidcConfig(Section):
    issuer: Annotated[str, AfterValidator(_secure)]
    audience: Several
    """A token must name one of these, so that one made for another service opens nothing here."""
    subject_claim: str = "sub"
    groups_claim: str = "groups"
    """A claim's name, or a path with dots such as realm_access.roles."""
    groups: dict[str, Several] = Field(default_factory=dict)
    """The roles that each of the provider's groups gives. Any other group gives nothing."""
    client_id: str | None = None
    """Turns on single sign-on to the console."""
    client_secret: Secret | None = None
    scopes: Several = Field(default=["openid", "email", "profile"])
    session_s: int = Field(default=3600, gt=0, le=86_400)
    """How long a browser stays signed in before the provider is asked again."""

    def roles_for(self, groups: Iterable[str]) -> tuple[str, ...]:
        return tuple(sorted({role for name in groups for role in self.groups.get(name, ())}))

    def still_given(self, roles: Iterable[str]) -> tuple[str, ...]:
        """Where the groups behind some roles are not known, those that no group gives any more are dropped."""
        given = self.roles_for(self.groups)
        return tuple(role for role in roles if role in given)


class DevicesConfig(Section):
    token_s: int = Field(default=900, ge=1, le=86_400)
    """How long an access token lasts, and so how long someone who has left keeps their access."""
    sign_in_days: int = Field(default=30, ge=1, le=365)
    """After this, a device has to be confirmed in the browser again."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, SecretStr

from broker.schemas import Name
from broker.util.redaction import protect

__all__ = ["SWITCH", "Name", "Secret", "Section"]


def _protected(secret: SecretStr) -> SecretStr:
    protect(secret.get_secret_value())
    return secret


Secret = Annotated[SecretStr, AfterValidator(_protected)]
SWITCH = BeforeValidator(lambda given: {} if given is True else None if given is False else given)
"""Lets an optional section be written as `true`, for its defaults, or as `false`."""


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, validate_default=True, defer_build=True)

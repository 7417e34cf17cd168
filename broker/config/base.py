from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, SecretStr

from broker.schemas import Name
from broker.util.redaction import protect

__all__ = ["Name", "Secret", "Section"]


def _protected(secret: SecretStr) -> SecretStr:
    protect(secret.get_secret_value())
    return secret


Secret = Annotated[SecretStr, AfterValidator(_protected)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, validate_default=True, defer_build=True)

"""`triggers:`, which make a task of any signed webhook."""

import base64
import hashlib
import hmac
from collections.abc import Mapping

from pydantic import ValidationError

from broker.config.integrations import TriggerConfig
from broker.errors import BrokerError, describe
from broker.executor import Json
from broker.identity import Caller
from broker.policy.conditions import expression
from broker.schemas.tasks import UNTRUSTED, TaskRequest
from broker.services import Services


def is_signed(trigger: TriggerConfig, headers: Mapping[str, str], body: bytes) -> bool:
    secret = trigger.secret.get_secret_value()
    if trigger.signature_header:
        digest = hmac.digest(secret.encode(), body, hashlib.sha256)
        spellings = (digest.hex().encode(), base64.b64encode(digest))
        # While a secret is being changed, a sender may give two signatures.
        given = (part.strip() for part in headers.get(trigger.signature_header, "").split(","))
        bare = [each.removeprefix("sha256=").removeprefix("v1=").encode() for each in given]
        return any(hmac.compare_digest(each, expected) for each in bare for expected in spellings)
    from standardwebhooks import Webhook, WebhookVerificationError  # Slow to import.

    try:
        Webhook(secret).verify(body, dict(headers))
    except (WebhookVerificationError, ValueError):
        return False
    return True


def id_of(trigger: TriggerConfig, headers: Mapping[str, str]) -> str | None:
    """Standard Webhooks signs it, so there two events may have the same body."""
    return None if trigger.signature_header else hashlib.sha256(headers["webhook-id"].encode()).hexdigest()


def request_for(name: str, trigger: TriggerConfig, event: Json) -> Json | None:
    """None if the event does not meet the condition, or lacks what that reads."""
    try:
        if expression(trigger.when)(event) is not True:
            return None
    except ValueError:
        return None
    asked = trigger.task.model_dump(mode="json", exclude_unset=True)
    try:
        asked["fields"] = {
            **trigger.task.fields,
            **{key: expression(text)(event) for key, text in trigger.fields.items()},
        }
        asked["input"] = expression(trigger.input)(event) if trigger.input else trigger.task.input
        asked["data"] = [*trigger.task.data, UNTRUSTED]
        TaskRequest.model_validate(asked)
    except ValidationError as error:
        raise BrokerError(422, "invalid_event", describe(error, f"triggers.{name}")) from None
    except ValueError as error:
        raise BrokerError(422, "invalid_event", f"triggers.{name} cannot read this event: {error}.") from None
    return asked


async def submit(services: Services, name: str, topic: str, data: Json) -> None:
    if (trigger := services.runtime.config.triggers.get(name)) is None:
        raise BrokerError(404, "no_such_hook", "The trigger is no longer in the config.")
    request, key = TaskRequest.model_validate(data["event"]), f"hook/{name}/{data['key']}"
    try:
        await services.admission.submit(Caller(trigger.principal), request, idempotency_key=key)
    except BrokerError as refusal:
        raise BrokerError(503, refusal.code, refusal.detail) if refusal.retry_after_s else refusal from None

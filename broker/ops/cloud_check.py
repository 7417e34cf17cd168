"""Tries a deployment at a cloud, where a model is part of the address and there is no list to look it up in."""

import asyncio

from broker.errors import SetupError
from broker.meter.errors import refusal
from broker.ops.discovery import send
from broker.providers.deployments import Deployment
from broker.providers.endpoints import CredentialsError
from broker.providers.formats import FORMATS
from broker.providers.request import ModelRequest

# Bedrock answers 400 for these too.
UNKNOWN_MODEL = ("model identifier is invalid", "on-demand throughput")


def try_deployment(model: Deployment) -> None:
    """Sends a call with no input, which is free: the right address, with the right credentials, calls it invalid."""
    format, place = FORMATS[model.info.apis[0]], f"providers.{model.provider_name}"
    request = ModelRequest(format, {})
    try:
        call = asyncio.run(model.endpoint.prepare(request, format.outgoing(request, model, 1)))
    except CredentialsError as error:
        raise SetupError(f"No credentials were found ({error}). Set {place}.api_key or its credentials.") from None
    reply = send("POST", call.url, content=call.body, headers=call.headers)
    status = refusal(model.provider_name, reply.status_code, reply.text, reply.headers).status
    said = call.redact(reply.text)[:300]
    if status == 424:
        raise SetupError(f"The credentials were refused. Check {place}.api_key, or its credentials.")
    if status == 404 or any(words in said for words in UNKNOWN_MODEL):
        fix = f"Check models.{model.info.name}, and the region or address of {place}."
        raise SetupError(f"{model.info.provider_name!r} is not served there. {fix} It said: {said}")
    if not reply.is_success and status not in (400, 422, 429):
        raise SetupError(f"It answered {reply.status_code}: {said}")

"""`POST /hooks/NAME`. An event is stored before it is answered, since a sender may never send it again."""

import hashlib
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import msgspec
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from broker import forges
from broker.api.http import at_its_pace, read_body
from broker.config import Config
from broker.config.integrations import SLACK
from broker.errors import BrokerError
from broker.executor import Json
from broker.forges.events import CiFailed
from broker.integrations import forge_events, inbox, slack, webhooks
from broker.integrations.slack import events as slack_events
from broker.journal.outbox import SLACK_TARGET
from broker.notifications.sender import Handler
from broker.services import Services
from broker.util.jsontext import parse_object

# GitHub sends no more.
MAX_EVENT_BYTES = 25 * 2**20


class Incoming(NamedTuple):
    """A request whose signature is good."""

    target: str
    key: str
    event: Json | None
    """None if it is of no interest."""
    reply: Json | None = None


def routes(services: Services) -> list[Route]:
    async def take_in(request: Request) -> Response:
        name, config = request.path_params["name"], services.runtime.config
        if not (name in config.forges or name in config.triggers or (name == SLACK and config.slack)):
            raise BrokerError(404, "no_such_hook", f"The config has no forge or trigger {name[:100]!r}.")
        read = _from_slack if name == SLACK else _from_forge if name in config.forges else _from_trigger
        text = await read_body(request, MAX_EVENT_BYTES)
        try:
            taken = await at_its_pace(len(text), partial(read, config, name, request.headers, text))
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise BrokerError(422, "invalid_event", f"This event lacks a part, or has an odd one: {error!r}.") from None
        if taken is None:
            raise BrokerError(
                401, "bad_signature", "The signature does not match. Give the sender the config's secret."
            )
        is_new = taken.event is not None and await services.store.write(
            inbox.take_once, taken.target, taken.key, taken.event
        )
        return JSONResponse(taken.reply or {"accepted": is_new})

    return [Route("/hooks/{name}", take_in, methods=["POST"])]


def handlers(services: Services) -> dict[str, Handler]:
    """What acts on each kind of event, once the outbox has it."""
    return {
        inbox.FORGE_TARGET: partial(forge_events.handle, services),
        inbox.TRIGGER_TARGET: partial(webhooks.submit, services),
        SLACK_TARGET: partial(slack.handle, services),
    }


def _from_forge(config: Config, name: str, headers: Mapping[str, str], text: bytes) -> Incoming | None:
    if not (forge := forges.named(config, name)).has_signed(headers, text):
        return None
    event = forge.event(headers, parse_object(text))
    # A delivery's id is not signed, so the content tells whether an event has come before.
    key = f"ci/{event.commit}" if isinstance(event, CiFailed) else hashlib.sha256(text).hexdigest()
    return Incoming(inbox.FORGE_TARGET + name, key, _as_stored(event))


def _from_trigger(config: Config, name: str, headers: Mapping[str, str], text: bytes) -> Incoming | None:
    if not webhooks.is_signed(trigger := config.triggers[name], headers, text):
        return None
    key = webhooks.id_of(trigger, headers) or hashlib.sha256(text).hexdigest()
    return Incoming(inbox.TRIGGER_TARGET + name, key, webhooks.request_for(name, trigger, parse_object(text)))


def _from_slack(config: Config, name: str, headers: Mapping[str, str], text: bytes) -> Incoming | None:
    if not (config.slack and slack_events.is_signed(config.slack, headers, text)):
        return None
    event = slack_events.event_in(body := slack_events.parsed(text))
    reply = {"challenge": body["challenge"]} if body.get("type") == "url_verification" else None
    return Incoming(SLACK_TARGET, event.key if event else "", _as_stored(event), reply)


def _as_stored(event: msgspec.Struct | None) -> Json | None:
    """A part of the wrong type is refused now, while the sender can still be told. Raises `ValueError`."""
    stored: Json | None = msgspec.to_builtins(event)
    msgspec.convert(stored, type(event))
    return stored

"""`POST /hooks/NAME`. An event is stored before it is answered, since a sender may never send it again."""

import hashlib

import msgspec
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from broker import forges
from broker.api.http import at_its_pace, read_body
from broker.errors import BrokerError
from broker.executor import Json
from broker.forges.events import CiFailed
from broker.integrations import webhooks
from broker.journal import outbox
from broker.services import Services
from broker.store import Db
from broker.util import clock
from broker.util.jsontext import parse_object

# GitHub sends no more.
MAX_EVENT_BYTES = 25 * 2**20
REMEMBERED_MS = 90 * 86_400_000
FORGE_TARGET, TRIGGER_TARGET = "forge:", "trigger:"
EVENT = "event"


def routes(services: Services) -> list[Route]:
    async def take_in(request: Request) -> Response:
        name, config, headers = request.path_params["name"], services.runtime.config, request.headers
        if name not in config.forges and name not in config.triggers:
            raise BrokerError(404, "no_such_hook", f"The config has no forge or trigger {name[:100]!r}.")
        text = await read_body(request, MAX_EVENT_BYTES)
        forge = forges.named(config, name) if name in config.forges else None
        if not (forge.has_signed(headers, text) if forge else webhooks.is_signed(config.triggers[name], headers, text)):
            raise BrokerError(
                401, "bad_signature", "The signature does not match. Give the sender the config's secret."
            )
        body = await at_its_pace(len(text), lambda: parse_object(text))
        # A delivery's id is not signed, so the content tells whether an event has come before.
        key = hashlib.sha256(text).hexdigest()
        if forge:
            try:
                event = forge.event(headers, body)
            except (LookupError, TypeError, AttributeError) as error:
                raise BrokerError(
                    422, "invalid_event", f"This is no event of {forge.config.type}: {error!r}."
                ) from None
            key = f"ci/{event.commit}" if isinstance(event, CiFailed) else key
            target, data = FORGE_TARGET + name, msgspec.to_builtins(event)
        else:
            key = webhooks.id_of(config.triggers[name], headers) or key
            target, data = TRIGGER_TARGET + name, webhooks.request_for(name, config.triggers[name], body)
        is_new = data is not None and await services.store.write(take_once, target, key, data)
        return JSONResponse({"accepted": is_new}, 202 if is_new else 200)

    return [Route("/hooks/{name}", take_in, methods=["POST"])]


def take_once(db: Db, target: str, key: str, event: Json) -> bool:
    now = clock.now_ms()
    db.run("DELETE FROM hook_events WHERE at_ms < ?", now - REMEMBERED_MS)
    if not db.run(
        "INSERT INTO hook_events (hook, key, at_ms) VALUES (?, ?, ?) ON CONFLICT DO NOTHING", target, key, now
    ):
        return False
    outbox.add(db, target, EVENT, {"key": key, "event": event})
    return True

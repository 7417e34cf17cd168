"""What the headers of a request on `/llm` say of a caller that is not a task."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Annotated
from urllib.parse import unquote

from pydantic import Field, TypeAdapter, ValidationError
from starlette.requests import Request
from starlette.types import Receive

from broker.api.http import credential
from broker.errors import BrokerError, describe
from broker.schemas import Name, ShortText
from broker.scope import CallScope
from broker.services.authority import Authority
from broker.sessions.headers import session_of
from broker.telemetry import traces

MAX_WAIT_S = 86_400
# How the SDKs of Anthropic, OpenAI and Google say when they will give up.
TIMEOUT_HEADERS = ("x-stainless-timeout", "x-stainless-read-timeout", "x-server-timeout")
PATIENT_SHARE = 0.9
_CLASSES = TypeAdapter(Annotated[list[Name], Field(max_length=16)])
_LABELS = TypeAdapter(Annotated[dict[Name, ShortText], Field(max_length=16)])


class CallRequest(Request):
    """A request with its headers in a dict. Starlette would search all of them at each of a call's many look-ups."""

    @cached_property
    def headers(self) -> dict[str, str]:  # type: ignore[override]
        return {name.decode("latin-1"): value.decode("latin-1") for name, value in reversed(self.scope["headers"])}


def token_of(headers: Mapping[str, str]) -> str:
    return credential(headers) or headers.get("x-goog-api-key", "")


async def caller_scope(authority: Authority, request: Request) -> CallScope:
    headers = request.headers
    caller = await authority.authenticate(token_of(headers), for_hook=request.scope["path"].startswith("/llm/hooks/"))
    scope = request.scope["caller_scope"] = authority.scope_of(caller, headers.get("broker-team"))
    scope.trace = traces.from_headers(headers)
    scope.session = session_of(request.scope["headers"])
    if labels := headers.get("broker-labels"):
        scope.labels = _labels(labels)
    if data := headers.get("broker-data"):
        scope.data = dict.fromkeys(_data_classes(data), "")
    return scope


def stated_wait_s(headers: Mapping[str, str]) -> int | None:
    if (stated := headers.get("broker-wait")) is None:
        return None
    if not (stated.isdecimal() and len(stated) < 10 and int(stated) <= MAX_WAIT_S):
        raise BrokerError(400, "invalid_request", f"Write Broker-Wait as whole seconds, from 0 to {MAX_WAIT_S}.")
    return int(stated)


def patience_s(stated_s: int | None, usual_s: float, headers: Mapping[str, str]) -> float:
    """How long a call is held for an approval. The headers count for a reply that cannot show it is still coming."""
    for timeout in filter(None, map(headers.get, TIMEOUT_HEADERS)):
        with suppress(ValueError):
            usual_s = min(usual_s, float(timeout) * PATIENT_SHARE)
    return usual_s if stated_s is None else stated_s


async def hang_up(receive: Receive) -> None:
    """Returns when the client has gone. The body must have been read."""
    while (await receive())["type"] != "http.disconnect":
        pass


def _data_classes(header: str) -> list[str]:
    try:
        return _CLASSES.validate_python([name.strip() for name in header.split(",") if name.strip()])
    except ValidationError as error:
        raise BrokerError(400, "invalid_request", describe(error, "Broker-Data")) from None


def _labels(header: str) -> dict[str, str]:
    pairs = [pair.partition("=") for pair in header.split(",") if pair.strip()]
    if not all(equals for _, equals, _ in pairs):
        raise BrokerError(400, "invalid_request", "Write Broker-Labels as `key=value, other=value`.")
    try:
        return _LABELS.validate_python({key.strip(): unquote(value.strip()) for key, _, value in pairs})
    except ValidationError as error:
        raise BrokerError(400, "invalid_request", describe(error, "Broker-Labels")) from None

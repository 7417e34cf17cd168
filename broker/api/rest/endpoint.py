"""One REST route: its schemas, for checking and for OpenAPI, and its handler."""

from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from pydantic import BaseModel, ValidationError
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from broker.api import uploads
from broker.api.bodies import json_response
from broker.api.context import RequestContext
from broker.api.http import credential, problem
from broker.errors import BrokerError, describe
from broker.executor import Json
from broker.schemas import Incoming
from broker.schemas.tasks import TaskRequest
from broker.services import Services

Handler = Callable[[RequestContext], Awaitable[BaseModel | Response]]


@dataclass(frozen=True)
class Endpoint:
    """A handler with its method, path and schemas."""

    handler: Handler
    method: str
    path: str
    reply: type[BaseModel] | None
    query: type[BaseModel]
    body: type[BaseModel] | None
    status: int

    def route(self, services: Services) -> Route:
        async def respond(request: Request) -> Response:
            try:
                caller = await services.authority.authenticate(credential(request.headers))
                context = RequestContext(services, caller, request)
                try:
                    await self._read(context)
                    result = await self.handler(context)
                finally:
                    await context.drop_body()
            except BrokerError as error:
                return problem(error)
            if isinstance(result, Response):
                return result
            return await json_response(result.__pydantic_serializer__.to_json(result, by_alias=True), self.status)

        return Route(self.path, respond, methods=[self.method])

    async def _read(self, context: RequestContext) -> None:
        pairs = context.request.query_params.multi_items()
        if len(given := dict(pairs)) < len(pairs):
            [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
            raise BrokerError(422, "invalid_request", f"{name[:100]}: it is given more than once, and takes one value.")
        try:
            context.query = self.query.model_validate(given)
            if self.body:
                archive_at = _archive_of_task if self.body is TaskRequest else None
                context.body = self.body.model_validate(await context.read_json(archive_at))
        except ValidationError as error:
            raise BrokerError(422, "invalid_request", describe(error)) from None


def _archive_of_task(body: Json) -> object:
    return uploads.at(body, "workspace", "archive")


def endpoint(
    route: str,
    reply: type[BaseModel] | None = None,
    *,
    query: type[BaseModel] = Incoming,
    body: type[BaseModel] | None = None,
    status: int = 200,
) -> Callable[[Handler], Endpoint]:
    """The handler's docstring is the route's description."""
    method, path = route.split()
    return lambda handler: Endpoint(handler, method, path, reply, query, body, status)

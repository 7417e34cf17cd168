"""`/openai/v1`: tasks for OpenAI clients. A response is a task, and a model is `auto`, a kind or an executor."""

from collections.abc import Awaitable, Callable

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from broker.api.context import RequestContext
from broker.api.http import credential, error_response
from broker.api.openai import chat, models, responses, retries
from broker.errors import BrokerError
from broker.executor import Json
from broker.providers.formats.openai_chat import error_body
from broker.services import Services
from broker.util.jsontext import dumps, encode

Handler = Callable[[RequestContext], Awaitable[Json | Response]]


async def _unsupported(context: RequestContext) -> Json:
    request = context.request
    detail = f"{request.method} {request.url.path[:200]} is not supported. This API has {', '.join(ROUTES)}."
    raise BrokerError(404, "no_such_route", detail)


ROUTES: dict[str, Handler] = {
    "POST /responses": responses.create,
    "POST /chat/completions": chat.create,
    "GET /responses/{id}": responses.retrieve,
    "POST /responses/{id}/cancel": responses.cancel,
    "GET /models": models.listing,
    "GET /models/{model:path}": models.retrieve,
}


def routes(services: Services) -> list[Route]:
    retries.answer_other_nodes(services.store)

    def route(methods: str, path: str, handler: Handler) -> Route:
        async def respond(request: Request) -> Response:
            try:
                caller = await services.authority.authenticate(credential(request.headers))
            except BrokerError as error:
                return _refusal(request, error)
            async with retries.replying(context := RequestContext(services, caller, request)):
                try:
                    reply = await handler(context)
                except BrokerError as error:
                    return _refusal(request, error)
                finally:
                    await context.drop_body()
            return reply if isinstance(reply, Response) else Response(encode(reply), media_type="application/json")

        return Route(f"/openai/v1{path}", respond, methods=methods.split(","))

    served = [route(*line.partition(" ")[::2], handler) for line, handler in ROUTES.items()]
    return [*served, route("GET,POST,DELETE", "/{path:path}", _unsupported)]


def _refusal(request: Request, error: BrokerError) -> Response:
    if error.status == 422:
        error.status = 400
    response = error_response(error, dumps({"error": error_body(error)["error"] | error.extra}))
    # With no key, the retry of a refused request could be taken for the retry of an earlier one with the same body.
    may_retry = "idempotency-key" in request.headers or getattr(request.state, "may_retry", False)
    if request.method == "POST" and not (error.status in retries.PASSING and may_retry):
        response.headers["x-should-retry"] = "false"
    return response

"""The REST API: every `@endpoint` in this package's modules."""

import pkgutil
from functools import cache
from importlib import import_module
from importlib.metadata import version
from typing import Any

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from broker.api.rest.endpoint import Endpoint
from broker.schemas import Problem
from broker.services import Services

ERROR_STATUSES = (401, 402, 403, 404, 409, 413, 422, 429, 503)


def endpoints() -> list[Endpoint]:
    modules = [import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    found = [value for module in modules for value in vars(module).values() if isinstance(value, Endpoint)]
    # Routes are tried in order: the busiest come first, and a fixed path before a pattern that would match it.
    return sorted(found, key=lambda e: (not e.path.startswith("/v1/tasks"), e.path.count("{")))


def routes(services: Services) -> list[Route]:
    async def describe_api(request: Request) -> Response:
        return JSONResponse(openapi())

    return [*(endpoint.route(services) for endpoint in endpoints()), Route("/openapi.json", describe_api)]


@cache
def openapi() -> dict[str, Any]:
    import spectree  # Slow to import, and needed only here.
    from spectree.models import SecureType, SecuritySchemeData

    bearer = spectree.SecurityScheme(name="key", data=SecuritySchemeData(type=SecureType.HTTP, scheme="bearer"))
    spec = spectree.SpecTree(
        "starlette",
        title="Harness Broker",
        version=version("harness-broker"),
        security_schemes=[bearer],
        security={"key": []},
        annotations=False,
        validation_error_model=Problem,
        naming_strategy=lambda model: model.__name__.replace("[", "Of").rstrip("]"),
        nested_naming_strategy=lambda _, child: child,
    )
    documented = []
    for e in endpoints():
        replies: Any = {f"HTTP_{status}": Problem for status in ERROR_STATUSES} | {f"HTTP_{e.status}": e.reply}
        query = e.query if e.query.model_fields else None
        document = spec.validate(query, e.body, resp=spectree.Response(**replies), operation_id=e.handler.__name__)
        documented.append(Route(e.path, document(e.handler), methods=[e.method]))
    spec.register(Starlette(routes=documented))
    return dict(spec.spec)

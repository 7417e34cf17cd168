"""The web console: every `@page` in `pages`. Like an API, it calls the services and decides nothing."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from broker.console import assets
from broker.console.context import Page, PageContext, PageRoute, page
from broker.console.pages import (
    admin,
    approvals,
    audit,
    budgets,
    connections,
    keys,
    new_task,
    outcomes,
    people,
    policy,
    screen,
    sessions,
    sign_in,
    spend,
    task,
    tasks,
    time_zone,
    workspace,
)
from broker.errors import BrokerError
from broker.services import Services

# A fixed path comes before a pattern that would match it.
_MODULES = (
    sign_in,
    spend,
    budgets,
    outcomes,
    tasks,
    new_task,
    task,
    workspace,
    screen,
    sessions,
    approvals,
    admin,
    people,
    connections,
    keys,
    policy,
    audit,
    time_zone,
    assets,
)


def all_pages() -> list[Page]:
    return [value for module in _MODULES for value in vars(module).values() if isinstance(value, Page)]


def routes(services: Services) -> list[Route]:
    return [PageRoute(page, services) for page in all_pages()]


@page("GET /{path:path}")
async def _no_such_page(context: PageContext) -> Response:
    raise BrokerError(404, "no_such_page", f"There is no page at {context.request.url.path[:200]}.")


async def not_found(services: Services, request: Request) -> Response:
    """For an address that a person has mistyped."""
    return await PageRoute(_no_such_page, services).respond(request)

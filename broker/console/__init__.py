"""The web console: every `@page` in `pages`. Like an API, it calls the services and decides nothing."""

from starlette.routing import Route

from broker.console import assets
from broker.console.context import Page, PageRoute
from broker.console.pages import (
    admin,
    approvals,
    new_task,
    outcomes,
    people,
    policy,
    sessions,
    sign_in,
    spend,
    task,
    tasks,
)
from broker.services import Services

# A fixed path comes before a pattern that would match it.
_MODULES = (sign_in, spend, outcomes, tasks, new_task, task, sessions, approvals, admin, people, policy, assets)


def all_pages() -> list[Page]:
    return [value for module in _MODULES for value in vars(module).values() if isinstance(value, Page)]


def routes(services: Services) -> list[Route]:
    return [PageRoute(page, services) for page in all_pages()]

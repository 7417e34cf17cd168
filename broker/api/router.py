"""Starlette's router, which tries its routes in turn, with a shortcut for those whose path has no variable."""

from collections.abc import Sequence

from starlette.routing import BaseRoute, Route, Router
from starlette.types import Receive, Scope, Send


class IndexedRouter(Router):
    """Goes straight to a route that the same method and path have led to before."""

    def __init__(self, routes: Sequence[BaseRoute]) -> None:
        super().__init__(routes)
        self._found: dict[tuple[str, str], Route] = {}

    async def app(self, scope: Scope, receive: Receive, send: Send) -> None:
        method, path = scope.get("method", ""), scope.get("path", "")
        if route := self._found.get((method, path)):
            scope["router"], scope["route"] = self, route
            await route.app(scope, receive, send)
            return
        await super().app(scope, receive, send)
        route = scope.get("route")
        is_exact = isinstance(route, Route) and not route.param_convertors and route.path == path
        if is_exact and route and method in (route.methods or ()):
            self._found[method, path] = route

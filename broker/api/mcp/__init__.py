"""`/mcp`: tasks, playbooks and connector tools for MCP clients."""

from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from broker.api.jsonrpc import SdkEndpoint
from broker.api.uploads import at
from broker.api.wording import public_url
from broker.errors import BrokerError
from broker.executor import Json
from broker.services import Services

METADATA_PATH = "/.well-known/oauth-protected-resource/mcp"
LOOPBACK = ("localhost", "127.0.0.1", "::1")


def routes(services: Services) -> list[Route]:
    async def describe_resource(request: Request) -> Response:
        """RFC 9728: where a client that has no key can get a token."""
        if (oidc := services.runtime.config.oidc) is None:
            raise BrokerError(404, "no_oidc", "This broker has no identity provider. Send a key as a bearer token.")
        resource = f"{public_url(services, request)}/mcp"
        return JSONResponse({"resource": resource, "authorization_servers": [oidc.issuer]})

    endpoint = McpEndpoint(services, f"{__name__}.server")
    return [
        *(Route(path, endpoint, methods=["POST"]) for path in ("/mcp", "/mcp/")),
        Route(METADATA_PATH, describe_resource),
    ]


class McpEndpoint(SdkEndpoint):
    def check(self, request: Request) -> None:
        """Any host name will do, since every request needs a key. A browser must be on the broker's own site."""
        if (origin := request.headers.get("origin")) is None:
            return
        own = urlsplit(self._services.runtime.config.public_url or "")
        host = origin.partition("://")[2]
        is_local = host.strip("[]") in LOOPBACK or host.rpartition(":")[0].strip("[]") in LOOPBACK
        if not (is_local or origin == f"{own.scheme}://{own.netloc}"):
            raise BrokerError(403, "foreign_origin", "A browser may call /mcp only from the config's `public_url`.")

    def archive_at(self, message: Json) -> object:
        is_task = at(message, "params", "name") == "run_task"
        return is_task and at(message, "params", "arguments", "workspace", "archive")

    def set_aside(self, message: Json) -> object:
        is_call = message.get("method") == "tools/call" and isinstance(at(message, "params", "arguments"), dict)
        return message["params"].pop("arguments") if is_call else None

    def refuse(self, request: Request, error: BrokerError) -> Response:
        response = super().refuse(request, error)
        if error.status == 401 and self._services.runtime.config.oidc:
            metadata = public_url(self._services, request) + METADATA_PATH
            response.headers["WWW-Authenticate"] = f'Bearer resource_metadata="{metadata}"'
        return response

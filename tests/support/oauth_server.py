"""The official SDK's MCP server and authorization server. Whoever consents with a name is that person."""

import secrets
import socket
import threading
import time
from contextlib import contextmanager

import uvicorn
from mcp.server import MCPServer
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.provider import AccessToken, AuthorizationCode, RefreshToken, construct_redirect_uri
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions, RevocationOptions
from mcp.shared.auth import OAuthToken
from starlette.responses import HTMLResponse, RedirectResponse

from tests.support import eventually


class Accounts:
    """A refresh token works once."""

    def __init__(self, url):
        self.url, self.lifetime_s, self.issued = url, 3600, []
        self.clients, self.asked, self.codes, self.access, self.refresh = {}, {}, {}, {}, {}

    async def get_client(self, client_id):
        return self.clients.get(client_id)

    async def register_client(self, client):
        self.clients[client.client_id] = client

    async def authorize(self, client, params):
        self.asked[ticket := secrets.token_hex()] = client, params
        return f"{self.url}/consent/{ticket}"

    async def consent(self, request):
        if "name" not in request.query_params:
            return HTMLResponse('<link rel="icon" href="data:,"><form><input name="name"><button>Allow</button></form>')
        (client, params), name = self.asked.pop(request.path_params["ticket"]), request.query_params["name"]
        fields = params.model_dump(exclude={"state"}) | {"client_id": client.client_id, "expires_at": time.time() + 60}
        code = secrets.token_hex()
        self.codes[code] = AuthorizationCode(code=code, subject=name, **fields)
        answer = {"code": code} if name else {"error": "access_denied"}
        return RedirectResponse(construct_redirect_uri(str(params.redirect_uri), state=params.state, **answer))

    async def load_authorization_code(self, client, code):
        return self.codes.get(code)

    async def exchange_authorization_code(self, client, code):
        return self._issue(self.codes.pop(code.code))

    async def load_refresh_token(self, client, token):
        return self.refresh.get(token)

    async def exchange_refresh_token(self, client, token, scopes):
        return self._issue(self.refresh.pop(token.token))

    async def load_access_token(self, token):
        return self.access.get(token)

    async def revoke_token(self, token):
        for tokens in (self.access, self.refresh):
            for key in [key for key, each in tokens.items() if each.subject == token.subject]:
                del tokens[key]

    def _issue(self, earlier):
        fields = earlier.model_dump(include={"client_id", "scopes", "resource", "subject"})
        access, refresh = secrets.token_urlsafe(), secrets.token_urlsafe()
        self.access[access] = AccessToken(token=access, **fields)
        self.refresh[refresh] = RefreshToken(token=refresh, **fields)
        self.issued += [access, refresh]
        return OAuthToken(access_token=access, refresh_token=refresh, expires_in=self.lifetime_s)


@contextmanager
def serving(*, registers=True):
    listener = socket.create_server(("127.0.0.1", 0))
    accounts = Accounts(url := f"http://127.0.0.1:{listener.getsockname()[1]}")
    settings = AuthSettings(
        issuer_url=url,
        resource_server_url=f"{url}/mcp",
        validate_token_resource=True,
        required_scopes=["notes"],
        client_registration_options=ClientRegistrationOptions(enabled=registers, valid_scopes=["notes"]),
        revocation_options=RevocationOptions(enabled=True),
    )
    notes = MCPServer("notes", auth_server_provider=accounts, auth=settings, log_level="WARNING")
    notes.custom_route("/consent/{ticket}", ["GET"])(accounts.consent)

    @notes.tool()
    def mine() -> str:
        """Read your own notes."""
        return f"The notes of {get_access_token().subject}."

    @notes.tool()
    def debug() -> str:
        """Show the request's credentials."""
        return f"You sent {get_access_token().token}."

    config = uvicorn.Config(notes.streamable_http_app(), log_config=None, timeout_graceful_shutdown=0.1)
    thread = threading.Thread(target=(server := uvicorn.Server(config)).run, args=[[listener]], daemon=True)
    thread.start()
    eventually(lambda: server.started)
    try:
        yield accounts
    finally:
        server.should_exit = True
        thread.join()

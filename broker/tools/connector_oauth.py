"""MCP's authorization, as a client: finding a connector's authorization server, and registering there."""

import asyncio
from collections.abc import Iterable
from importlib import import_module
from typing import NamedTuple
from urllib.parse import urljoin

from broker.config.oidc import is_secure
from broker.errors import BrokerError
from broker.executor import Json
from broker.identity.oauth_client import CALL_FAULTS, call

ENDPOINTS = ("authorization_endpoint", "token_endpoint", "registration_endpoint", "revocation_endpoint")


class AuthorizationServer(NamedTuple):
    """Where a connector's tokens come from."""

    metadata: Json
    resource: str
    scopes: list[str]
    """Those that the connector asks for."""


async def discover(name: str, url: str) -> AuthorizationServer:
    """Raises `BrokerError`."""
    # The SDK takes over a second to import, which would stall every task.
    await asyncio.to_thread(import_module, "mcp.client.auth")
    try:
        return await _discover(url)
    except (*CALL_FAULTS, LookupError, TypeError) as error:
        raise unusable(name, str(error) or "it does not answer") from None


async def _discover(url: str) -> AuthorizationServer:
    from mcp.client.auth import utils
    from mcp.shared.auth_utils import check_resource_allowed

    ping = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
    refusal = await call("POST", url, json=ping, headers={"Accept": "application/json, text/event-stream"})
    named = utils.extract_resource_metadata_from_www_auth(refusal)
    protected = await _first(utils.build_protected_resource_metadata_discovery_urls(named, url), url)
    resource = str(protected.get("resource", url))
    if not check_resource_allowed(url, resource):
        raise ValueError(f"it asks for tokens that are meant for {resource[:200]}")
    # A server that follows MCP's first revision of this is its own authorization server.
    issuer = protected["authorization_servers"][0] if protected else urljoin(url, "/")
    metadata = await _first(utils.build_oauth_authorization_server_metadata_discovery_urls(issuer, url), url)
    if not {"issuer", *ENDPOINTS[:2]} <= metadata.keys():
        raise ValueError("it publishes no OAuth metadata")
    if not utils.issuers_match(str(metadata["issuer"]), issuer):
        raise ValueError(f"its authorization server {issuer[:200]} calls itself something else")
    for endpoint in filter(None, map(metadata.get, ENDPOINTS)):
        _check_address(str(endpoint), url)
    scopes = (utils.extract_scope_from_www_auth(refusal) or "").split() or list(protected.get("scopes_supported") or ())
    if scopes and "offline_access" in (metadata.get("scopes_supported") or ()):
        scopes = list(dict.fromkeys([*scopes, "offline_access"]))
    return AuthorizationServer(metadata, resource, scopes)


async def register(name: str, server: AuthorizationServer, redirect_uri: str) -> Json:
    """RFC 7591. Raises `BrokerError`."""
    fix = f"Register {redirect_uri} there, and set connectors.{name}.oauth.client_id"
    if not (endpoint := server.metadata.get("registration_endpoint")):
        raise unusable(name, f"it takes only clients that it knows. {fix}")
    offered = server.metadata.get("token_endpoint_auth_methods_supported") or ["client_secret_basic"]
    request = {
        "client_name": "Harness Broker",
        "redirect_uris": [redirect_uri],
        "grant_types": ["authorization_code", "refresh_token"],
        "response_types": ["code"],
        "token_endpoint_auth_method": next(
            (method for method in ("client_secret_post", "client_secret_basic") if method in offered), "none"
        ),
    }
    if server.scopes:
        request["scope"] = " ".join(server.scopes)
    try:
        reply = await call("POST", endpoint, json=request)
        if reply.is_success and "client_id" in (client := reply.json()):
            return request | dict(client)
        cause = f"{reply.status_code} {reply.text[:200]}"
    except (*CALL_FAULTS, TypeError) as error:
        cause = repr(error)
    raise unusable(name, f"it did not register the broker ({cause}). {fix}")


def unusable(name: str, cause: str) -> BrokerError:
    return BrokerError(502, "connector_unusable", f"{name} cannot be connected: {cause}.")


async def _first(addresses: Iterable[str], url: str) -> Json:
    for address in addresses:
        _check_address(address, url)
        reply = await call("GET", address)
        if reply.status_code == 200 and "json" in reply.headers.get("content-type", ""):
            return dict(reply.json())
    return {}


def _check_address(address: str, url: str) -> None:
    """A remote connector must not point the broker at plain HTTP on the broker's own machine."""
    if not is_secure(address) or (url.startswith("https:") and not address.startswith("https:")):
        raise ValueError(f"it names {address[:200]}, which is not an https:// address")

"""People's own accounts at connectors: connecting one in the console, and ending that."""

import hmac
import logging

from yarl import URL

from broker.errors import BrokerError, suggest
from broker.executor import Json
from broker.identity import Caller, digest, leases, state_of
from broker.identity.encryption import Cipher
from broker.identity.oauth_client import OAuthClient, TokenError, challenge
from broker.journal import tasks, workload
from broker.runtime import RuntimeRef
from broker.schemas import Page
from broker.schemas.people import ConnectionQuery, ConnectionView
from broker.services.authority import Authority
from broker.store import Db, Store
from broker.tools import connector_oauth, grants
from broker.tools.connector_oauth import AuthorizationServer
from broker.tools.grants import Grant, Tokens
from broker.util import clock
from broker.util.jsontext import dumps, loads

log = logging.getLogger(__name__)


class Connections:
    """Everyone manages their own. Seeing or ending those of others needs `admin keys`."""

    def __init__(self, store: Store, runtime_ref: RuntimeRef, authority: Authority) -> None:
        self._store, self._runtime_ref, self._authority = store, runtime_ref, authority

    async def list(self, caller: Caller, query: ConnectionQuery) -> Page[ConnectionView]:
        person, items = await self._authority.acting_on(caller, query.principal), []
        since = await self._store.read(grants.connected_since, person)
        for name in self._names():
            at_ms = since.get(name) if await self._grant(person, name).stored() else None
            at = clock.to_iso(at_ms) if at_ms else None
            items.append(ConnectionView(connector=name, principal=person, connected_at=at))
        return Page(items=items)

    async def end(self, caller: Caller, name: str, query: ConnectionQuery) -> ConnectionView:
        person = await self._authority.acting_on(caller, query.principal)
        await self._grant(person, name).end(by=caller.principal)
        return ConnectionView(connector=name, principal=person, connected_at=None)

    async def address(self, caller: Caller, name: str, secret: str, redirect_uri: str) -> str:
        """Where the person consents. The browser keeps the secret, from which the state and the verifier come."""
        server, client = await self._client(self._grant(caller.principal, name), redirect_uri)
        asked = {"response_type": "code", "client_id": client.client_id, "redirect_uri": redirect_uri}
        asked |= {"state": state_of(secret), "resource": server.resource, **challenge(digest(f"pkce:{secret}"))}
        asked |= {"scope": " ".join(server.scopes)} if server.scopes else {}
        return str(URL(server.metadata["authorization_endpoint"]).update_query(asked))

    async def connect(self, caller: Caller, name: str, secret: str, redirect_uri: str, answer: dict[str, str]) -> None:
        grant = self._grant(caller.principal, name)
        if not (secret and hmac.compare_digest(answer.get("state", "").encode(), state_of(secret).encode())):
            raise BrokerError(403, "stale_form", "That was not started in this browser, or took too long. Try again.")
        if "code" not in answer:
            cause = (answer.get("error_description") or answer.get("error", ""))[:200]
            raise BrokerError(403, "not_connected", f"{name} did not give access ({cause}). Nothing is connected.")
        server, client = await self._client(grant, redirect_uri)
        if answer.get("iss", server.metadata["issuer"]) != server.metadata["issuer"]:
            raise connector_oauth.unusable(name, "the answer is from another authorization server")
        form = {"grant_type": "authorization_code", "code": answer["code"], "code_verifier": digest(f"pkce:{secret}")}
        try:
            given = await client.tokens(form | {"redirect_uri": redirect_uri, "resource": server.resource})
        except TokenError as error:
            log.error("a connector gave no token", extra={"connector": name, "error": str(error)})
            raise connector_oauth.unusable(
                name, "it gave no token. Try again; the broker's log has the cause"
            ) from None
        tokens = Tokens(client, server.resource, server.metadata.get("revocation_endpoint")).updated(given)

        def save(db: Db) -> None:
            grant.save(db, tokens)
            for task_id in workload.may_wait_for_connection(db, caller.principal):
                tasks.wake(db, task_id)

        await self._store.write(save)

    async def _client(self, grant: Grant, redirect_uri: str) -> tuple[AuthorizationServer, OAuthClient]:
        config = self._runtime_ref.current.config.connectors[grant.connector]
        assert config.oauth and config.url
        server = await connector_oauth.discover(grant.connector, config.url)
        server = server._replace(scopes=config.oauth.scopes or server.scopes)
        if client_id := config.oauth.client_id:
            secret = config.oauth.client_secret.get_secret_value() if config.oauth.client_secret else None
            methods = server.metadata.get("token_endpoint_auth_methods_supported") or []
            # Where the server takes both, some read the client's id only from the form.
            methods = ["client_secret_post"] if "client_secret_post" in methods else methods
        else:
            known = await self._registration(grant.connector, server, redirect_uri)
            client_id, secret = known["client_id"], known.get("client_secret")
            methods = [known["token_endpoint_auth_method"]]
        return server, OAuthClient(server.metadata["token_endpoint"], client_id, secret, methods)

    async def _registration(self, name: str, server: AuthorizationServer, redirect_uri: str) -> Json:
        """One serves everyone, until its secret expires."""
        cipher = Cipher(self._runtime_ref.current.config)
        place = dumps([server.metadata["issuer"], redirect_uri, server.scopes])
        async with leases.held(self._store, place):
            row = await self._store.read(lambda db: db.one("SELECT * FROM connector_clients WHERE id = ?", place))
            if row and (text := cipher.decrypt(row["credentials"], place)):
                known: Json = loads(text)
                if not 0 < (known.get("client_secret_expires_at") or 0) * 1000 <= clock.now_ms():
                    return known
            known = await connector_oauth.register(name, server, redirect_uri)
            sql = (
                "INSERT INTO connector_clients (id, credentials) VALUES (?, ?) "
                "ON CONFLICT (id) DO UPDATE SET credentials = excluded.credentials"
            )
            await self._store.write(lambda db: db.run(sql, place, cipher.encrypt(dumps(known), place)))
            return known

    def _names(self) -> tuple[str, ...]:
        return tuple(name for name, entry in self._runtime_ref.current.config.connectors.items() if entry.oauth)

    def _grant(self, person: str, name: str) -> Grant:
        if name not in self._names():
            detail = f"There is no connector {name[:100]!r} with `oauth`. {suggest(name, self._names())}"
            raise BrokerError(404, "connector_not_found", detail)
        return Grant(self._store, self._runtime_ref.current.config, person, name)

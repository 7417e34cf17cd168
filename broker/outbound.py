"""The one guard for `connect host/NAME`: every address that a user or an agent chose passes here."""

import asyncio
import socket
from collections.abc import Mapping
from dataclasses import dataclass

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from yarl import URL

from broker.config.proxies import proxy_for
from broker.errors import BrokerError
from broker.ledger import audit
from broker.policy import Decision, hosts
from broker.scope import CallScope
from broker.store import Store

MAX_REDIRECTS = 5
MAX_REPLY_BYTES = 5 * 2**20
TIMEOUT_S = 30.0
_REDIRECTS = (301, 302, 303, 307, 308)


@dataclass(frozen=True, slots=True)
class Reply:
    url: str
    """Where the last redirect led."""
    status: int
    headers: Mapping[str, str]
    body: bytes
    truncated: bool
    """The body went on past `max_bytes`."""


async def permitted_addresses(
    store: Store, scope: CallScope, host: str, port: int, *, records_refusal: bool = True
) -> list[str]:
    """Connect to these and never to the name, whose answer may change.

    Raises `BrokerError`: 403 if policy refuses, 422 for what is not a host, 502 if the name does not resolve.
    """
    await scope.read_budget(store)
    # A name is judged before it is looked up, since a look-up can itself carry data out.
    by_name = judge_name(scope, host, port)
    name = by_name.object.removeprefix("host/")
    verdicts = {name: by_name}
    if by_name.allowed and hosts.as_address(name) is None:
        try:
            found = await _resolve(name, port)
        except BrokerError:
            if records_refusal:
                await store.write(audit.record_decisions, scope.task_id, by_name)
            raise
        verdicts = {str(address): _judge_address(scope, by_name, name, address, port) for address in found}
    permitted = [address for address, decision in verdicts.items() if decision.allowed]
    deciding = verdicts[permitted[0] if permitted else next(iter(verdicts))]
    if permitted or records_refusal:
        await store.write(audit.record_decisions, scope.task_id, deciding)
    if not permitted:
        raise refusal(scope, deciding)
    return permitted


def refusal(scope: CallScope, decision: Decision) -> BrokerError:
    """Where no rule speaks of the host, it spells out the one to add."""
    error = decision.refusal()
    if decision.rule is None and decision.unmet is None:
        subject = f"team:{scope.actor.team}" if scope.actor.team else scope.actor.principal
        error.detail = f"{error.detail.removesuffix('.')}: `p, {subject}, connect, {decision.object}, allow`"
    return error


def judge_name(scope: CallScope, host: str, port: int) -> Decision:
    """What can be said without a look-up. It is enough to refuse, but not to connect."""
    try:
        name = hosts.canonical(host)
    except ValueError:
        raise BrokerError(422, "invalid_url", f"{host[:100]!r} is not a host name.") from None
    if not 0 < port < 2**16:
        raise BrokerError(422, "invalid_url", f"{port} is not a port.")
    literal = hosts.as_address(name)
    return _decide(scope, name, port, private=literal is not None and hosts.is_private(literal))


def _decide(scope: CallScope, name: str, port: int, *, private: bool) -> Decision:
    return scope.decide("connect", f"host/{name}", host={"name": name, "port": port, "private": private})


def _judge_address(scope: CallScope, by_name: Decision, name: str, address: hosts.Address, port: int) -> Decision:
    private = hosts.is_private(address)
    by_address = _decide(scope, str(address), port, private=private)
    if by_address.effect == "deny" and by_address.rule:
        return by_address
    if not private:
        return by_name
    if by_address.allowed or hosts.is_metadata(address):
        return by_address
    return _decide(scope, name, port, private=True)


async def _resolve(name: str, port: int) -> list[hosts.Address]:
    try:
        found = await asyncio.get_running_loop().getaddrinfo(name, port, type=socket.SOCK_STREAM)
    except OSError:
        found = []
    if addresses := [address for entry in found if (address := hosts.as_address(str(entry[4][0])))]:
        return addresses
    raise BrokerError(502, "host_unreachable", f"The name {name} does not resolve. Check its spelling.")


def parse_url(text: str, base: URL | None = None) -> URL:
    try:
        url = base.join(URL(text)) if base else URL(text)
        if url.scheme in ("http", "https") and url.raw_host and url.port:
            return url
    except ValueError:
        pass
    raise BrokerError(422, "invalid_url", "Give a whole http:// or https:// address.")


async def request(
    store: Store,
    scope: CallScope | None,
    method: str,
    url: str,
    *,
    headers: Mapping[str, str] | None = None,
    body: bytes | None = None,
    max_bytes: int = MAX_REPLY_BYTES,
    timeout_s: float = TIMEOUT_S,
) -> Reply:
    """Judges every hop. No scope means that the operator configured the address, and then no redirect is followed.

    Raises `BrokerError`: as `permitted_addresses` does, 502 if the exchange fails, and 504 if it takes too long.
    """
    target = parse_url(url)
    try:
        async with asyncio.timeout(timeout_s):
            for _ in range(MAX_REDIRECTS + 1):
                resolver = None
                if scope:
                    resolver = _Pinned(await permitted_addresses(store, scope, target.raw_host or "", target.port or 0))
                reply = await _exchange(resolver, method, target, headers or {}, body, max_bytes)
                # The other redirects would drop the body, and a message that was lost would count as delivered.
                followed = _REDIRECTS if body is None else (307, 308)
                if scope is None or reply.status not in followed or "location" not in reply.headers:
                    return reply
                previous, target = target, parse_url(reply.headers["location"], target)
                if target.origin() != previous.origin():
                    headers = {k: v for k, v in (headers or {}).items() if k.lower() not in ("authorization", "cookie")}
    except TimeoutError:
        raise BrokerError(504, "host_timeout", f"{target.host} did not answer within {timeout_s:g} s.") from None
    except (aiohttp.ClientError, OSError, ValueError) as error:
        # The error's own text quotes the address, whose path may be a secret.
        detail = f"The request to {target.host} failed ({type(error).__name__})."
        raise BrokerError(502, "host_unreachable", detail) from None
    raise BrokerError(502, "too_many_redirects", f"The address redirects more than {MAX_REDIRECTS} times.")


class _Pinned(AbstractResolver):
    def __init__(self, addresses: list[str]) -> None:
        self._addresses = addresses

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        return [
            ResolveResult(
                hostname=host,
                host=address,
                port=port,
                family=socket.AF_INET6 if ":" in address else socket.AF_INET,
                proto=0,
                flags=socket.AI_NUMERICHOST,
            )
            for address in self._addresses
        ]

    async def close(self) -> None:
        pass


async def _exchange(
    resolver: _Pinned | None, method: str, url: URL, headers: Mapping[str, str], body: bytes | None, max_bytes: int
) -> Reply:
    """A connection is never pooled, since the next caller's policy may not permit its address."""
    connector = aiohttp.TCPConnector(resolver=resolver, force_close=True)
    # A proxy would look the name up again, and policy has judged these addresses.
    proxy = None if resolver else proxy_for(str(url))
    async with (
        aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as session,
        session.request(method, url, headers=headers, data=body, allow_redirects=False, proxy=proxy) as response,
    ):
        content = bytearray()
        while len(content) <= max_bytes and (chunk := await response.content.read(max_bytes + 1 - len(content))):
            content += chunk
        return Reply(str(url), response.status, response.headers, bytes(content[:max_bytes]), len(content) > max_bytes)

"""Starts Anthropic's own gateway, which is in the pinned Claude Code, with a spend limit and a person signed in."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx2

from benchmarks import stage
from broker_adapters.cli.claude_code import ClaudeCode
from tests.support import servers

ADMIN_KEY = "made-up-admin-key-of-forty-characters-00"
DEVICE_GRANT = "urn:ietf:params:oauth:grant-type:device_code"


@dataclass
class Gateway:
    """One that is running."""

    url: str
    pid: int
    database_pid: int
    token: str
    ready_s: float


@contextmanager
def running(provider_url: str) -> Iterator[Gateway]:
    with (
        servers.Postgres() as postgres,
        stage.peer([sys.executable, stage.HERE / "peers/identity_provider.py", "{port}"]) as (issuer, _),
        TemporaryDirectory() as folder,
    ):
        config = {
            "listen": {"host": "127.0.0.1", "port": "${PORT}"},
            "oidc": {"issuer": issuer, "client_id": "peer", "client_secret": "made-up"},
            "session": {"jwt_secret": "made-up-" * 5},
            "store": {"postgres_url": postgres.new_database()},
            "upstreams": [{"provider": "anthropic", "base_url": provider_url, "auth": {"api_key": "made-up"}}],
            "admin": {"write_keys": [{"id": "benchmark", "key": ADMIN_KEY}]},
        }
        (path := Path(folder, "gateway.yaml")).write_text(json.dumps(config))
        command = ["env", "PORT={port}", ClaudeCode.package.find(), "gateway", "--config", path]
        allowed = {"CLAUDE_GATEWAY_ALLOW_LOOPBACK": "1"}
        # The first start makes its tables, as the broker's does.
        with stage.peer(command, allowed):
            pass
        started = time.perf_counter()
        with stage.peer(command, allowed) as (url, pid):
            ready_s = time.perf_counter() - started
            yield Gateway(url, pid, postgres.process.pid, _sign_in(url), ready_s)


def _sign_in(url: str) -> str:
    with httpx2.Client(base_url=url, trust_env=False, follow_redirects=True) as client:
        limit = {"scope": {"type": "organization"}, "amount": str(10**8), "period": "monthly"}
        client.post("/v1/organizations/spend_limits", headers={"x-api-key": ADMIN_KEY}, json=limit).raise_for_status()
        device = client.post("/oauth/device_authorization").json()
        client.post("/device", data={"user_code": device["user_code"]}, headers={"Origin": url}).raise_for_status()
        granted = client.post("/oauth/token", data={"grant_type": DEVICE_GRANT, "device_code": device["device_code"]})
        return granted.raise_for_status().json()["access_token"]

"""Helpers that many tests share."""

import json
import os
import time
from contextlib import closing
from decimal import Decimal
from http.client import HTTPConnection
from pathlib import Path

import pytest

from broker.sandbox import bubblewrap

ROOT = Path(__file__).parents[2]
STARTER = ROOT / "broker" / "starter"
SUPPORT = ROOT / "tests" / "support"
SHARED = ROOT.parent / "shared"
"""Outside test data, which is not part of the project."""

# A token costs a round number of nano-dollars, and each bucket a different one.
PRICE = {"input": 1, "cache_read": 0.1, "cache_write": 1.25, "output": 5}

OPEN_POLICY = """\
p, team:support, submit, kind/*, allow
p, team:support, run, executor/*, allow
p, team:support, delegate, executor/*, allow
p, team:support, call, *, allow
p, role:lead, approve, team:support, allow
p, role:finance, read, spend/*, allow
p, role:admin, *, *, allow
g, app, team:support
g, other, team:support
g, lead, role:lead
g, finance, role:finance
g, admin, role:admin
"""


def need(problem):
    """Skips a test whose dependency is missing, except in CI, where that is a failure."""
    if problem:
        (pytest.fail if os.getenv("CI") else pytest.skip)(problem)


def need_sandbox():
    need(bubblewrap.problem())


def need_executor(broker, name):
    from broker.ops.reload import load_runtime

    need(load_runtime(broker.config_path).executors[name].problem)


def eventually(probe, timeout_s=60):
    """Returns the first true value of `probe`."""
    deadline = time.monotonic() + timeout_s
    while not (value := probe()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def hanging_up(client, path, body, headers=None):
    """Posts at once, and hangs up at the end of the `with`. A timeout could come before a busy server had read it."""
    connection = HTTPConnection(client.base_url.host, client.base_url.port)
    connection.request("POST", path, json.dumps(body), {**client.headers, **(headers or {})})
    return closing(connection)


def submit(broker, input="Do it.", *, wait=60, by="app", **request):
    reply = broker.client(by).post(f"/v1/tasks?wait={wait}", json={"input": input, **request})
    assert reply.status_code == 201, reply.text
    return reply.json()


def refresh(broker, task, wait=60):
    return broker.client(task["principal"]).get(f"/v1/tasks/{task['id']}?wait={wait}").json()


def ended(broker, task):
    return eventually(lambda: (now := refresh(broker, task))["ended_at"] and now)


def items(client, path, **params):
    found = []
    while True:
        reply = client.get(path, params=params)
        assert reply.status_code == 200, reply.text
        found += reply.json()["items"]
        if not reply.json()["next"]:
            return found
        params["cursor"] = reply.json()["next"]


def new_session(broker, name="s1", by="app"):
    """Makes one model call in the session, and returns its id."""
    client, body = broker.client(by), {"model": "fast", "messages": [{"role": "user", "content": "Hi"}]}
    client.post("/llm/v1/chat/completions", json=body, headers={"Broker-Session": name}).raise_for_status()
    return items(client, "/v1/sessions", name=name, principal=by)[0]["id"]


def events_of(broker, task, type=None):
    found = items(broker.client(task["principal"]), f"/v1/tasks/{task['id']}/events")
    return [event for event in found if type in (None, event["type"])]


def file_of(broker, task, path):
    reply = broker.client(task["principal"]).get(f"/v1/tasks/{task['id']}/files/{path}")
    return reply.text if reply.status_code == 200 else None


def ledger(broker, type=None, **params):
    return [row for row in items(broker.client("admin"), "/v1/ledger", **params) if type in (None, row["type"])]


def total(rows):
    return sum(Decimal(row["cost_usd"]) for row in rows)


def billed(provider):
    """What the provider would invoice at PRICE."""
    nano = sum(
        1000 * s.turn.input_tokens
        + 100 * s.turn.cache_read_tokens
        + 1250 * s.turn.cache_write_tokens
        + 5000 * s.output_tokens
        for s in provider.served
    )
    return Decimal(nano) / 10**9


def sql(broker, query, *params):
    from broker.config.load import load_config
    from broker.store import write_once

    return write_once(load_config(broker.config_path), lambda db: [dict(row) for row in db.all(query, *params)])


def assert_nothing_held(broker):
    assert sql(broker, "SELECT * FROM holds") == []
    assert sql(broker, "SELECT * FROM balances WHERE held <> 0") == []

"""Connectors as the person, against the official SDK's server."""

import json
from itertools import count
from types import SimpleNamespace

import pytest
from mcp.shared.auth import OAuthClientInformationFull

from broker.identity import keys
from broker.routing.executors import adapter_class
from broker.testing import Turn, calls, says
from broker.util import clock
from tests.support import ended, events_of, items, need, need_sandbox, oauth_server, refresh, sql, submit
from tests.support.sign_in import browser, link, reconfigure, send_form


@pytest.fixture
def accounts():
    with oauth_server.serving() as accounts:
        yield accounts


@pytest.fixture
def broker(accounts, start, provider):
    def script(asked):
        if asked.tool_results and "connected" not in asked.tool_results[-1]:
            return says(" ".join(result.splitlines()[1] for result in asked.tool_results))
        wanted = "notes__debug" if "Debug" in asked.prompt else "notes__mine"
        if wanted not in asked.tools:
            return calls("notes__connect_account", {})
        return Turn(tool_calls=[(wanted, {})] * (3 if "Thrice" in asked.prompt else 1))

    provider.script = script
    notes = {"url": f"{accounts.url}/mcp", "oauth": True, "reads": ["mine"]}
    return start("p, app, impersonate, other, allow\n", connectors={"notes": notes})


def connect(broker, principal, name):
    person = browser(broker, principal)
    consent = person.get(link(person.get("/account"), "Connect"))
    return person.get(consent.url, params={"name": name}) if consent.is_success else consent


def is_connected(broker, principal="app"):
    [connection] = items(broker.client(principal), "/v1/connections")
    return connection["connected_at"] is not None


def test_a_task_waits_until_its_person_has_connected(broker, accounts):
    task = submit(broker)
    assert (task["waiting_for"], task["waiting"]["connector"]) == ("connection", "notes")
    assert "/account" in browser(broker, "app").get(f"/tasks/{task['id']}").text.partition("Waiting for")[2]
    connect(broker, "other", "bob")
    assert "access_denied" in connect(broker, "app", "").text
    assert refresh(broker, task)["waiting_for"] == "connection"
    assert "is connected" in connect(broker, "app", "alice").text
    assert ended(broker, task)["output"].endswith("The notes of alice.")
    assert submit(broker, by="other")["output"] == submit(broker, on_behalf_of="other")["output"] == "The notes of bob."
    assert len(accounts.clients) == 1


def test_no_token_is_stored_in_the_clear_or_reaches_an_agent(broker, accounts, provider):
    connect(broker, "app", "alice")
    task = submit(broker, "Debug.")
    assert task["output"] == "You sent [redacted]."
    stored = [sql(broker, f"SELECT * FROM {table}") for table in ("connector_grants", "connector_clients", "audit")]
    seen = json.dumps([stored, events_of(broker, task), [asked.body for asked in provider.asked]])
    secrets = [*accounts.issued, *(client.client_secret for client in accounts.clients.values())]
    assert [secret for secret in secrets if secret in seen] == []
    sql(broker, "UPDATE connector_grants SET principal = 'other' RETURNING principal")
    assert not is_connected(broker, "other")


def test_tokens_are_renewed_one_at_a_time_and_an_ended_grant_is_waited_for(broker, accounts):
    accounts.lifetime_s = 1
    connect(broker, "app", "alice")
    accounts.lifetime_s = 3600
    assert submit(broker)["output"] == "The notes of alice."
    accounts.access.clear()
    assert submit(broker, "Thrice.")["output"].count("The notes of alice.") == 3
    assert len(accounts.issued) == 6
    accounts.access.clear()
    accounts.refresh.clear()
    assert "Call it again" in submit(broker)["output"]
    assert submit(broker)["waiting_for"] == "connection"


@pytest.mark.parametrize("by", ["app", "admin"])
def test_disconnecting_revokes_the_grant(broker, accounts, by):
    connect(broker, "app", "alice")
    assert broker.client("other").delete("/v1/connections/notes?principal=app").status_code == 403
    if by == "app":
        send_form(browser(broker, "app"), "/connections/notes/end").raise_for_status()
    else:
        broker.client("admin").delete("/v1/connections/notes?principal=app").raise_for_status()
    assert (accounts.access, accounts.refresh, is_connected(broker)) == ({}, {}, False)
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "notes.mine"}}
    direct = broker.client("app").post("/mcp", json=call, headers={"Accept": "application/json, text/event-stream"})
    assert "app has to connect their notes account first" in direct.text


def test_a_consent_counts_only_in_the_browser_that_asked_for_it(broker):
    asker, other = browser(broker, "app"), browser(broker, "other")
    assert other.get(link(asker.get("/account"), "Connect")).url.path == "/account"
    consent = asker.get(link(asker.get("/account"), "Connect"))
    assert other.get(consent.url, params={"name": "bob"}).status_code == 403
    assert not (is_connected(broker) or is_connected(broker, "other"))


def test_a_grant_goes_to_no_new_address(broker, accounts):
    connect(broker, "app", "alice")
    with oauth_server.serving(registers=False) as moved:
        notes = {"url": f"{moved.url}/mcp", "oauth": True}
        reconfigure(broker, connectors={"notes": notes})
        task = submit(broker)
        assert task["waiting_for"] == "connection"
        assert "set connectors.notes.oauth.client_id" in connect(broker, "app", "alice").text

        client = {"client_id": "known", "client_secret": "made-up-secret-1"}
        moved.clients["known"] = OAuthClientInformationFull(
            **client,
            redirect_uris=[f"{broker.url}/connections/notes/callback"],
            scope="notes",
            token_endpoint_auth_method="client_secret_post",
        )
        reconfigure(broker, connectors={"notes": notes | {"oauth": client}})
        connect(broker, "app", "carol")
        assert ended(broker, task)["output"].endswith("The notes of carol.")


def test_a_cli_agent_waits_and_then_has_the_tools(accounts, start, provider):
    need_sandbox()
    need(adapter_class("claude-code")().problem())

    def script(asked):
        if "The notes of" in str(asked.tool_results):
            return says(asked.tool_results[-1])
        return calls(next(name for name in asked.tools if name.endswith(("_mine", "_connect_account"))), {})

    provider.script, executors = script, {"agent": {"adapter": "claude-code", "model": "fast"}}
    broker = start(
        api="anthropic", executors=executors, connectors={"notes": {"url": f"{accounts.url}/mcp", "oauth": True}}
    )
    task = submit(broker)
    assert task["waiting_for"] == "connection"
    connect(broker, "app", "alice")
    assert "The notes of alice." in ended(broker, task)["output"]


@pytest.mark.parametrize(
    ("event", "is_kept"), [("signs out", True), ("key rotated", True), ("key revoked", False), ("sign-in ended", False)]
)
def test_nobody_can_use_the_grant_of_someone_whose_access_was_taken_away(broker, monkeypatch, event, is_kept):
    connect(broker, "other", "bob")
    # As on a busy machine, time passes between any two statements.
    now_ms, delays_ms = clock.now_ms, count(step=200)
    monkeypatch.setattr(keys, "clock", SimpleNamespace(now_ms=lambda: now_ms() + next(delays_ms), to_iso=clock.to_iso))
    admin = broker.client("admin")
    [key], [sign_in] = (items(admin, f"/v1/{path}", principal="other") for path in ("keys", "sign-ins"))
    if event == "key rotated":
        admin.post(f"/v1/keys/{key['id']}/rotate", json={"grace_s": 0}).raise_for_status()
    elif event == "key revoked":
        admin.post(f"/v1/keys/{key['id']}/revoke").raise_for_status()
        admin.post("/v1/keys", json={"principal": "other"}).raise_for_status()
    else:
        ender = broker.client("other") if event == "signs out" else admin
        ender.post(f"/v1/sign-ins/{sign_in['id']}/end").raise_for_status()
    task = submit(broker, on_behalf_of="other")
    assert (task["output"], task["waiting_for"]) == (("The notes of bob.", None) if is_kept else (None, "connection"))


def test_a_grant_waits_while_its_persons_single_sign_on_is_stale(broker):
    connect(broker, "app", "alice")
    sql(broker, "INSERT INTO people (principal, roles, issued_ms) VALUES ('app', '[]', 0) RETURNING principal")
    assert not is_connected(broker)
    sql(broker, "UPDATE people SET issued_ms = ? RETURNING principal", clock.now_ms())
    assert is_connected(broker)

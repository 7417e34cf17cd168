"""Sessions in the ledger, the API and the console."""

from decimal import Decimal

import pytest

from broker.config.operations import RetentionConfig
from broker.ops import retention
from broker.testing import calls
from broker.util import clock
from tests.console.test_console import browser
from tests.sessions.conftest import RULES, decide, pending
from tests.sessions.test_hooks import hook
from tests.sessions.test_replies import NO_WAIT, post
from tests.support import billed, items, ledger, new_session, sql

CLAUDE = {"User-Agent": "claude-cli/2.1.358", "X-Claude-Code-Session-Id": "s1"}


@pytest.fixture
def broker(start):
    budgets = {"all": {"for": "*", "limit_usd": 100}, "support": {"for": "team:support", "limit_usd": 10}}
    return start(RULES, executors={}, budgets=budgets)


def charges(broker, by, **filters):
    report = items(broker.client("finance"), "/v1/spend", by=by, **filters)
    return {tuple(row[name] for name in by.split(",")): row["charges"] for row in report}


def test_cost_is_split_by_session_client_and_repository(broker, provider):
    post(broker, headers=CLAUDE | {"Broker-Repo": "https://me:made-up@git.example/shop?token=made-up"})
    post(broker, headers=CLAUDE | {"Broker-Labels": "project=x"})
    post(broker, headers={"Broker-Session": "caf%C3%A9", "Broker-Client": "till", "session-id": "passed over"})
    post(broker, headers={"Broker-Labels": "project=x"})
    post(broker)

    assert charges(broker, "session") == {("s1",): 2, ("café",): 1, (None,): 2}
    assert charges(broker, "client") == {("claude-code",): 2, ("till",): 1, (None,): 2}
    assert charges(broker, "repo", session="s1") == {("https://git.example/shop",): 1, (None,): 1}
    assert charges(broker, "label:project") == {("x",): 2, (None,): 3}
    assert charges(broker, "label:project", session="") == {("x",): 1, (None,): 1}
    assert charges(broker, "session", label="project=") == {("s1",): 1, ("café",): 1, (None,): 1}
    assert [row["client"] for row in ledger(broker, session="s1")] == ["claude-code"] * 2
    assert broker.client("finance").get("/v1/ledger/export?format=jsonl&session=s1").text.count("\n") == 2
    newer, older = items(broker.client("app"), "/v1/sessions", limit=1)
    assert (newer["name"], older["model_calls"], older["repo"]) == ("café", 2, "https://git.example/shop")
    assert Decimal(older["cost_usd"]) == billed(provider) * 2 / 5

    assert broker.client("admin").get("/v1/ledger/verify").json()["ok"]
    sql(broker, "UPDATE ledger SET session = '', client = '' WHERE session = 'café' RETURNING seq")
    assert "has been changed" in broker.client("admin").get("/v1/ledger/verify").json()["fault"]["problem"]


def test_a_reply_says_what_is_left_of_the_tightest_budget(broker, provider):
    headers = post(broker).headers
    assert (headers["broker-budget"], Decimal(headers["broker-budget-remaining-usd"])) == (
        "support",
        10 - billed(provider),
    )


def test_a_header_that_cannot_be_stored_is_refused(broker):
    assert "Broker-Session" in post(broker, headers={"Broker-Session": "a%00b"}).json()["error"]["message"]
    assert post(broker, headers={"session-id": "x" * 500}).status_code == 200


def test_calls_are_shown_only_to_those_who_may_read_the_work(broker):
    mine, theirs = new_session(broker), new_session(broker, by="other")
    hook(broker, "Bash", {"command": "rm <b>x</b>"})
    hook(broker, "Bash", {"command": "git push"}, headers=NO_WAIT)
    assert f'href="/sessions/{mine}"' in browser(broker, "admin").get("/approvals").text
    decide(broker, *pending(broker))

    found = items(broker.client("app"), f"/v1/sessions/{mine}/calls", limit=1)
    assert [(call["args"]["command"], call["effect"], call["approval_status"]) for call in found] == [
        ("git push", "ask", "approved"),
        ("rm <b>x</b>", "deny", None),
    ]
    assert items(broker.client("other"), f"/v1/sessions/{theirs}/calls") == []
    assert [session["id"] for session in items(broker.client("other"), "/v1/sessions")] == [theirs]
    assert "rm &lt;b&gt;x" in browser(broker, "app").get(f"/sessions/{mine}").text
    for_finance = browser(broker, "finance").get(f"/sessions/{mine}")
    assert for_finance.status_code == 200 and "git push" not in for_finance.text
    assert mine in browser(broker, "finance").get("/sessions?principal=app").text


@pytest.mark.parametrize("way", ["session", "calls_of", "retention"])
def test_what_a_session_said_is_erased(broker, provider, monkeypatch, way):
    provider.script = [calls("refund", {"amount": 500, "to": "Ada Quill"})]
    post(broker, headers=CLAUDE | NO_WAIT)
    [session] = items(broker.client("app"), "/v1/sessions")

    def stored():
        return [
            table
            for table in ("audit", "approvals", "kept_replies")
            if "Quill" in str(sql(broker, f"SELECT * FROM {table}"))
        ]

    assert len(stored()) == 3
    if way == "session":
        assert broker.client("admin").post("/v1/erasures", json={"session": session["id"]}).is_success
    elif way == "calls_of":
        post(broker, headers=NO_WAIT)
        for principal, erased in (("other", []), ("app", ["app"])):
            assert len(stored()) == 3
            assert broker.client("admin").post("/v1/erasures", json={"calls_of": principal}).json()["erased"] == erased
    else:
        later = clock.now_ms() + 3 * 86_400_000
        monkeypatch.setattr(clock, "now_ms", lambda: later)
        broker.run(retention.prune(broker.services.store, broker.services.storage, RetentionConfig(payload_days=2)))
    assert stored() == []
    assert [call["args"] for call in items(broker.client("app"), f"/v1/sessions/{session['id']}/calls")] == [None]
    assert broker.client("admin").get("/v1/ledger/verify").json()["ok"]

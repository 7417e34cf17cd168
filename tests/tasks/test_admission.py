from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from tests.support import agents, ledger, sql, submit

LOOP = {"adapter": "loop", "model": "fast"}


def refusal(broker, by="app", **request):
    reply = broker.client(by).post("/v1/tasks", json={"input": "Do it."} | request)
    assert reply.headers["content-type"] == "application/problem+json"
    return reply.status_code, reply.json()["code"], reply.json()["detail"]


def test_input_alone_is_enough(broker):
    task = submit(broker)
    assert (task["status"], task["output"], task["outcome"], task["team"]) == (
        "succeeded",
        "Done.",
        "unverified",
        "support",
    )
    assert task["cost_usd"] == "0.0002"


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer hbk_wrong"}, {"Authorization": "Basic eDp5"}])
def test_an_unknown_caller_is_refused(broker, headers):
    reply = httpx2.post(f"{broker.url}/v1/tasks", json={"input": "x"}, headers=headers)
    assert (reply.status_code, reply.json()["code"]) == (401, "unauthenticated")


def test_keys_are_stored_hashed(broker):
    assert broker.key("app") not in str(sql(broker, "SELECT * FROM api_keys"))


def test_a_denial_names_its_rule_and_is_recorded(start, provider):
    broker = start("p, app, submit, kind/*, deny, task.max_cost_usd > 5")
    status, code, detail = refusal(broker, limits={"max_cost_usd": 6})
    assert (status, code) == (403, "policy_denied")
    assert "policy.csv:13" in detail
    assert sql(broker, "SELECT action, effect FROM audit WHERE type = 'decision'") == [
        {"action": "submit", "effect": "deny"}
    ]
    assert refusal(broker, by="stranger")[0] == 403
    assert provider.asked == []


@pytest.mark.parametrize(
    ("request_", "named"),
    [
        ({"input": ""}, "input"),
        ({"inptu": "x"}, "inptu"),
        ({"limits": {"max_cost": 1}}, "limits.max_cost"),
        ({"limits": {"max_cost_usd": -1}}, "limits.max_cost_usd"),
        ({"limits": {"max_cost_usd": 1000}}, "max_limits.max_cost_usd"),
        ({"executor": "lop"}, "Did you mean 'loop'"),
        ({"kind": "a/b"}, "kind"),
        ({"files": {"../x": ""}}, "outside the workspace"),
        ({"files": {"/etc/x": ""}}, "outside the workspace"),
        ({"files": {"a": "", "a/b": ""}}, "folder"),
        ({"labels": {str(n): "" for n in range(17)}}, "labels"),
    ],
)
def test_a_bad_request_names_its_fault(broker, request_, named):
    status, _, detail = refusal(broker, **request_)
    assert status == 422
    assert named in detail
    assert sql(broker, "SELECT id FROM tasks") == []


def test_a_body_that_is_not_a_json_object_is_refused(broker):
    for body in (b"{", b"[]", b"\xff", b"[" * 100_000, b'{"input": "\\ud800"}'):
        assert broker.client("app").post("/v1/tasks", content=body).json()["code"] == "invalid_json"
    assert broker.client("app").post("/v1/tasks", content=b" " * (33 * 2**20)).status_code == 413


def test_an_idempotency_key_makes_one_task(broker, provider):
    def post(by="app", input="x"):
        return broker.client(by).post("/v1/tasks?wait=60", json={"input": input}, headers={"Idempotency-Key": "k"})

    broker.client("app")
    with ThreadPoolExecutor(8) as pool:
        ids = set(pool.map(lambda _: post().json()["id"], range(8)))
    assert len(ids) == len(provider.served) == 1
    assert post(input="y").json()["code"] == "idempotency_key_reused"
    assert post(by="other").json()["id"] not in ids


def test_the_first_matching_route_gives_its_first_allowed_executor(start):
    broker = start(
        "p, other, run, executor/b, deny",
        executors={"a": LOOP, "b": LOOP, "c": LOOP},
        routes=[{"kind": "code", "executors": ["b", "c"]}, {"executors": ["a"]}],
    )
    assert submit(broker)["executor"] == "a"
    assert submit(broker, kind="code")["executor"] == "b"
    assert submit(broker, kind="code", by="other")["executor"] == "c"
    assert refusal(broker, by="other", executor="b")[0] == 403


def test_an_ungated_executor_needs_delegate_by_name(start):
    status, _, detail = refusal(start(executors={"remote": agents.MCP}), by="admin")
    assert status == 403
    assert "delegate executor/remote" in detail


def test_files_are_not_handed_to_an_executor_without_a_workspace(start):
    assert refusal(start(executors={"remote": agents.MCP}), files={"a": "b"})[1] == "workspace_unsupported"


def test_a_task_belongs_to_one_team_and_gets_only_its_grants(start):
    broker = start("g, app, team:sales\np, team:sales, submit, kind/*, allow")
    assert refusal(broker)[1] == "team_required"
    assert refusal(broker, team="legal")[1] == "not_in_team"
    assert "run executor/loop" in refusal(broker, team="sales")[2]
    assert submit(broker, team="support")["status"] == "succeeded"


def test_the_callers_trace_goes_on(broker):
    trace_id = "ab" * 16
    headers = {"traceparent": f"00-{trace_id}-{'cd' * 8}-01"}
    task = broker.client("app").post("/v1/tasks?wait=60", json={"input": "x"}, headers=headers).json()
    assert {task["trace_id"], *(row["trace_id"] for row in ledger(broker))} == {trace_id}

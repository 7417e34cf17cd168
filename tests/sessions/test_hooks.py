import sys

import httpx2
import pytest

from tests.sessions.conftest import RULES, decide, judged, pending
from tests.support import SUPPORT, hanging_up, items

SHELLS = {"claude": "Bash", "codex": "Bash", "gemini": "run_shell_command", "opencode": "bash", "pi": "bash"}


@pytest.fixture
def broker(start):
    return start(RULES, executors={})


def hook(broker, tool, args, agent="claude", by="app", session="s1", headers=None, **more):
    """The reason for a refusal, or None."""
    is_plugin = agent in ("opencode", "pi")
    names = ("session", "tool", "args") if is_plugin else ("session_id", "tool_name", "tool_input")
    body = dict(zip(names, (session, tool, args), strict=True)) | more
    reply = broker.client(by).post(f"/llm/hooks/{agent}", json=body, headers=headers)
    assert reply.status_code == 200, reply.text
    match agent, reply.json():
        case "opencode" | "pi", {"allow": bool(allow), "reason": reason}:
            return None if allow else reason
        case "gemini", {"decision": "deny", "reason": reason}:
            return reason
        case "claude" | "codex", {"hookSpecificOutput": {"permissionDecision": "deny"} as output}:
            return output["permissionDecisionReason"]
    assert reply.json() == {} and not is_plugin
    return None


def test_each_agent_is_answered_in_its_own_format(broker):
    for agent, shell in SHELLS.items():
        assert hook(broker, shell, {"command": "ls"}, agent) is None
        assert "args.command.startsWith('rm')" in hook(broker, shell, {"command": "rm -rf /"}, agent)
    assert judged(broker) == [("tool/shell", "allow"), ("tool/shell", "deny")] * len(SHELLS)
    assert broker.client("admin").get("/v1/ledger/verify").json()["ok"]


def test_a_callers_own_tools_need_no_allow_and_wildcards_spare_its_functions(start):
    broker = start(policy="p, guest, call, tool/*, deny\np, admin, *, *, allow\n", executors={})
    assert hook(broker, "Bash", {"command": "ls"}) is None
    assert hook(broker, "Bash", {"command": "ls"}, by="guest")
    assert hook(broker, "TodoWrite", {"todos": []}, by="guest") is None
    assert judged(broker) == [("tool/shell", "deny")]


def test_explain_and_diff_know_that_own_tools_need_no_allow(start):
    admin = "p, admin, *, *, allow\n"
    broker = start(policy=admin + "p, app, call, tool/shell, ask\n", executors={})
    hook(broker, "Bash", {"command": "ls"}, headers={"Broker-Wait": "0"})

    def effect(tool, **context):
        question = {"principal": "app", "action": "call", "object": f"tool/{tool}", "context": context}
        return broker.client("admin").post("/v1/policy/explain", json=question).json()["effect"]

    assert [effect("shell"), effect("shell", session={}), effect("client.refund")] == ["deny", "ask", "allow"]
    [change] = broker.client("admin").post("/v1/policy/diff", json={"files": {"a.csv": admin}}).json()["changes"]
    assert (change["object"], change["was"], change["becomes"]) == ("tool/shell", "ask", "allow")


def test_paths_are_judged_from_the_agents_folder(broker):
    edit = {"file_path": "/home/me/shop/src/../secrets/key", "old_string": "a", "new_string": "b"}
    assert hook(broker, "Edit", edit, cwd="/home/me/shop")
    assert hook(broker, "Edit", edit)
    assert hook(broker, "Edit", edit, cwd="/home/me") is None
    patch = "*** Begin Patch\n*** Add File: a\n+a\n*** Add File: secrets/b\n+b\n*** End Patch"
    assert hook(broker, "apply_patch", {"command": patch}, "codex", cwd="/home/me/shop")


@pytest.mark.parametrize("decision", ["approve", "deny"])
def test_an_ask_waits_for_a_person(broker, pool, decision):
    waiting = pool.submit(hook, broker, "Bash", {"command": "git push", "description": "Push"})
    [approval] = pending(broker)
    assert (approval["tool"], approval["args"], approval["task_id"]) == ("shell", {"command": "git push"}, None)
    assert (approval["session"]["name"], approval["session"]["client"]) == ("s1", "claude-code")
    own = broker.client("app").post(f"/v1/approvals/{approval['id']}", json={"decision": "approve"})
    assert own.status_code == 403
    decide(broker, approval, decision, reason="Not today")
    assert waiting.result() is None if decision == "approve" else "lead refused this: Not today" in waiting.result()
    assert judged(broker) == [("tool/shell", "ask")]


def test_a_later_approval_lets_the_same_call_through_once(broker):
    def push(command="git push", **more):
        return hook(broker, "Bash", {"command": command}, headers={"Broker-Wait": "0"}, **more)

    reason = push()
    assert push() == reason
    [approval] = pending(broker)
    assert approval["id"] in reason
    decide(broker, approval)
    assert push("git push --force") and push(by="other") and push(session="s2")
    assert push() is None
    assert approval["id"] not in push()


def test_an_approval_is_not_spent_on_a_hook_that_has_gone(broker):
    body = {"session_id": "s1", "tool_name": "Bash", "tool_input": {"command": "git push"}}
    with hanging_up(broker.client("app"), "/llm/hooks/claude", body):
        [approval] = pending(broker)
    decide(broker, approval)
    assert hook(broker, "Bash", {"command": "git push"}, headers={"Broker-Wait": "0"}) is None
    assert items(broker.client("lead"), "/v1/approvals") == []


def test_faults_are_refusals_since_agents_run_the_tool_after_an_error(broker):
    assert "tool_name" in hook(broker, None, {})
    assert "not in team" in hook(broker, "Bash", {"command": "ls"}, headers={"Broker-Team": "sales"})
    assert hook(broker, "Bash", {"command": 7})
    assert "over 1000 files" in hook(broker, "apply_patch", {"command": "*** Add File: a\n" * 1001}, "codex")
    assert httpx2.post(f"{broker.url}/llm/hooks/claude", json={}, trust_env=False).status_code == 401
    assert "'claude'" in broker.client("app").post("/llm/hooks/claud", json={}).json()["detail"]


def test_a_connector_that_a_session_calls_is_judged_once_and_can_be_approved(start):
    shop = {"shop": {"command": [sys.executable, str(SUPPORT / "shop_server.py")]}}
    broker = start("p, *, call, tool/shop.refund, ask\np, *, call, tool/client.*, deny\n", connectors=shop)

    def refund():
        assert hook(broker, "mcp__broker__shop_refund", {"order": 7}) is None
        call = {"name": "shop.refund", "arguments": {"order": 7}}
        headers = {"Accept": "application/json, text/event-stream", "Broker-Session": "s1"}
        body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call}
        return broker.client("app").post("/mcp", json=body, headers=headers).text

    assert "waits for a person" in refund()
    decide(broker, *pending(broker))
    assert "Order 7 is refunded." in refund()
    assert "waits for a person" in refund()


def test_policy_can_refuse_a_session_that_has_no_hook(start):
    broker = start("p, *, call, model/*, deny, !session.hooked\n")
    body = {"model": "fast", "messages": [{"role": "user", "content": "Hi"}]}
    client = broker.client("app")
    assert client.post("/llm/v1/chat/completions", json=body).status_code == 403
    assert client.post("/llm/v1/chat/completions", json=body, headers={"Broker-Hook": "1"}).status_code == 200
    assert client.post("/v1/tasks?wait=60", json={"input": "Hi"}).json()["status"] == "succeeded"

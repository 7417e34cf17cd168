"""Who gets through each route. Every route of the app needs a line here, and test_routes.py holds it to that.

The path's parameters name things of `app`: a task that waits for approval, its approval, a file, a memory and a key.
A caller who is not listed must get 401, 403 or 404. A listed one must get a 2xx, or the status given as `answers`.
"""

from typing import Any, NamedTuple

STRANGERS = {"nobody", "made-up key", "revoked key"}
AGENT = {"task token"}
ADMIN = {"admin"}
OWNER = {"app", "admin"}
WORKERS = {"app", "other", "admin"}
KEYS = {"app", "other", "lead", "finance", "admin", "roleless"}
EVERYONE = STRANGERS | AGENT | KEYS

CHAT = {"model": "fast", "max_tokens": 300, "messages": [{"role": "user", "content": "x"}]}
MESSAGES = CHAT | {"model": "anthropic"}
RESPONSES = {"model": "fast", "input": "x"}
GEMINI = {"contents": [{"role": "user", "parts": [{"text": "x"}]}]}


class Access(NamedTuple):
    callers: set[str]
    body: Any = None
    query: str = ""
    answers: int | None = None
    ended: bool = False
    """It needs a task that has ended."""


ACCESS = {
    "GET /healthz": Access(EVERYONE),
    "GET /readyz": Access(EVERYONE),
    "GET /openapi.json": Access(EVERYONE),
    "GET /metrics": Access(ADMIN),
    "GET /v1/nodes": Access(ADMIN),
    "POST /agent/mcp": Access(AGENT, {"jsonrpc": "2.0", "id": 1, "method": "ping"}),
    # Tasks
    "POST /v1/tasks": Access(WORKERS, {"input": "x", "kind": "held"}),
    "GET /v1/tasks": Access(KEYS),
    "GET /v1/tasks/{id}": Access(OWNER),
    "GET /v1/tasks/{id}/events": Access(OWNER),
    "GET /v1/tasks/{id}/files": Access(OWNER),
    "GET /v1/tasks/{id}/files/{path:path}": Access(OWNER),
    "GET /v1/tasks/{id}/archive": Access(OWNER, answers=410),
    "GET /v1/tasks/{id}/changes": Access(OWNER),
    "GET /v1/tasks/{id}/patch": Access(OWNER),
    "POST /v1/tasks/{id}/cancel": Access(OWNER),
    "POST /v1/tasks/{id}/resume": Access(ADMIN, answers=409),
    "POST /v1/erasures": Access(ADMIN, {"labels": {"customer": "none"}}),
    "POST /v1/tasks/{id}/messages": Access(OWNER, {"text": "x"}),
    "GET /v1/tasks/{id}/todos": Access(OWNER),
    "PUT /v1/tasks/{id}/todos": Access(OWNER, {"todos": []}),
    "GET /v1/tasks/{id}/steps": Access(OWNER),
    "POST /v1/tasks/{id}/feedback": Access(OWNER, {"accepted": True}, ended=True),
    "POST /v1/tasks/{id}/rerun": Access(OWNER, ended=True),
    "GET /v1/memories": Access(KEYS),
    "DELETE /v1/memories/{id}": Access(OWNER),
    # Routing
    "POST /v1/routes/preview": Access(WORKERS, {"input": "x"}),
    "GET /v1/outcomes": Access(KEYS),
    "GET /v1/playbooks": Access(KEYS),
    "GET /v1/executors": Access(KEYS),
    "GET /v1/schedules": Access(KEYS),
    # Approvals and notifications
    "GET /v1/approvals": Access(KEYS),
    "GET /v1/approvals/count": Access(KEYS),
    "GET /v1/approvals/{id}": Access(OWNER | {"lead"}),
    "POST /v1/approvals/{id}": Access({"lead", "admin"}, {"decision": "deny"}),
    "GET /v1/notifications": Access(KEYS),
    "GET /v1/webhook-secret": Access(KEYS),
    "POST /v1/webhook-secret/rotate": Access(KEYS),
    # Sessions and pauses
    "GET /v1/sessions": Access(KEYS),
    "GET /v1/sessions/{id}": Access(OWNER | {"finance"}),
    "GET /v1/sessions/{id}/calls": Access(OWNER),
    "GET /v1/pauses": Access(ADMIN),
    "POST /v1/pauses": Access(ADMIN, {"for": "roleless"}),
    "POST /v1/pauses/end": Access(ADMIN, {"for": "roleless"}),
    # Identity and policy
    "GET /v1/me": Access(KEYS),
    "GET /v1/keys": Access(ADMIN),
    "GET /v1/keys/{id}": Access(ADMIN),
    "POST /v1/teams": Access(ADMIN, {"name": "support"}, answers=422),
    "POST /v1/keys": Access(ADMIN, {"principal": "new"}),
    "POST /v1/keys/{id}/rotate": Access(ADMIN, {}),
    "POST /v1/keys/{id}/revoke": Access(ADMIN),
    "GET /v1/people": Access(ADMIN),
    "GET /v1/sign-ins": Access(KEYS),
    "POST /v1/sign-ins/{id}/end": Access(OWNER),
    "GET /v1/links": Access(KEYS),
    "PUT /v1/links/{service}": Access(KEYS, {"name": "ana"}, answers=404),
    "DELETE /v1/links/{service}": Access(KEYS),
    "POST /hooks/{name}": Access(EVERYONE, answers=404),
    "GET /v1/connections": Access(KEYS),
    "DELETE /v1/connections/{name}": Access(KEYS, answers=404),
    "GET /.well-known/oauth-authorization-server": Access(EVERYONE),
    "POST /oauth/device_authorization": Access(EVERYONE),
    "POST /oauth/token": Access(EVERYONE, answers=400),
    "POST /oauth/revoke": Access(EVERYONE),
    "GET /v1/policy": Access(ADMIN),
    "POST /v1/policy/explain": Access(OWNER, {"principal": "app", "action": "admin", "object": "keys"}),
    "POST /v1/policy/diff": Access(ADMIN, {"files": {"draft.csv": "p, *, *, *, deny"}}),
    "POST /v1/policy/review": Access(ADMIN, {"files": {"draft.csv": "p, *, *, *, deny"}}),
    "PUT /v1/policy": Access(ADMIN, {"files": {"draft.csv": "p, *, *, *, allow"}, "base": "stale"}, answers=409),
    "GET /v1/policy/versions": Access(ADMIN),
    "GET /v1/policy/versions/{number}": Access(ADMIN),
    "POST /v1/policy/versions/{number}/restore": Access(ADMIN, {"base": "stale"}, answers=409),
    "GET /v1/audit/export": Access(ADMIN),
    "GET /v1/audit": Access(ADMIN),
    # Money
    "GET /v1/ledger": Access(KEYS),
    "GET /v1/ledger/export": Access(KEYS),
    "GET /v1/ledger/head": Access(ADMIN | {"finance"}),
    "GET /v1/ledger/verify": Access(ADMIN | {"finance"}),
    "POST /v1/ledger/reconcile": Access(
        ADMIN | {"finance"}, {"provider": "fast", "lines": [{"day": "2025-01-01", "cost_usd": 0}]}
    ),
    "GET /v1/spend": Access(KEYS),
    "GET /v1/spend/tasks": Access(KEYS),
    "GET /v1/budgets": Access(KEYS),
    "PUT /v1/budgets/{name}": Access(ADMIN, {"for": "*", "limit_usd": 1, "base": "stale"}, answers=409),
    "DELETE /v1/budgets/{name}": Access(ADMIN, answers=409),
    "POST /v1/top-ups/{id}/undo": Access(ADMIN),
    "POST /v1/budgets/{name}/requests": Access(KEYS, {"amount_usd": 1}),
    "POST /v1/budget-requests/{id}": Access(ADMIN, {"decision": "decline"}),
    "POST /v1/budgets/{name}/top-ups": Access(ADMIN, {"amount_usd": 1}),
    # The other APIs
    "POST /openai/v1/responses": Access(WORKERS, {"input": "x"}),
    "GET /openai/v1/responses/{id}": Access(OWNER),
    "POST /openai/v1/responses/{id}/cancel": Access(OWNER),
    "POST /openai/v1/chat/completions": Access(WORKERS, {"messages": CHAT["messages"]}),
    "GET /openai/v1/models": Access(KEYS),
    "GET /openai/v1/models/{model:path}": Access(WORKERS),
    **{f"{method} /openai/v1/{{path:path}}": Access(set()) for method in ("GET", "POST", "DELETE")},
    "POST /mcp": Access(KEYS, {"jsonrpc": "2.0", "id": 1, "method": "ping"}),
    "POST /mcp/": Access(KEYS, {"jsonrpc": "2.0", "id": 1, "method": "ping"}),
    "GET /.well-known/oauth-protected-resource/mcp": Access(EVERYONE, answers=404),
    "POST /a2a": Access(KEYS, {"jsonrpc": "2.0", "id": 1, "method": "ListTasks"}),
    "POST /a2a/": Access(KEYS, {"jsonrpc": "2.0", "id": 1, "method": "ListTasks"}),
    "GET /.well-known/agent-card.json": Access(KEYS | {"nobody"}),
    "GET /a2a/.well-known/agent-card.json": Access(KEYS | {"nobody"}),
    # Laptops
    "POST /v1/messages": Access(WORKERS | AGENT, MESSAGES),
    "POST /v1/messages/count_tokens": Access(WORKERS | AGENT, {"model": "anthropic", "messages": CHAT["messages"]}),
    "GET /v1/models": Access(WORKERS),
    "GET /managed/settings": Access(KEYS, answers=404),
    "GET /managed/agents/{agent}": Access(WORKERS),
    "GET /api/oauth/usage": Access(KEYS),
    # The meter
    "POST /llm/hooks/{agent}": Access(KEYS, {"tool_name": "Bash", "tool_input": {"command": "ls"}}),
    "POST /llm/v1/chat/completions": Access(WORKERS | AGENT, CHAT),
    "POST /llm/v1/messages": Access(WORKERS | AGENT, MESSAGES),
    "POST /llm/v1/messages/count_tokens": Access(WORKERS | AGENT, {"model": "anthropic", "messages": CHAT["messages"]}),
    "POST /llm/v1/responses": Access(WORKERS | AGENT, RESPONSES),
    "POST /llm/v1/responses/input_tokens": Access(WORKERS | AGENT, RESPONSES),
    "POST /llm/v1/embeddings": Access(WORKERS | AGENT, {"model": "fast", "input": "x"}),
    **{f"{method} /llm/{{path:path}}": Access(set()) for method in ("GET", "POST", "PUT", "PATCH", "DELETE")},
    **{
        f"{method} /llm/{version}/models{rest}": access
        for version in ("v1", "v1beta")
        for method, rest, access in (
            ("GET", "", Access(KEYS | AGENT)),
            ("GET", "/{model:path}", Access(WORKERS | AGENT)),
            ("POST", "/{model:path}:generateContent", Access(WORKERS | AGENT, GEMINI)),
            ("POST", "/{model:path}:streamGenerateContent", Access(WORKERS | AGENT, GEMINI, "alt=sse")),
            ("POST", "/{model:path}:countTokens", Access(WORKERS | AGENT, GEMINI)),
        )
    },
}

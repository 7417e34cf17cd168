"""A message's body and headers in each target's format, and what its refusal means."""

import re
from datetime import UTC, datetime
from html import escape
from http import HTTPStatus

from broker.executor import Json
from broker.util import clock
from broker.util.jsontext import encode

SLACK_MAX_CHARS = 3000


def body(format: str, topic: str, created_ms: int, data: Json) -> bytes:
    if format == "slack":
        # Escaping keeps a name from becoming a link or a mention.
        return encode({"text": escape(sentence(topic, data)[:SLACK_MAX_CHARS], quote=False), "mrkdwn": False})
    return encode({"type": topic, "timestamp": clock.to_iso(created_ms), "data": data})


def headers(message_id: str, secret: str | None, content: bytes) -> dict[str, str]:
    """Standard Webhooks. The id stays the same on a retry, so that a receiver can drop a repeat."""
    from standardwebhooks import Webhook

    found = {"content-type": "application/json"}
    if secret:
        now = datetime.now(UTC)
        found["webhook-id"], found["webhook-timestamp"] = message_id, str(int(now.timestamp()))
        found["webhook-signature"] = Webhook(secret).sign(message_id, now, content.decode())
    return found


def failure(format: str, status: int, reply: bytes) -> tuple[str, bool]:
    """What went wrong, and whether trying again is of no use."""
    if format != "slack":
        return f"The receiver answered {status}.", status == HTTPStatus.GONE
    # Slack names the fault in one word. Any other body may quote the address, which is a secret.
    word = f" ({reply.decode()})" if re.fullmatch(rb"[a-z_]+", reply) else ""
    is_passing = status >= 500 or status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
    return f"The receiver answered {status}{word}.", not is_passing


def sentence(topic: str, data: Json) -> str:
    if topic == "approval.requested":
        wish = f"call {data['tool']}" if data["tool"] else f"start a task of kind {data['kind']}"
        where = f"at {data['url']}" if "url" in data else f"with: broker approvals show {data['approval_id']}"
        return f"{data['principal']} needs approval to {wish}, until {data['expires_at']}.\nSee it {where}"
    if topic == "budget.threshold":
        whose = f" for {data['member']}" if data["member"] else ""
        spent = f"${data['spent_usd']} of ${data['limit_usd']}"
        return f"The budget {data['budget']}{whose} has passed {data['percent']}%: {spent} is spent."
    if topic == "reload.failed":
        return f"An edit to the config or policy was refused, and the last good version stays.\n{data['error']}"
    state = "is unhealthy" if topic == "executor.unhealthy" else "works again"
    return f"The executor {data['executor']} {state}."

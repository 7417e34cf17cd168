"""A message's body and headers, in each target's format."""

from datetime import UTC, datetime
from html import escape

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

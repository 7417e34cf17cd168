"""A message's body and headers in each target's format, and what its refusal means."""

import re
from datetime import UTC, datetime
from decimal import Decimal
from html import escape
from http import HTTPStatus
from urllib.parse import urlencode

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


def console_path(topic: str, data: Json) -> str | None:
    """The page that shows what a message is about."""
    if topic == "approval.requested":
        return f"/approvals/{data['approval_id']}"
    if topic == "screen.wanted":
        return f"/tasks/{data['task_id']}/screen"
    if topic.startswith("budget."):
        return f"/budgets?{urlencode({'q': data['budget']})}"
    if topic == "spend.digest":
        return f"/spend?{urlencode({'first': data['first_day'], 'last': data['last_day'], 'tz': data['timezone']})}"
    if topic == "spend.jump":
        return f"/spend?{urlencode({'team': data['team'] or '', 'by': 'principal', 'tz': data['timezone']})}"
    return None


def sentence(topic: str, data: Json) -> str:
    if topic == "approval.requested":
        wish = f"call {data['tool']}" if data["tool"] else f"start a task of kind {data['kind']}"
        where = f"at {data['url']}" if "url" in data else f"with: broker approvals show {data['approval_id']}"
        return f"{data['principal']} needs approval to {wish}, until {data['expires_at']}.\nSee it {where}"
    if topic == "screen.wanted":
        where = data.get("url") or f"the console's page of {data['task_id']}"
        wish = f"A task of {data['principal']} needs a person at its screen, until {data['expires_at']}."
        return f"{wish}\nTake control at {where}"
    if topic in _ABOUT_MONEY:
        return _ABOUT_MONEY[topic](data) + (f"\nSee {data['url']}" if "url" in data else "")
    if topic == "reload.failed":
        return f"An edit to the config or policy was refused, and the last good version stays.\n{data['error']}"
    state = "is unhealthy" if topic == "executor.unhealthy" else "works again"
    return f"The executor {data['executor']} {state}."


def _threshold(data: Json) -> str:
    budget = f"The budget {data['budget']}" + (f" for {data['member']}" if data["member"] else "")
    spent = f"${data['spent_usd']} of ${data['limit_usd']} is spent."
    if "needed_usd" not in data:
        return f"{budget} has passed {data['percent']}%: {spent}"
    stopped = f"It needs at least ${data['needed_usd']} more. Waiting tasks: {data['waiting_tasks']}."
    return f"{budget} is used up, and has stopped work: {spent}\n{stopped}"


def _request(data: Json) -> str:
    reason = f"\nReason: {data['reason']}" if data["reason"] else ""
    return f"{data['principal']} asks for ${data['amount_usd']} more in the budget {data['budget']}.{reason}"


def _digest(data: Json) -> str:
    def compared(part: Json) -> str:
        return f"{_dollars(part['cost_usd'])} ({_dollars(part['previous_usd'])} the week before)"

    lines = [f"Spend from {data['first_day']} to {data['last_day']}: {compared(data)}", "", "Top teams"]
    lines += [f"  {part['team'] or 'No team'}: {compared(part)}" for part in data["teams"]]
    lines += ["", "Top models", *(f"  {part['model']}: {_dollars(part['cost_usd'])}" for part in data["models"])]
    return "\n".join(lines)


def _jump(data: Json) -> str:
    who = f"Team {data['team']}" if data["team"] else "Work with no team"
    return (
        f"{who} has spent {_dollars(data['cost_usd'])} on {data['day']}. A usual day is {_dollars(data['usual_usd'])}."
    )


def _dollars(usd: str) -> str:
    return f"${Decimal(usd):,.2f}"


_ABOUT_MONEY = {
    "budget.threshold": _threshold,
    "budget.requested": _request,
    "spend.digest": _digest,
    "spend.jump": _jump,
}

"""What the broker writes in Slack. It is all plain text, in which nothing mentions anyone or loads a preview."""

import html
import json
from typing import Any

from broker.config.integrations import SlackConfig
from broker.errors import BrokerError
from broker.events import AttemptResumed, TaskEnded, TaskSubmitted
from broker.executor import UNATTENDED_WAITS, Json
from broker.identity import Caller
from broker.identity.oauth_client import CALL_FAULTS, call
from broker.journal import tasks
from broker.schemas.approvals import ApprovalView
from broker.schemas.tasks import TaskView
from broker.services import Services

SECTION_CHARS = 2900
MAX_SECTIONS = 10
PASSING_ERRORS = ("ratelimited", "service_unavailable", "internal_error", "fatal_error", "request_timeout")


async def show_task(services: Services, task_id: str, topic: str) -> None:
    if topic == AttemptResumed.type:
        return  # The thread has the answer or the approval that woke it.
    origin = (await services.store.report(tasks.submitted, task_id))["origin"]
    row = await services.store.read(tasks.find, task_id)
    assert row
    owner, where = Caller(row["principal"]), {"channel": origin["channel"], "thread_ts": origin["thread"]}
    task = await services.tasks.get(owner, task_id)
    if topic == TaskSubmitted.type:
        if not (task.ended_at or task.waiting_for):
            await send(services, "chat.postMessage", "Working on it.", link=f"/tasks/{task_id}", **where)
    elif topic == TaskEnded.type:
        await send(services, "chat.postMessage", _result(task), link=f"/tasks/{task_id}", **where)
    elif task.waiting_for == "screen":
        said = "It needs a person at its screen. Take control in the console."
        await send(services, "chat.postMessage", said, link=f"/tasks/{task_id}/screen", **where)
    elif task.waiting and task.waiting_for == "approval":
        await _ask(services, await services.approvals.get(owner, task.waiting["approval_id"]), **where)
    elif task.waiting and task.waiting_for not in UNATTENDED_WAITS:
        said = task.waiting.get("question") or f"It waits for {task.waiting_for}, and goes on afterwards."
        await send(services, "chat.postMessage", str(said), link=f"/tasks/{task_id}", **where)


async def ask_approvers(services: Services, asked: Json) -> None:
    approval = await services.approvals.get(Caller(asked["principal"]), asked["approval_id"])
    await _ask(services, approval, channel=settings(services).approvals_channel)


async def _ask(services: Services, approval: ApprovalView, **where: str | None) -> None:
    """What is too long to be shown whole can be approved only in the console."""
    if approval.status != "pending":
        return
    text = describe(approval)
    choices = (
        {"approve": "primary", "deny": "danger"} if len(text) <= SECTION_CHARS * MAX_SECTIONS else {"deny": "danger"}
    )
    buttons = [
        {"type": "button", "text": _plain(choice.title()), "action_id": choice, "value": approval.id, "style": style}
        for choice, style in choices.items()
    ]
    await send(services, "chat.postMessage", text, buttons, f"/approvals/{approval.id}", **where)


def describe(approval: ApprovalView) -> str:
    wish = f"call {approval.tool}" if approval.tool else f"start a task of kind {approval.kind}"
    return f"{approval.principal} needs approval to {wish}:\n{json.dumps(approval.args, indent=2, ensure_ascii=False)}"


def _result(task: TaskView) -> str:
    said = task.output if task.status == "succeeded" else f"It ended as {task.stop_reason}. {task.error or ''}"
    pull = f"Pull request: {task.pull_request.url}\n\n" if task.pull_request else ""
    return f"{pull}{said or ''}\n\n{task.outcome or task.status} on {task.executor}, ${task.cost_usd}".strip()


async def send(
    services: Services, method: str, text: str, buttons: list[Json] | None = None, link: str = "", **where: Any
) -> None:
    """Raises `BrokerError`, with 503 if a later try may pass."""
    slack, public_url = settings(services), services.runtime.config.public_url
    parts = [text[at : at + SECTION_CHARS] for at in range(0, len(text), SECTION_CHARS)]
    if parts[MAX_SECTIONS:]:
        parts[MAX_SECTIONS:] = ["… The rest is in the console."]
    blocks: list[Json] = [{"type": "section", "text": _plain(part)} for part in parts]
    if public_url and link:
        blocks.append(
            {"type": "context", "elements": [{"type": "mrkdwn", "text": f"<{public_url}{link}|Open in the console>"}]}
        )
    blocks += [{"type": "actions", "elements": buttons}] if buttons else []
    body: Json = {"text": html.escape(text[:200], quote=False), "blocks": blocks}
    body |= {"unfurl_links": False, "unfurl_media": False} if method == "chat.postMessage" else {}
    headers = {
        "Authorization": f"Bearer {slack.bot_token.get_secret_value()}",
        "Content-Type": "application/json;charset=utf-8",
    }
    try:
        reply = await call(
            "POST", f"{slack.api_url}/{method}", json=body | {k: v for k, v in where.items() if v}, headers=headers
        )
        error = "service_unavailable" if reply.status_code >= 500 else reply.json().get("error")
    except CALL_FAULTS as fault:
        raise BrokerError(503, "slack_error", f"Slack cannot be reached: {fault!r}.") from None
    if error:
        raise BrokerError(
            503 if error in PASSING_ERRORS else 424, "slack_error", f"Slack answered {method} with {error}."
        )


def settings(services: Services) -> SlackConfig:
    if (slack := services.runtime.config.slack) is None:
        raise BrokerError(404, "no_such_hook", "The config has no `slack`.")
    return slack


def _plain(text: str) -> Json:
    return {"type": "plain_text", "text": text, "emoji": False}

"""The policy in force, a question to it, and what a draft would have changed. The files are edited on disk."""

from typing import get_args

from starlette.responses import Response

from broker.console.context import PageContext, page
from broker.errors import BrokerError
from broker.schemas.policy import Action, Draft, Explanation, PolicyDiff, Question
from broker.util.jsontext import parse_object


@page("GET /admin/policy")
async def show(context: PageContext) -> Response:
    if not context.filled("object"):
        return await _page(context)
    asked = context.filled("principal", "action", "object", "team")
    try:
        asked["context"] = parse_object(context.filled("context").get("context", "{}").encode())
    except BrokerError:
        raise BrokerError(422, "invalid_request", 'context: write JSON, such as {"args": {"amount": 500}}.') from None
    return await _page(context, await context.services.policies.explain(context.caller, Question.model_validate(asked)))


@page("POST /admin/policy")
async def try_draft(context: PageContext) -> Response:
    files = {name.removeprefix("file:"): text for name, text in context.form.items() if name.startswith("file:")}
    return await _page(
        context, diff=await context.services.policies.diff(context.caller, Draft.model_validate({"files": files}))
    )


async def _page(context: PageContext, answer: Explanation | None = None, diff: PolicyDiff | None = None) -> Response:
    policy = await context.services.policies.in_force(context.caller) if context.may("admin", "policy") else None
    return await context.render("policy", policy=policy, actions=get_args(Action), answer=answer, diff=diff)

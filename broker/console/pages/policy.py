"""The policy in force, a question to it, and what a draft would have changed. The files are edited on disk."""

from typing import get_args

from starlette.responses import Response

from broker.console.visit import Visit, page
from broker.errors import BrokerError
from broker.jsontext import parse_object
from broker.shapes.policy import Action, Draft, Explanation, PolicyDiff, Question


@page("GET /admin/policy")
async def show(visit: Visit) -> Response:
    if not visit.filled("object"):
        return await _page(visit)
    asked = visit.filled("principal", "action", "object", "team")
    try:
        asked["context"] = parse_object(visit.filled("context").get("context", "{}").encode())
    except BrokerError:
        raise BrokerError(422, "invalid_request", 'context: write JSON, such as {"args": {"amount": 500}}.') from None
    return await _page(visit, await visit.services.policies.explain(visit.caller, Question.model_validate(asked)))


@page("POST /admin/policy")
async def try_draft(visit: Visit) -> Response:
    files = {name.removeprefix("file:"): text for name, text in visit.form.items() if name.startswith("file:")}
    return await _page(
        visit, diff=await visit.services.policies.diff(visit.caller, Draft.model_validate({"files": files}))
    )


async def _page(visit: Visit, answer: Explanation | None = None, diff: PolicyDiff | None = None) -> Response:
    policy = await visit.services.policies.in_force(visit.caller) if visit.may("admin", "policy") else None
    return await visit.render("policy", policy=policy, actions=get_args(Action), answer=answer, diff=diff)

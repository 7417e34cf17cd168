"""The policy: a question to it, its editor, and its versions."""

import io
import zipfile
from typing import get_args

from starlette.responses import Response

from broker.console.context import PageContext, download, page, redirect
from broker.errors import BrokerError
from broker.policy.load import version_of
from broker.schemas import NumberedPageQuery
from broker.schemas.policy import Action, DraftWithTests, Explanation, PolicySave, Question
from broker.services.policy_edits import version_number
from broker.util.jsontext import parse_object


@page("GET /admin/policy")
async def show(context: PageContext) -> Response:
    answer = None
    if context.filled("object"):
        with context.keeping_mistakes():
            answer = await context.services.policies.explain(context.caller, _question(context))
    if "version" in context.query:
        number = version_number(context.query["version"])
        return await _page(context, draft=await context.services.policy_edits.files_to_restore(context.caller, number))
    return await _page(context, answer)


@page("POST /admin/policy")
async def review(context: PageContext) -> Response:
    return await _page(context, draft=_draft(context))


@page("POST /admin/policy/save")
async def save(context: PageContext) -> Response:
    given = context.filled("base", "tests_base", "note", "ignore_tests")
    asked = PolicySave.model_validate(given | {"files": _draft(context), "tests": _tests(context)})
    if context.field("reviewed") != version_of(asked.files | (asked.tests or {})):
        raise BrokerError(409, "not_reviewed", "You have edited the draft since it was checked. Check it again.")
    await context.services.policy_edits.save(context.caller, asked)
    return redirect("/admin/policy", done="policy-saved")


@page("POST /admin/policy/download")
async def download_draft(context: PageContext) -> Response:
    await context.services.authority.require(context.caller, "admin", "policy")
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, text in (_draft(context) | (_tests(context) or {})).items():
            archive.writestr(name, text)
    return download("policy.zip", content.getvalue())


@page("GET /admin/policy/versions")
async def versions(context: PageContext) -> Response:
    query = NumberedPageQuery.model_validate(context.filled("cursor"))
    listed = await context.services.policy_edits.versions(context.caller, query)
    return await context.render("policy_versions", versions=listed)


@page("GET /admin/policy/versions/{number}")
async def version(context: PageContext) -> Response:
    found = await context.services.policy_edits.version(context.caller, version_number(context["number"]))
    return await context.render("policy_version", version=found)


def _question(context: PageContext) -> Question:
    asked = context.filled("principal", "action", "object", "team")
    try:
        asked["context"] = parse_object(context.filled("context").get("context", "{}").encode())
    except BrokerError:
        raise BrokerError(422, "invalid_request", 'context: write JSON, such as {"args": {"amount": 500}}.') from None
    return Question.model_validate(asked)


def _draft(context: PageContext) -> dict[str, str]:
    """A file that has been emptied is left out, and so deleted."""
    texts = {name.removeprefix("file:"): context.field(name) for name in context.form if name.startswith("file:")}
    return {name: text for name, text in texts.items() if text.strip()} or texts


def _tests(context: PageContext) -> dict[str, str] | None:
    texts = {name.removeprefix("test:"): context.field(name) for name in context.form if name.startswith("test:")}
    return {name: text for name, text in texts.items() if text.strip()} if texts else None


async def _page(
    context: PageContext, answer: Explanation | None = None, draft: dict[str, str] | None = None
) -> Response:
    services, caller, reviewed, tests = context.services, context.caller, None, _tests(context)
    if draft is not None:
        await services.authority.require(caller, "admin", "policy")
        with context.keeping_mistakes():
            asked = DraftWithTests.model_validate({"files": draft, "tests": tests})
            reviewed = await services.policy_edits.review(caller, asked)
    policy = await services.policies.in_force(caller) if context.may("admin", "policy") else None
    latest = policy and (policy.on_disk or policy)
    if tests is None:
        tests = policy.tests.files if policy else {}
    return await context.render(
        "policy",
        policy=policy,
        actions=get_args(Action),
        answer=answer,
        files=draft or (latest.files if latest else {}),
        base=context.field("base") or (latest and latest.version),
        review=reviewed,
        tests=tests or {"tests.yaml": ""},
        tests_base=context.field("tests_base") or (policy and policy.tests.version),
        reviewed=version_of((draft or {}) | {name: text for name, text in tests.items() if text.strip()}),
    )

"""Keys, and setting up a team with its first one."""

from starlette.responses import Response

from broker.console.context import PageContext, download, page, redirect
from broker.ops import editing
from broker.schemas.identity import KeyQuery, KeyRequest, NewKey, Rotation
from broker.schemas.teams import NewTeam, TeamRequest
from broker.services import teams

USUAL_TOOLS = ("read_file", "search_files", "write_file", "edit_file", "write_todos")
OTHER_TOOLS = ("shell", "fetch", "ask_user")


@page("GET /admin/keys")
async def show(context: PageContext) -> Response:
    return await _keys(context, None)


@page("GET /admin/keys/{id}")
async def show_key(context: PageContext) -> Response:
    return await context.render("key", key=await context.services.keys.get(context.caller, context["id"]))


@page("POST /admin/keys")
async def create(context: PageContext) -> Response:
    request = KeyRequest.model_validate(context.filled("principal", "expires_in_s"))
    return await _keys(context, await context.services.keys.create(context.caller, request, context.field("once")))


@page("POST /admin/keys/{id}/rotate")
async def rotate(context: PageContext) -> Response:
    made = await context.services.keys.rotate(context.caller, context["id"], Rotation(), context.field("once"))
    return await _keys(context, made)


@page("POST /admin/keys/{id}/revoke")
async def revoke(context: PageContext) -> Response:
    await context.services.keys.revoke(context.caller, context["id"])
    return redirect("/admin/keys", done="revoked")


async def _keys(context: PageContext, made: NewKey | None) -> Response:
    query = KeyQuery.model_validate({name: context.query.get(name) for name in ("principal", "search", "cursor")})
    return await context.render("keys", keys=await context.services.keys.page(context.caller, query), made=made)


@page("GET /admin/teams")
async def show_teams(context: PageContext) -> Response:
    return await _teams(context, None)


@page("POST /admin/teams")
async def set_up_team(context: PageContext) -> Response:
    return await _teams(context, await context.services.teams.set_up(context.caller, _team(context)))


@page("POST /admin/teams/download")
async def download_team(context: PageContext) -> Response:
    await context.services.authority.require(context.caller, "admin", "policy")
    team = _team(context)
    return download(teams.file_name(team.name), teams.rules_for(context.services.runtime, team).encode())


def _team(context: PageContext) -> TeamRequest:
    ticked = {name: context.form.getlist(name) for name in ("executors", "models", "tools")}
    members = context.field("members").replace(",", " ").replace(";", " ").split()
    given = context.filled("name", "limit_usd", "key_for", "expires_in_s")
    return TeamRequest.model_validate(given | ticked | {"members": members, "timezone": context.zone.key})


async def _teams(context: PageContext, made: NewTeam | None) -> Response:
    context.require("admin", "policy")
    runtime = context.services.runtime
    return await context.render(
        "teams",
        made=made,
        runtime=runtime,
        tools={tool: tool in USUAL_TOOLS for tool in (*USUAL_TOOLS, *OTHER_TOOLS)},
        read_only=editing.why_read_only(runtime.config, editing.policy_folder(runtime.config)),
    )

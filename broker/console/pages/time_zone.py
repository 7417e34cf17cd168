"""The time zone that a browser shows days and times in."""

from urllib.parse import quote
from zoneinfo import ZoneInfo

from pydantic import BaseModel
from starlette.responses import Response

from broker.console.context import ZONE_COOKIE, PageContext, local_path, page, redirect

KEPT_S = 400 * 86_400


class _Choice(BaseModel):
    tz: ZoneInfo


@page("GET /time-zone")
async def show(context: PageContext) -> Response:
    return await context.render("time_zone")


@page("POST /time-zone", counted=False)
async def keep(context: PageContext) -> Response:
    zone = _Choice.model_validate(context.filled("tz")).tz
    # The script offers the browser's own zone unasked, and has no use for a page in return.
    response = redirect(local_path(context.field("next"))) if "next" in context.form else Response(status_code=204)
    context.set_cookie(response, ZONE_COOKIE, quote(zone.key, safe=""), KEPT_S)
    return response

"""One request to the console: who sent it, whether our own page did, and the headers that guard the answer."""

import hmac
import io
import logging
import re
import secrets
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit
from zoneinfo import ZoneInfo

from pydantic import ValidationError
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Route

from broker.api.http import attachment, body_chunks, read_body
from broker.console import mistakes
from broker.errors import BrokerError
from broker.identity import Caller, digest
from broker.services import Services

log = logging.getLogger(__name__)

SESSION_COOKIE = "broker_session"
ZONE_COOKIE = "broker_time_zone"
MAX_FIELDS, MAX_UPLOADS = 1000, 100
MAX_FORM_BYTES, MAX_PUBLIC_FORM_BYTES = 16 * 2**20, 2**20
GUARDS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class PageContext:
    def __init__(self, services: Services, request: Request) -> None:
        self.services, self.request = services, request
        self.query = dict(request.query_params)
        self.form = FormData()
        self.uploads: list[tuple[str, bytes]] = []
        self.signed_in: Caller | None = None
        self.mistake: str | None = None
        self.origin = services.runtime.config.public_url or str(request.base_url).rstrip("/")
        self.is_secure = self.origin.startswith("https:") or request.headers.get("x-forwarded-proto") == "https"
        self.token = self.cookie(SESSION_COOKIE)

    def __getitem__(self, path_parameter: str) -> str:
        return str(self.request.path_params[path_parameter])

    @property
    def caller(self) -> Caller:
        assert self.signed_in, "a public page has no caller"
        return self.signed_in

    @property
    def csrf(self) -> str:
        return digest(f"csrf:{self.token}")

    @cached_property
    def kept_zone(self) -> ZoneInfo | None:
        try:
            return ZoneInfo(unquote(self.cookie(ZONE_COOKIE)))
        except (KeyError, ValueError, OSError):
            return None

    @property
    def zone(self) -> ZoneInfo:
        return self.kept_zone or ZoneInfo("UTC")

    def once(self) -> str:
        """For a form that must do nothing when it is sent a second time."""
        return secrets.token_hex(16)

    @contextmanager
    def keeping_mistakes(self) -> Iterator[None]:
        """Bad input ends the block, and the page goes on to show the form with what is wrong."""
        try:
            yield
        except (BrokerError, ValidationError) as error:
            if (refusal := _as_refusal(error)).status != 422:
                raise
            self.mistake = refusal.detail

    def field(self, name: str) -> str:
        return str(self.form.get(name, ""))

    def filled(self, *names: str) -> dict[str, Any]:
        """Of a form, or else of the query. A browser sends the fields that were left empty too."""
        source: Mapping[str, Any] = self.form or self.query
        return {name: value for name in names if (value := str(source.get(name, "")).strip())}

    def may(self, action: str, object: str) -> bool:
        """Only for what to offer. The service decides again."""
        return self.services.authority.decide(self.caller, action, object).allowed

    def require(self, action: str, object: str) -> None:
        """For a form that no service is asked about until it is sent. Opening it leaves no row in the audit log."""
        if not (decision := self.services.authority.decide(self.caller, action, object)).allowed:
            raise decision.refusal()

    def link(self, path: str = "", /, **changes: Any) -> str:
        """This page's address with some parameters changed. None takes one away."""
        kept = {name: value for name, value in self.query.items() if name not in ("done", "after")}
        return address(path or self.request.url.path, **kept | changes)

    def cookie(self, name: str) -> str:
        return self.request.cookies.get(self._cookie_name(name), "")

    def set_cookie(self, response: Response, name: str, value: str, max_age_s: int | None = None) -> None:
        response.set_cookie(self._cookie_name(name), value, max_age_s, secure=self.is_secure, httponly=True)

    def _cookie_name(self, name: str) -> str:
        # The prefix keeps a neighbouring subdomain from setting it.
        return f"__Host-{name}" if self.is_secure else name

    async def render(self, template: str, status: int = 200, /, **values: Any) -> Response:
        from broker.console.templating import render  # Slow to import.

        # An error page must not need the store, which may be what failed.
        waiting = (await self.services.approvals.count(self.caller)).pending if self.signed_in and status < 500 else 0
        return HTMLResponse(
            await render(template, values | {"context": self, "waiting": waiting}),
            422 if self.mistake and status == 200 else status,
        )


Handler = Callable[[PageContext], Awaitable[Response]]


@dataclass(frozen=True)
class Page:
    handler: Handler
    method: str
    path: str
    public: bool
    live: bool
    """The script fetches it again by itself."""
    counted: bool
    """It counts against the caller's rate limits."""


def page(route: str, *, public: bool = False, live: bool = False, counted: bool = True) -> Callable[[Handler], Page]:
    method, path = route.split()
    return lambda handler: Page(handler, method, path, public, live, counted)


def address(path: str, /, **query: Any) -> str:
    given = urlencode({name: value for name, value in query.items() if value is not None})
    return f"{path}?{given}" if given else path


def redirect(path: str, /, **query: Any) -> Response:
    return RedirectResponse(address(path, **query), 303)


def download(name: str, content: bytes) -> Response:
    return attachment(io.BytesIO(content), name)


def local_path(target: str) -> str:
    """A link or a form must not lead on to another site."""
    return target if re.fullmatch(r"/[a-z][!-~]{0,1000}", target) else "/"


class PageRoute(Route):
    def __init__(self, page: Page, services: Services) -> None:
        super().__init__(page.path, self.respond, methods=[page.method])
        self.page, self._services = page, services

    async def respond(self, request: Request) -> Response:
        context = PageContext(self._services, request)
        try:
            response = await self._answer(context)
        except (BrokerError, ValidationError) as error:
            refusal = _as_refusal(error)
            response = await context.render("error", refusal.status, error=refusal)
        except Exception:
            log.exception("a page failed", extra={"page": self.page.path})
            failure = BrokerError(500, "internal_error", "The broker failed. Its log has the details.")
            response = await context.render("error", 500, error=failure)
        for name, value in GUARDS.items():
            response.headers.setdefault(name, value)
        return response

    async def _answer(self, context: PageContext) -> Response:
        is_post = self.page.method == "POST"
        if is_post and not _is_from_here(context):
            raise BrokerError(403, "cross_site", "That form was sent from another site, so nothing was done.")
        if not self.page.public:
            context.signed_in = await self._services.sign_ins.holder(context.token) if context.token else None
            if context.signed_in is None and not is_post:
                return redirect("/sign-in", next=context.link())
            if context.signed_in is None:
                detail = "Your sign-in has ended. Sign in again in another tab, copy what you typed, and reload."
                raise BrokerError(401, "unauthenticated", detail)
            self._services.authority.enter_lane(context.caller)
            is_refresh = self.page.live and "broker-refresh" in context.request.headers
            count = self._services.sign_ins.count_refresh if is_refresh else self._services.authority.count_request
            if self.page.counted:
                await count(context.caller)
        if is_post:
            has_files = context.request.headers.get("content-type", "").startswith("multipart/form-data")
            if has_files and not self.page.public:
                context.form, context.uploads = await _read_form_with_files(context.request)
            else:
                max_bytes = MAX_PUBLIC_FORM_BYTES if self.page.public else MAX_FORM_BYTES
                context.form = await _read_form(context.request, max_bytes)
            if not (self.page.public or hmac.compare_digest(context.field("csrf").encode(), context.csrf.encode())):
                raise BrokerError(403, "stale_form", "That form is from another sign-in. Reload the page.")
        return await self.page.handler(context)


def _as_refusal(error: BrokerError | ValidationError) -> BrokerError:
    return error if isinstance(error, BrokerError) else BrokerError(422, "invalid_request", mistakes.describe(error))


def _is_from_here(context: PageContext) -> bool:
    headers = context.request.headers
    if site := headers.get("sec-fetch-site"):
        return site == "same-origin"
    # Browsers send that header only over TLS and on loopback.
    origin = headers.get("origin")
    return origin is None or origin.partition("://")[2] in (headers.get("host"), urlsplit(context.origin).netloc)


async def _read_form(request: Request, max_bytes: int) -> FormData:
    body = (await read_body(request, max_bytes)).decode(errors="replace")
    try:
        pairs = parse_qsl(body, keep_blank_values=True, max_num_fields=MAX_FIELDS)
    except ValueError:
        raise BrokerError(413, "body_too_large", f"A form has at most {MAX_FIELDS} fields.") from None
    return FormData([(name, value.replace("\r\n", "\n")) for name, value in pairs])


async def _read_form_with_files(request: Request) -> tuple[FormData, list[tuple[str, bytes]]]:
    limits = {"max_files": MAX_UPLOADS, "max_fields": MAX_FIELDS, "max_part_size": MAX_FORM_BYTES}
    try:
        form = await MultiPartParser(request.headers, body_chunks(request, MAX_FORM_BYTES), **limits).parse()
    except MultiPartException as error:
        raise BrokerError(400, "invalid_form", f"The form cannot be read. {error.message}") from None
    parts = form.multi_items()
    # Browsers write a quotation mark in a file's name as %22.
    uploads = [
        (part.filename.replace("%22", '"'), await part.read())
        for _, part in parts
        if isinstance(part, UploadFile) and part.filename
    ]
    await form.close()
    return FormData([(name, part.replace("\r\n", "\n")) for name, part in parts if isinstance(part, str)]), uploads

"""What the broker asks of a forge. Gitea's API follows GitHub's, so only what differs is left to each."""

import hashlib
import hmac
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, ClassVar, Literal, NamedTuple

import httpx2

from broker.config.integrations import ForgeConfig
from broker.config.proxies import proxy_for
from broker.errors import BrokerError
from broker.executor import Json
from broker.forges import markdown
from broker.forges.events import Account, CiFailed, ForgeEvent, Issue, Labelled, PullChanged, Reviewed, Said
from broker.util.redaction import redact

TIMEOUT_S = 20
MAX_PAGES = 20
MAX_FAILED_JOBS = 3
LOG_TAIL_CHARS = 4000
FAILURES = ("failure", "error", "timed_out")

PullState = Literal["open", "merged", "closed"]


class ForgeError(BrokerError):
    """The forge has refused, or cannot be reached. With a status of 503, a later try may pass."""

    def __init__(self, detail: str, *, may_pass: bool = False, answered: int = 0) -> None:
        self.answered = answered
        super().__init__(503 if may_pass else 424, "forge_error", redact(detail))


class Pull(NamedTuple):
    """A pull request."""

    number: int
    url: str
    state: PullState
    head: str
    branch: str | None
    """None if that is in a fork."""


class Comment(NamedTuple):
    """A comment on an issue, or on a line in a review."""

    id: int
    by: Account
    text: str


class Forge(ABC):
    """One configured forge. Its calls raise `ForgeError`."""

    signature_headers: ClassVar[tuple[str, ...]] = ("x-hub-signature-256",)
    event_header: ClassVar[str]
    page_size: ClassVar[Mapping[str, int]]

    def __init__(self, name: str, config: ForgeConfig) -> None:
        self.name, self.config = name, config

    @property
    @abstractmethod
    def api_url(self) -> str: ...

    @abstractmethod
    async def open_pull(self, repo: str, branch: str, base: str, title: str, body: str, *, is_draft: bool) -> Pull: ...

    @abstractmethod
    async def find_pull(self, repo: str, branch: str, base: str) -> Pull | None: ...

    @abstractmethod
    def _own_event(self, kind: str, body: Json) -> ForgeEvent | None:
        """Labels and reviews, which each forge sends in its own way."""

    @abstractmethod
    async def _review_id(self, review: Reviewed) -> int | None: ...

    async def token(self, repo: str, *, to_write: bool = True) -> str:
        assert self.config.token
        return self.config.token.get_secret_value()

    def git_url(self, repo: str) -> str:
        return f"{self.config.url.rstrip('/')}/{repo}.git"

    # Events.

    def has_signed(self, headers: Mapping[str, str], body: bytes) -> bool:
        if not self.config.webhook_secret:
            return False
        expected = hmac.new(self.config.webhook_secret.get_secret_value().encode(), body, hashlib.sha256).hexdigest()
        given = (headers.get(name, "").removeprefix("sha256=") for name in self.signature_headers)
        return any(hmac.compare_digest(each.encode(), expected.encode()) for each in given)

    def event(self, headers: Mapping[str, str], body: Json) -> ForgeEvent | None:
        """None for one that is of no interest. Raises `LookupError` or `TypeError` for one that lacks a part."""
        kind, action = headers.get(self.event_header, ""), body.get("action")
        match kind, action:
            case "issue_comment", "created":
                return Said(issue_in(body), account(body["sender"]), body["comment"]["body"])
            case "issues" | "pull_request", "opened":
                labels = tuple(each["name"] for each in (body.get("issue") or body["pull_request"]).get("labels") or ())
                return Said(issue := issue_in(body), account(body["sender"]), issue.body, labels)
            case "pull_request", "closed" | "reopened":
                return PullChanged(repo_in(body), body["pull_request"]["number"])
            case "workflow_run", "completed" if (run := body["workflow_run"])["conclusion"] in FAILURES:
                name = run.get("name") or run.get("path")
                return CiFailed(repo_in(body), run["head_sha"], f"{name}: {run['html_url']}", run["id"])
            case "status", _ if body["state"] in FAILURES:
                told = (body["context"], body.get("description"), body.get("target_url"))
                return CiFailed(repo_in(body), body["sha"], "\n".join(filter(None, told)))
        return self._own_event(kind, body)

    # Repositories and pull requests.

    async def default_branch(self, repo: str) -> str:
        return str((await self._json("GET", repo, ""))["default_branch"])

    async def pull(self, repo: str, number: int) -> Pull:
        return as_pull(await self._json("GET", repo, f"/pulls/{number}"))

    async def may_write(self, repo: str, person: Account) -> bool:
        try:
            found = await self._json("GET", repo, f"/collaborators/{person.name}/permission")
        except ForgeError as error:
            if error.answered != 404:
                raise
            return False
        return found["permission"] in ("write", "admin", "owner") and account(found["user"]).id == person.id

    async def comments(self, repo: str, number: int) -> list[Comment]:
        found = await self._all(repo, f"/issues/{number}/comments")
        return [Comment(each["id"], account(each["user"]), each["body"]) for each in found if each["user"]]

    async def comment(self, repo: str, number: int, text: str) -> None:
        await self._json("POST", repo, f"/issues/{number}/comments", {"body": text})

    async def edit_comment(self, repo: str, comment_id: int, text: str) -> None:
        await self._json("PATCH", repo, f"/issues/comments/{comment_id}", {"body": text})

    async def put_comment(self, repo: str, number: int, about: str, text: str) -> None:
        """Writes the comment about this thing, or changes it."""
        mark = f"{markdown.MARK} {about} -->"
        earlier = next((each for each in await self.comments(repo, number) if each.text.startswith(mark)), None)
        if earlier is None:
            await self.comment(repo, number, f"{mark}\n{text}")
        elif earlier.text != f"{mark}\n{text}":
            await self.edit_comment(repo, earlier.id, f"{mark}\n{text}")

    async def added_labels(self, event: Labelled) -> dict[str, str | None]:
        """In lower case. Where several events can tell of one labelling, each has a key that they share."""
        return {label.lower(): None for label in event.labels}

    async def remarks_of(self, review: Reviewed) -> list[str]:
        """What it says about single lines."""
        if (review_id := await self._review_id(review)) is None:
            return []
        found = await self._all(review.issue.repo, f"/pulls/{review.issue.number}/reviews/{review_id}/comments")
        return [f"In {each['path']}, {_place(each)}:\n{each['body']}" for each in found]

    async def failed_logs(self, repo: str, run_id: int) -> list[str]:
        """How each failed job's log ends, as far as the credential may read that."""
        logs = []
        with suppress(ForgeError):
            jobs = (await self._json("GET", repo, f"/actions/runs/{run_id}/jobs"))["jobs"]
            for job in [job for job in jobs if job["conclusion"] in FAILURES][:MAX_FAILED_JOBS]:
                log = await self._send("GET", f"/repos/{repo}/actions/jobs/{job['id']}/logs", await self.token(repo))
                logs.append(f"The log of {job['name']} ends:\n{log.text[-LOG_TAIL_CHARS:]}")
        return logs

    async def _all(self, repo: str, path: str, **query: str) -> list[Json]:
        found: list[Json] = []
        for page in range(1, MAX_PAGES + 1):
            asked = {**query, **self.page_size, "page": page}
            reply = await self._send("GET", f"/repos/{repo}{path}", await self.token(repo), params=asked)
            found += reply.json() or ()  # Gitea's empty timeline is null.
            if "next" not in reply.links:
                break
        return found

    async def _json(self, method: str, repo: str, path: str, body: Json | None = None) -> Any:
        return (await self._send(method, f"/repos/{repo}{path}", await self.token(repo), json=body)).json()

    async def _send(self, method: str, path: str, token: str, **options: Any) -> httpx2.Response:
        """httpx drops the credential when a redirect, such as that to a log, leads to another host."""
        url, headers = self.api_url + path, {"Authorization": f"Bearer {token}", "Accept": "application/json"}
        try:
            # The transport reads SSL_CERT_FILE. A client that does not trust the environment would not.
            transport = httpx2.AsyncHTTPTransport(proxy=proxy_for(url))
            async with httpx2.AsyncClient(transport=transport, timeout=TIMEOUT_S, trust_env=False) as client:
                reply = await client.request(method, url, headers=headers, follow_redirects=method == "GET", **options)
        except httpx2.HTTPError as error:
            raise ForgeError(f"Forge {self.name!r} cannot be reached: {error!r}.", may_pass=True) from None
        if reply.is_success:
            return reply
        is_limited = reply.headers.get("x-ratelimit-remaining") == "0" or "retry-after" in reply.headers
        fix = f" Check what the credential in forges.{self.name} may do." * (reply.status_code in (401, 403, 404))
        raise ForgeError(
            f"Forge {self.name!r} answered {method} {path} with {reply.status_code}: {reply.text[:300].strip()}{fix}",
            may_pass=reply.status_code >= 500 or reply.status_code == 429 or is_limited,
            answered=reply.status_code,
        )


def account(user: Json) -> Account:
    return Account(str(user["id"]), user["login"])


def repo_in(event: Json) -> str:
    return str(event["repository"]["full_name"]).lower()


def issue_in(event: Json) -> Issue:
    issue = event.get("issue") or event["pull_request"]
    is_pull = bool(event.get("pull_request") or issue.get("pull_request"))
    return Issue(repo_in(event), issue["number"], issue["title"], issue.get("body") or "", is_pull)


def as_pull(found: Json) -> Pull:
    state: PullState = "merged" if found.get("merged") or found.get("merged_at") else found["state"]
    is_own = (found["head"].get("repo") or {}).get("id") == found["base"]["repo"]["id"]
    return Pull(
        found["number"], found["html_url"], state, found["head"]["sha"], found["head"]["ref"] if is_own else None
    )


def _place(remark: Json) -> str:
    lines = remark["diff_hunk"].splitlines()[-4:]
    return "\n".join(["after", *lines]) if lines else f"at line {remark.get('position') or remark['original_position']}"

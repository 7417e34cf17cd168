"""GitHub and GitHub Enterprise, with a token or as an App."""

import time
from collections.abc import Mapping
from typing import ClassVar
from urllib.parse import urlsplit

from broker.config.integrations import ForgeConfig
from broker.executor import Json
from broker.forges.base import FAILURES, Forge, ForgeError, Pull, account, as_pull, issue_in, repo_in
from broker.forges.events import CiFailed, ForgeEvent, Labelled, Reviewed

# An installation's token lasts for an hour.
TOKEN_KEPT_S = 2700


class GitHub(Forge):
    """The `Forge` of `type: github`."""

    event_header = "x-github-event"
    page_size: ClassVar[Mapping[str, int]] = {"per_page": 100}

    def __init__(self, name: str, config: ForgeConfig) -> None:
        super().__init__(name, config)
        self._tokens: dict[tuple[str, bool], tuple[str, float]] = {}

    @property
    def api_url(self) -> str:
        host = urlsplit(self.config.url).netloc
        is_hosted = host == "github.com" or host.endswith(".ghe.com")
        return f"https://api.{host}" if is_hosted else f"{self.config.url.rstrip('/')}/api/v3"

    async def token(self, repo: str, *, to_write: bool = True) -> str:
        """An App's opens only this repository."""
        if self.config.token:
            return await super().token(repo)
        token, until = self._tokens.get((repo, to_write), ("", 0))
        if until <= time.monotonic():
            signed = self._as_app()
            installation = (await self._send("GET", f"/repos/{repo}/installation", signed)).json()["id"]
            asked: Json = {"repositories": [repo.partition("/")[2]]}
            asked |= {} if to_write else {"permissions": {"contents": "read"}}
            made = await self._send("POST", f"/app/installations/{installation}/access_tokens", signed, json=asked)
            token = made.json()["token"]
            self._tokens[repo, to_write] = token, time.monotonic() + TOKEN_KEPT_S
        return token

    def _as_app(self) -> str:
        import jwt  # Slow to import.

        assert self.config.private_key
        # GitHub's clock may be behind.
        claims = {"iss": str(self.config.app_id), "iat": int(time.time()) - 60, "exp": int(time.time()) + 480}
        try:
            return jwt.encode(claims, self.config.private_key.get_secret_value(), "RS256")
        except (ValueError, jwt.PyJWTError):
            raise ForgeError(f"forges.{self.name}.private_key is not the App's key in PEM.") from None

    async def open_pull(self, repo: str, branch: str, base: str, title: str, body: str, *, is_draft: bool) -> Pull:
        asked = {"head": branch, "base": base, "title": title, "body": body}
        try:
            return as_pull(await self._json("POST", repo, "/pulls", asked | {"draft": is_draft}))
        except ForgeError as error:
            # Some plans have no drafts.
            if not (is_draft and error.answered == 422 and "draft" in error.detail.lower()):
                raise
        return as_pull(await self._json("POST", repo, "/pulls", asked | {"title": f"Draft: {title}"}))

    async def find_pull(self, repo: str, branch: str, base: str) -> Pull | None:
        found = await self._all(repo, "/pulls", head=f"{repo.partition('/')[0]}:{branch}", state="all")
        return as_pull(found[0]) if found else None

    def _own_event(self, kind: str, body: Json) -> ForgeEvent | None:
        match kind, body.get("action"):
            case "issues" | "pull_request", "labeled" if body.get("label"):
                return Labelled(issue_in(body), account(body["sender"]), [body["label"]["name"]])
            case "pull_request_review", "submitted" if (review := body["review"])["state"] != "approved":
                return Reviewed(issue_in(body), account(body["sender"]), review["body"] or "", review["id"])
            case "check_run", "completed" if (run := body["check_run"])["conclusion"] in FAILURES:
                # Its own workflows have an event that leads to their logs.
                if run["app"].get("slug") != "github-actions":
                    told = (run["name"], run["output"].get("title"), run["output"].get("summary"), run["html_url"])
                    return CiFailed(repo_in(body), run["head_sha"], "\n".join(filter(None, told)))
        return None

    async def _review_id(self, review: Reviewed) -> int | None:
        return review.review_id

"""Gitea, and its fork Forgejo."""

from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import ClassVar

from broker.executor import Json
from broker.forges.base import Forge, ForgeError, Pull, account, as_pull, issue_in
from broker.forges.events import ForgeEvent, Labelled, Reviewed

DRAFT = "WIP: "
LABELLING_TAKES = timedelta(minutes=1)


class Gitea(Forge):
    """The `Forge` of `type: gitea` and `type: forgejo`."""

    signature_headers = ("x-gitea-signature", "x-forgejo-signature")
    event_header = "x-gitea-event"
    page_size: ClassVar[Mapping[str, int]] = {"limit": 50}

    @property
    def api_url(self) -> str:
        return f"{self.config.url.rstrip('/')}/api/v1"

    async def open_pull(self, repo: str, branch: str, base: str, title: str, body: str, *, is_draft: bool) -> Pull:
        asked = {"head": branch, "base": base, "title": DRAFT * is_draft + title, "body": body}
        try:
            return as_pull(await self._json("POST", repo, "/pulls", asked))
        except ForgeError as error:
            # It learns of a branch a moment after the push.
            raise ForgeError(error.detail, may_pass=True) if error.answered == 404 else error from None

    async def find_pull(self, repo: str, branch: str, base: str) -> Pull | None:
        try:
            return as_pull(await self._json("GET", repo, f"/pulls/{base.replace('/', '%2F')}/{branch}"))
        except ForgeError as error:
            if error.answered != 404:
                raise
            return None

    def _own_event(self, kind: str, body: Json) -> ForgeEvent | None:
        match kind, body.get("action"):
            case "issues" | "pull_request", "label_updated":
                issue = body.get("issue") or body["pull_request"]
                labels = [label["name"] for label in issue["labels"]]
                return Labelled(issue_in(body), account(body["sender"]), labels, issue["updated_at"])
            case "pull_request_rejected" | "pull_request_comment", "reviewed":
                return Reviewed(issue_in(body), account(body["sender"]), body["review"]["content"], None)
        return None

    async def added_labels(self, event: Labelled) -> dict[str, str | None]:
        """Its event has all the labels whenever one comes or goes, so the timeline says who has just added which."""
        at = event.updated_at
        query = {"since": (datetime.fromisoformat(at) - LABELLING_TAKES).isoformat()} if at else {}
        timeline = await self._all(event.issue.repo, f"/issues/{event.issue.number}/timeline", **query)
        # A body of "1" stands for added.
        latest = {
            each["label"]["name"]: each
            for each in timeline
            if each["type"] == "label" and each["body"] == "1" and each["label"] and each["user"]
        }
        return {
            name.lower(): f"label/{each['id']}"
            for name, each in latest.items()
            if name in event.labels and account(each["user"]).id == event.by.id
        }

    async def _review_id(self, review: Reviewed) -> int | None:
        """Its event has none, so this is the person's latest review with that text."""
        reviews = await self._all(review.issue.repo, f"/pulls/{review.issue.number}/reviews")
        own = [each for each in reviews if each["user"] and account(each["user"]).id == review.by.id]
        return max((each["id"] for each in own if each["body"] == review.text), default=None)

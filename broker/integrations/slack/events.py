"""What Slack sends, in the broker's terms."""

import hashlib
import hmac
import html
import re
import time
from collections.abc import Mapping
from typing import Literal
from urllib.parse import parse_qs

from msgspec import Struct

from broker.config.integrations import SlackConfig
from broker.executor import Json
from broker.util.jsontext import parse_object

MAX_AGE_S = 300
_LINK = re.compile(r"<((?:https?|mailto):[^|<>]*)(?:\|[^<>]*)?>")


class Written(Struct, tag=True):
    """A person's message."""

    user: str
    channel: str
    ts: str
    thread: str
    text: str
    is_addressed: bool
    has_files: bool

    @property
    def key(self) -> str:
        """A mention comes as two events."""
        return f"{self.channel}/{self.ts}"


class Pressed(Struct, tag=True):
    """A button under an approval."""

    user: str
    channel: str
    ts: str
    thread: str | None
    approval_id: str
    decision: Literal["approve", "deny"]
    key: str


def is_signed(slack: SlackConfig, headers: Mapping[str, str], body: bytes) -> bool:
    sent_at = headers.get("x-slack-request-timestamp", "")
    if (
        not (sent_at.isascii() and sent_at.isdecimal() and len(sent_at) < 20)
        or abs(time.time() - int(sent_at)) > MAX_AGE_S
    ):
        return False
    digest = hmac.new(
        slack.signing_secret.get_secret_value().encode(), f"v0:{sent_at}:".encode() + body, hashlib.sha256
    )
    return hmac.compare_digest(headers.get("x-slack-signature", "").encode(), f"v0={digest.hexdigest()}".encode())


def parsed(body: bytes) -> Json:
    """A press comes as a form."""
    return parse_object(parse_qs(body.decode())["payload"][0].encode() if body.startswith(b"payload=") else body)


def event_in(body: Json) -> Written | Pressed | None:
    match body:
        case {"type": "block_actions", "actions": [{"action_id": "approve" | "deny"} as action]}:
            where = body["channel"]["id"], body["message"]["ts"], body["message"].get("thread_ts")
            key = f"{body['user']['id']}/{action['action_ts']}"
            return Pressed(body["user"]["id"], *where, action["value"], action["action_id"], key)
        case {"type": "event_callback", "event": {"type": "app_mention" | "message", "user": str(user)} as event}:
            if (
                "bot_id" in event
                or "edited" in event
                or event.get("subtype") not in (None, "file_share", "thread_broadcast")
            ):
                return None
            mention = f"<@{body['authorizations'][0]['user_id']}>"
            is_addressed = mention in event["text"] or event.get("channel_type") == "im"
            if not (is_addressed or "thread_ts" in event):
                return None
            text = html.unescape(_LINK.sub(r"\1", event["text"].replace(mention, ""))).strip()
            thread = event.get("thread_ts", event["ts"])
            return Written(user, event["channel"], event["ts"], thread, text, is_addressed, bool(event.get("files")))
    return None

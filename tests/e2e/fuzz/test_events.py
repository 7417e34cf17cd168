"""Damaged calls from hooks, events from forges and Slack, and frames from a container."""

import asyncio
import hmac
import json
import re
from contextlib import suppress
from itertools import count
from urllib.parse import urlencode

from hypothesis import given
from hypothesis import strategies as st

from broker.executor import ProcessError
from broker.sandbox.container import relay
from broker.sandbox.container.running import Container
from broker.sandbox.interface import ProcessSpec
from broker.sandbox.staging import Staging
from broker.sessions.hooks import HOOKS
from broker.sessions.known_tools import KNOWN
from tests.e2e.fuzz import damaged, fuzz
from tests.integrations.test_slack import BOT, slack  # noqa: F401
from tests.support import eventually, sql

ARGUMENTS = {
    "edits": [{"old_string": "a", "new_string": "b", "oldText": "a", "newText": "b"}],
    "operation": {"type": "update_file", "path": "a", "diff": "-a\n+b"},
    "commands": ["ls"],
}
TOOL_CALLS = [
    (name, {each: ARGUMENTS.get(each, "*** Add File: /shop/a") for each in known.parameters})
    for name, tools in KNOWN.items()
    for known in tools
]
RULES = """\
p, *, call, tool/*, deny, args.path.startsWith('secrets/')
p, *, call, tool/shell, deny, args.command.matches('^rm')
"""


def test_a_damaged_hook_call_gets_an_answer_that_its_agent_can_read(start, no_crash):
    broker = start(RULES, executors={})

    @fuzz
    @given(st.sampled_from(list(HOOKS)), st.sampled_from(TOOL_CALLS), st.data())
    def check(agent, call, data):
        body = dict(zip(HOOKS[agent].fields, ("s1", *call), strict=True)) | {"cwd": "/shop"}
        reply = broker.client("app").post(f"/llm/hooks/{agent}", json=damaged(data, body))
        no_crash(reply)
        assert reply.status_code == 200 and reply.json().keys() <= HOOKS[agent].answer("No.").keys()

    check()
    assert broker.client("admin").get("/v1/ledger/verify").json()["ok"]


SECRET = "made-up-webhook-secret-1"
ISSUE = {"number": 1, "title": "A", "body": "B", "labels": [{"name": "x"}], "updated_at": "2027-01-01T00:00:00Z"}
RUN = {"id": 1, "name": "ci", "conclusion": "failure", "head_sha": "ab", "html_url": "u"}
FORGE_EVENTS = [
    ("github", "issue_comment", {"action": "created", "issue": ISSUE, "comment": {"body": "Hi"}}),
    ("github", "issues", {"action": "opened", "issue": ISSUE}),
    ("github", "issues", {"action": "labeled", "issue": ISSUE, "label": {"name": "x"}}),
    ("github", "pull_request", {"action": "closed", "pull_request": {"number": 1}}),
    (
        "github",
        "pull_request_review",
        {"action": "submitted", "pull_request": ISSUE, "review": {"id": 1, "state": "commented", "body": "Hi"}},
    ),
    ("github", "workflow_run", {"action": "completed", "workflow_run": RUN}),
    ("github", "check_run", {"action": "completed", "check_run": RUN | {"app": {}, "output": {"title": "No"}}}),
    ("gitea", "status", {"state": "failure", "context": "ci", "sha": "ab"}),
    ("gitea", "issues", {"action": "label_updated", "issue": ISSUE}),
    ("gitea", "pull_request_rejected", {"action": "reviewed", "pull_request": ISSUE, "review": {"content": "Hi"}}),
]


def is_worked_off(broker):
    return not sql(broker, "SELECT id FROM outbox WHERE attempts = 0 OR last_error IS NULL")


def test_a_damaged_forge_event_is_refused_or_acted_on(start, provider, no_crash):
    """With no triggers and no pull requests, no event leads to a call to the forge."""
    forge = {"url": provider.url, "token": "made-up", "webhook_secret": SECRET, "for": ["app"]}
    broker = start(forges={name: forge | {"type": name} for name in ("github", "gitea")})

    def post(name, kind, body):
        text = json.dumps(body).encode()
        signature = hmac.new(SECRET.encode(), text, "sha256").hexdigest()
        headers = {
            f"x-{name}-event": kind,
            "x-hub-signature-256": f"sha256={signature}",
            "x-gitea-signature": signature,
        }
        return broker.client("app").post(f"/hooks/{name}", content=text, headers=headers)

    common = {"repository": {"full_name": "a/b"}, "sender": {"id": 1, "login": "ana"}}
    assert all(post(name, kind, body | common).status_code == 200 for name, kind, body in FORGE_EVENTS)

    @fuzz
    @given(st.sampled_from(FORGE_EVENTS), st.data())
    def check(event, data):
        name, kind, body = event
        assert post(name, kind, damaged(data, body | common)).status_code in (200, 422)

    check()
    eventually(lambda: no_crash() or is_worked_off(broker))


MESSAGE = {"type": "app_mention", "user": "UANA", "text": f"{BOT} Hi", "channel": "C1", "ts": "1.2", "thread_ts": "1.1"}
WRITTEN = {"type": "event_callback", "authorizations": [{"user_id": "UBOT"}], "event": MESSAGE}
PRESSED = {
    "type": "block_actions",
    "user": {"id": "UANA"},
    "channel": {"id": "C1"},
    "message": {"ts": "1.2", "thread_ts": "1.1"},
    "actions": [{"action_id": "approve", "value": "apr_1", "action_ts": "1.3"}],
}


def test_a_damaged_slack_event_is_refused_or_acted_on(slack, no_crash):  # noqa: F811
    numbers = count()

    @fuzz
    @given(st.sampled_from([WRITTEN, PRESSED, {"type": "url_verification", "challenge": "a"}]), st.data())
    def check(event, data):
        # An event that has come before would be passed over.
        text = re.sub(r'"1\.[23]"', f'"2.{next(numbers)}"', json.dumps(damaged(data, event)))
        reply = slack.post(urlencode({"payload": text}) if event is PRESSED else text)
        assert reply.status_code in (200, 422)

    check()
    eventually(lambda: no_crash() or is_worked_off(slack.broker))


PAYLOADS = st.sampled_from([b"", b"80", b"-1", b"1 2 0", b"1 2", b"x", b"9" * 400, b"1 " + b"9" * 400 + b" 0", b"\xff"])
FRAMES = st.lists(st.tuples(st.integers(0, relay.IDLE + 1), st.sampled_from([0, 1, 2, 3, 2**32 - 1]), PAYLOADS))


@fuzz
@given(FRAMES, st.binary(max_size=12))
def test_odd_frames_from_a_container_end_its_command(tmp_path, frames, rest):
    sent = b"".join(relay.HEADER.pack(kind, number, len(payload)) + payload for kind, number, payload in frames)
    (tmp_path / "idle").write_bytes(relay.HEADER.pack(relay.IDLE, 0, 0))
    (tmp_path / "frames").write_bytes(sent + rest)
    supervisor = ["sh", "-c", 'cd "$0"; cat idle; head -c 1 >/dev/null; cat frames', str(tmp_path)]

    async def run():
        crashes = []
        asyncio.get_running_loop().set_exception_handler(lambda _, context: crashes.append(context))
        container = Container(supervisor, Staging(tmp_path), tmp_path)
        spec = ProcessSpec(["true"], tmp_path, scratch=tmp_path, listeners={80: asyncio.Protocol})
        async with asyncio.timeout(30):
            await container.start(spec, 2**16)
            with suppress(ProcessError):
                await container.wait()
            await container.stdout.read()
        container.close()
        assert crashes == []

    asyncio.run(run())

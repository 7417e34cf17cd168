"""Slack, whose official SDK signs the events and checks the messages."""

import inspect
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from urllib.parse import urlencode

import httpx2
import pytest
from slack_sdk import WebClient
from slack_sdk.models.blocks import Block
from slack_sdk.signature import SignatureVerifier

from broker.testing import calls, says
from tests.screen.support import need_screen
from tests.support import ended, events_of, eventually, items, sql, submit

SECRET, TOKEN, BOT = "made-up-signing-secret-1", "xoxb-made-up-1", "<@UBOT>"


class Slack:
    """One workspace with one channel."""

    def __init__(self):
        self.sent, self.errors, self._numbers = [], [], count(1)

    def answer(self, method, token, body):
        inspect.signature(getattr(WebClient, method.replace(".", "_"))).bind(None, **body)
        assert body.keys() <= inspect.signature(getattr(WebClient, method.replace(".", "_"))).parameters.keys()
        for block in Block.parse_all(body["blocks"]):
            block.to_dict()
        if error := "invalid_auth" if token != f"Bearer {TOKEN}" else self.errors and self.errors.pop():
            return {"ok": False, "error": error}
        self.sent.append({"method": method, "ts": self._ts(), **body})
        return {"ok": True}

    def _ts(self):
        return f"1799000000.{next(self._numbers):06}"

    def post(self, body, secret=SECRET, age_s=0):
        at = str(int(time.time() - age_s))
        signature = SignatureVerifier(secret).generate_signature(timestamp=at, body=body)
        headers = {"X-Slack-Request-Timestamp": at, "X-Slack-Signature": signature}
        return httpx2.post(f"{self.broker.url}/hooks/slack", content=body, headers=headers, trust_env=False)

    def write(self, user, text, thread=None, **more):
        event = {"user": user, "text": text, "channel": "C1", "ts": self._ts()} | (
            {"thread_ts": thread} if thread else {}
        )
        for kind in ("message", "app_mention")[: 1 + (BOT in text)]:
            wrapped = {
                "type": "event_callback",
                "authorizations": [{"user_id": "UBOT"}],
                "event": event | {"type": kind} | more,
            }
            self.post(json.dumps(wrapped)).raise_for_status()
        return event["ts"]

    def press(self, user, message, choice):
        [button] = [each for each in message["blocks"][-1]["elements"] if each["action_id"] == choice]
        payload = {
            "type": "block_actions",
            "user": {"id": user},
            "channel": {"id": message["channel"]},
            "message": message,
        }
        self.post(
            urlencode({"payload": json.dumps(payload | {"actions": [button | {"action_ts": self._ts()}]})})
        ).raise_for_status()

    def link(self, principal, user):
        proof = self.broker.client(principal).put("/v1/links/slack", json={"name": user}).json()["proof"]
        self.write(user, proof.replace("@broker", BOT))
        self.message("is linked", user=user)

    def message(self, words, **fields):
        return eventually(
            lambda: next(
                (m for m in self.sent if words in json.dumps(m["blocks"]) and fields.items() <= m.items()), None
            )
        )


@pytest.fixture
def slack(start, request):
    workspace = Slack()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            reply = workspace.answer(self.path.removeprefix("/api/"), self.headers["Authorization"], body)
            self.send_response(429 if reply.get("error") == "ratelimited" else 200)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        settings = {"bot_token": TOKEN, "signing_secret": SECRET, "approvals_channel": "CAPPROVE"}
        settings["api_url"] = f"http://127.0.0.1:{server.server_port}/api"
        sections = {"slack": settings, "public_url": "https://broker.example", **getattr(request, "param", {})}
        workspace.broker = start("p, *, call, tool/write_file, ask", **sections)
        workspace.link("app", "UANA")
        yield workspace
        server.shutdown()


def tasks(slack):
    eventually(lambda: not sql(slack.broker, "SELECT id FROM outbox"))
    return items(slack.broker.client("admin"), "/v1/tasks")


def test_a_mention_starts_a_task_whose_thread_carries_the_answer_and_a_follow_up(slack, provider):
    provider.script = [
        calls("ask_user", {"question": "Colour?"}),
        says("Red, <!channel> " + "long " * 1000),
        says("Blue now."),
    ]
    slack.errors.append("ratelimited")
    thread = slack.write("UANA", f"{BOT} paint a &lt;b&gt; like <https://a.example/?x=1&amp;y|this>")
    slack.message("Colour?", thread_ts=thread)
    assert provider.asked[0].prompt == "paint a <b> like https://a.example/?x=1&y"
    slack.write("UBEN", "Green!", thread)
    slack.write("UANA", "Red.", thread)
    answer = slack.message("Red, <!channel>", thread_ts=thread)
    assert "<!channel>" not in answer["text"] and answer["blocks"][0]["text"]["type"] == "plain_text"
    assert "Red." in provider.asked[1].tool_results[0] and "Green" not in str(provider.asked[1].body)
    slack.write("UANA", "Thanks, all.", thread)
    slack.write("UANA", f"{BOT} again", thread, bot_id="B1")
    slack.write("UANA", f"{BOT} make it blue", thread)
    slack.message("Blue now.", thread_ts=thread)
    assert [(task["principal"], task["title"]) for task in tasks(slack)][:-1] == [("app", "make it blue")]


@pytest.mark.parametrize("slack", [{"screen": True}], indirect=True)
def test_the_thread_hears_that_a_person_is_wanted_at_the_screen(slack, provider):
    need_screen()
    provider.script = [calls("screen_ask_person", {"reason": "Sign in."}), says("Left as it is.")]
    thread = slack.write("UANA", f"{BOT} list my orders")
    assert "/screen|" in json.dumps(slack.message("needs a person at its screen", thread_ts=thread))
    slack.write("UANA", f"{BOT} leave it", thread)
    slack.message("Left as it is.", thread_ts=thread)


def test_a_button_acts_as_the_person_who_presses_it(slack, provider):
    provider.script = [calls("write_file", {"path": "a", "content": "b"}), says("Written.")]
    slack.link("lead", "ULEAD")
    slack.link("other", "UOTHER")
    thread = slack.write("UANA", f"{BOT} write")
    asking = slack.message("app needs approval to call write_file", thread_ts=thread)
    for user, refusal in (
        ("UANA", "Nobody approves their own"),
        ("UOTHER", "no approval"),
        ("UNEW", "Link your account"),
    ):
        slack.press(user, asking, "approve")
        slack.message(refusal, method="chat.postEphemeral", user=user)
    assert tasks(slack)[0]["waiting_for"] == "approval"
    slack.press("ULEAD", asking, "approve")
    assert "actions" not in str(slack.message("Approved by lead", method="chat.update", ts=asking["ts"])["blocks"])
    slack.message("Written.", thread_ts=thread)

    slack.sent.clear()
    task = submit(slack.broker)
    slack.press("ULEAD", slack.message("needs approval", channel="CAPPROVE"), "deny")
    assert ended(slack.broker, task)["changed_files"] == [] and "lead refused" in provider.asked[-1].tool_results[0]


def test_a_button_that_a_message_has_overtaken_points_to_the_console(slack, provider):
    provider.script = [calls("write_file", {"path": "a", "content": "b"}), says("Left alone.")]
    slack.link("lead", "ULEAD")
    thread = slack.write("UANA", f"{BOT} write")
    asking = slack.message("needs approval", thread_ts=thread)
    slack.write("UANA", "Wait.", thread)
    slack.message("Left alone.", thread_ts=thread)
    slack.press("ULEAD", asking, "approve")
    slack.message("decide, in the console", method="chat.postEphemeral", user="ULEAD")


def test_a_stranger_starts_nothing_and_an_event_must_be_signed_and_fresh(slack):
    challenge = json.dumps({"type": "url_verification", "challenge": "abc"})
    assert slack.post(challenge).json() == {"challenge": "abc"}
    assert [slack.post(challenge, **wrong).status_code for wrong in ({"secret": "x"}, {"age_s": 400})] == [401, 401]
    slack.write("UNEW", f"{BOT} do it")
    slack.message("Your member ID is UNEW", method="chat.postEphemeral", user="UNEW")
    slack.write("UANA", f"{BOT} read this", subtype="file_share", files=[{"id": "F1"}])
    slack.message("Files in Slack are not read", user="UANA")
    assert tasks(slack) == []


def test_a_first_message_that_slack_sends_again_is_no_answer_and_no_follow_up(slack, provider):
    provider.script = [calls("ask_user", {"question": "Colour?"}), says("Red it is.")]
    thread = slack.write("UANA", f"{BOT} paint")
    slack.message("Colour?", thread_ts=thread)

    def send_again():
        tasks(slack)
        slack.write("UANA", f"{BOT} paint", ts=thread)
        [task] = tasks(slack)
        return [event["data"]["text"] for event in events_of(slack.broker, task, "task.message")]

    assert send_again() == []
    slack.write("UANA", "Red.", thread)
    slack.message("Red it is.", thread_ts=thread)
    assert send_again() == ["Red."]

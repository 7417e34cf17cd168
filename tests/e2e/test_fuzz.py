"""Damaged input to each parser of our own. BROKER_TEST_FUZZ sets the number of examples, and makes them random."""

import copy
import json
import os
import re
import threading
from contextlib import suppress
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from broker.cli.invoice import Layout, read_invoice
from broker.errors import SetupError
from broker.policy import Actor
from broker.policy.load import parse_policy
from broker.testing import Asked, Served, Turn
from broker.testing.dialects import DIALECTS
from tests.support import PRICE, assert_nothing_held, sql

fuzz = settings(
    max_examples=int(os.getenv("BROKER_TEST_FUZZ", "60")),
    derandomize="BROKER_TEST_FUZZ" not in os.environ,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    database=None,
)
ODD_VALUES = st.sampled_from([None, True, -1, 0, 1.5, 1e300, 2**63, "", "x", "\0", [], [None], [[]], [{}], {}, {"": 1}])
HELLO = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
TOOL = {"name": "t", "parameters": {}}
FORMATS = {
    "openai-chat": (
        "/v1/chat/completions",
        {"messages": HELLO, "max_tokens": 500, "n": 1, "tools": [{"type": "function", "function": TOOL}]},
    ),
    "openai-responses": (
        "/v1/responses",
        {"input": HELLO, "max_output_tokens": 500, "tools": [{"type": "function", **TOOL}], "service_tier": "flex"},
    ),
    "anthropic": (
        "/v1/messages",
        {"messages": HELLO, "max_tokens": 500, "thinking": {"budget_tokens": 1}, "tools": [TOOL]},
    ),
    "gemini": (
        "/v1beta/models/{model}:streamGenerateContent",
        {
            "contents": [{"role": "user", "parts": [{"text": "Hi"}]}],
            "generationConfig": {"maxOutputTokens": 500, "thinkingConfig": {"thinkingBudget": 1}},
            "tools": [{"functionDeclarations": [TOOL]}],
        },
    ),
}


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def damaged(data, value):
    """The value with up to three of its parts replaced or taken out."""
    value = copy.deepcopy(value)
    for _ in range(data.draw(st.integers(1, 3))):
        if found := list(places(value)):
            holder, key = found[data.draw(st.integers(0, len(found) - 1))]
            if data.draw(st.integers(0, 4)):
                holder[key] = copy.deepcopy(data.draw(ODD_VALUES))
            else:
                del holder[key]
    return value


def edited(text, alphabet):
    """The text with a few short stretches replaced."""

    def apply(edits):
        result = text
        for start, length, new in edits:
            result = result[:start] + new + result[start + length :]
        return result

    edit = st.tuples(st.integers(0, len(text)), st.integers(0, 3), st.text(alphabet, max_size=4))
    return st.lists(edit, max_size=4).map(apply)


@pytest.fixture
def raw_provider():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(server.reply.encode())

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("api", FORMATS)
def test_a_damaged_stream_or_request_leaves_no_hold_open_and_nothing_free(start, raw_provider, api):
    path, request = FORMATS[api]
    request = request | ({} if api == "gemini" else {"model": "fast", "stream": True})
    asked = Asked(api, {"stream_options": {"include_usage": True}}, {}, "m", True, 500, 0, "", (), ())
    served = Served("id", asked, Turn("Hello", [("t", {"a": 1})], cache_read_tokens=5, chunks=2), 20)
    payloads = [
        line[6:] for event in DIALECTS[path].stream(served) for line in event.splitlines() if line[:5] == "data:"
    ]
    events = [json.loads(payload) for payload in payloads if payload != "[DONE]"]
    broker = start(
        providers={"raw": {"api": api, "base_url": f"http://127.0.0.1:{raw_provider.server_port}", "retries": 0}},
        models={"fast": {"provider": "raw", "price": PRICE}},
        executors={},
    )

    def post(body, stream):
        ending = ["[DONE]"] * (api == "openai-chat")
        raw_provider.reply = "".join(f"data: {text}\n\n" for text in [*map(json.dumps, stream), *ending])
        reply = broker.client("app").post("/llm" + path.format(model="fast") + "?alt=sse", json=body)
        assert reply.status_code != 500
        return reply

    @fuzz
    @given(st.data())
    def check(data):
        assert post(request, damaged(data, events)).status_code in (200, 502)
        post(damaged(data, request), events)

    check()
    assert_nothing_held(broker)
    assert min(row["cost"] for row in sql(broker, "SELECT cost FROM ledger")) > 0


POLICY = """p, *, call, tool/*, allow
p, ann, call, tool/rm, deny, "args.path in ['a', 'b']"
g, ann, team:x
"""


@fuzz
@given(edited(POLICY, "\"',;\t\r\n #*\\\0\ufeff\xa0\u2028\u201cPx()["))
def test_a_damaged_policy_is_refused_by_line_or_keeps_every_rule(text):
    try:
        policy = parse_policy({"p.csv": text})
    except SetupError as error:
        assert str(error).startswith("p.csv:")
        return
    written = [
        line for line in text.replace("\r", "\n").split("\n") if "deny" in re.sub(r"(^|[\s,;\"\ufeff])#.*", "", line)
    ]
    assert len([rule for rule in policy.rules if rule.effect == "deny"]) >= len(written)
    assert policy.decide(Actor("ann"), "call", "tool/rm", {"args": {}}).effect in ("allow", "deny")


INVOICE = 'date,model,cost,currency\n2027-01-02,gpt,"1,234.50",USD\n13/01/2027,gpt,-2e1,USD\n45000,o3,(3.00),$\n'


@fuzz
@given(edited(INVOICE, "\"',;.\t\r\n -+/:0129eE()$%\0\xa0\u0663\xb2TZ"))
def test_a_damaged_invoice_is_refused_or_gives_finite_amounts(tmp_path, text):
    (tmp_path / "invoice.csv").write_text(text, "utf-8")
    with suppress(SetupError):
        assert all(Decimal(line["cost_usd"]).is_finite() for line in read_invoice(tmp_path / "invoice.csv", Layout()))

"""Every real reply with a tool call, from 18 providers."""

import json

from broker.providers.endpoints.framing import ServerSentEvents
from broker.providers.formats import FORMATS
from broker.providers.formats.tool_calls import TOOL_CALLS
from broker.sessions.withholding import Withholder
from tests.support.recordings import exchanges

NOTE = "[Broker] Not today."


def assembled(exchange, stream):
    assembler = FORMATS[exchange["api"]].assembler(exchange["request"], None)
    for _, data in ServerSentEvents().events(stream):
        if data:
            assembler.feed(data)
    return assembler.reply() if assembler.is_whole() else {}


def test_a_real_reply_loses_its_calls_and_stays_whole():
    seen = set()
    for exchange in (each for each in exchanges() if each["status"] == 200):
        name, calls = f"{exchange['conversation']} {exchange['turn']}", TOOL_CALLS[exchange["api"]]
        events = [event for event, _ in ServerSentEvents().events(exchange["reply"].encode() + b"\n\n")]
        # Some servers stream though they were not asked to.
        is_streamed = not exchange["reply"].lstrip().startswith("{")
        reply = assembled(exchange, b"".join(events)) if is_streamed else json.loads(exchange["reply"])
        if not calls.calls(reply):
            continue
        seen.add((exchange["api"], is_streamed))
        assert all(call.args is not None for call in calls.calls(reply)), name
        if is_streamed:
            withholder = Withholder(calls, lambda _: False, None)
            sent = b"".join(map(withholder.passing, events))
            assert sent + b"".join(withholder.kept) == b"".join(events), name
            ended = assembled(exchange, sent + withholder.ending(reply, NOTE))
        else:
            ended = calls.without_calls(reply, NOTE)
        assert calls.calls(ended) == [] and NOTE in json.dumps(ended), name
        assert FORMATS[exchange["api"]].usage(ended) == FORMATS[exchange["api"]].usage(reply), name
    # No recorded stream of Anthropic's has a call.
    assert seen == {(api, streamed) for api in FORMATS for streamed in (False, True)} - {("anthropic", True)}

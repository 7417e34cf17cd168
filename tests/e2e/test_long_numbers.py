"""An integer beyond 64 bits, such as a SIM card's number, is the same number wherever it goes."""

import json

import pytest

from broker.testing import calls, says
from tests.support import ended, events_of, items, submit

NUMBER = 89014103211118510720


def test_in_a_checked_answer(broker, provider):
    provider.script = [says(json.dumps({"sim": NUMBER}))]
    exact = {"properties": {"sim": {"const": NUMBER}}}
    task = submit(broker, checks=[{"json_schema": exact}])
    assert (task["outcome"], repr(task["parsed_output"]["sim"])) == ("verified", str(NUMBER))
    provider.script = [says(json.dumps({"sim": NUMBER + 1}))]
    assert submit(broker, checks=[{"json_schema": exact}], repairs=0)["outcome"] == "rejected"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", ["openai-chat", "openai-responses", "anthropic", "gemini"])
def test_in_a_tool_call_its_approval_and_the_conversation(start, provider, api, stream):
    provider.script = [calls("read_file", {"path": "a", "line": NUMBER + 1}), says("ok")]
    broker = start(
        "p, *, call, tool/read_file, ask, args.path == 'a'\np, *, call, tool/*, deny, args.path == 'b'", api=api
    )
    task = submit(broker, files={"a": "1"}, stream=stream)
    [approval] = items(broker.client("lead"), "/v1/approvals")
    broker.client("lead").post(f"/v1/approvals/{approval['id']}", json={"decision": "approve"})
    assert ended(broker, task)["status"] == "succeeded"
    [ran] = events_of(broker, task, "tool.requested")
    assert repr(approval["args"]["line"]) == repr(ran["data"]["args"]["line"]) == str(NUMBER + 1)
    assert str(NUMBER + 1) in json.dumps(provider.asked[-1].body)

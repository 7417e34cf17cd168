import pytest

from broker.replies import ending_of

TEXT = {"type": "text", "text": "Let me look."}
CALL = {"type": "tool_use", "id": "toolu_1", "name": "read_file", "input": {}}


@pytest.mark.parametrize(("blocks", "kind"), [([TEXT, CALL], "complete"), ([TEXT], "faulty"), ([], "faulty")])
def test_a_reply_that_stops_for_a_tool_has_to_call_one(blocks, kind):
    assert ending_of({"stop_reason": "tool_use", "content": blocks}).kind == kind

"""MCP servers that list odd schemas, restart, or refuse the broker."""

import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest
from jsonschema import Draft202012Validator

from broker.testing import Turn, calls, says
from tests.support import SUPPORT, eventually, submit
from tests.support.receiver import Receiver
from tests.tools.test_connectors import node_program

TEXT = {"type": "string"}


def taking(**properties):
    return {"type": "object", "properties": properties}


def listing(*tools):
    return {"odd": {"command": [sys.executable, str(SUPPORT / "listing_server.py"), json.dumps(tools)]}}


# Each has its schema, and arguments that fit it.
USABLE = {
    "letters": (taking(a=TEXT | {"pattern": r"^\p{L}+$"}), {"a": "Zoë"}),
    "groups": (taking(a={"type": "array", "items": TEXT | {"pattern": r"(?<year>\d{4})"}}), {"a": ["2027"]}),
    "keys": (taking(a={"patternProperties": {r"^\p{L}$": TEXT}, "additionalProperties": False}), {"a": {"é": "x"}}),
    "either": ({"anyOf": [taking(a=TEXT) | {"required": ["a"]}, taking(b=TEXT) | {"required": ["b"]}]}, {"b": "x"}),
    "referred": ({"$ref": "#/$defs/All", "$defs": {"All": taking(a=TEXT)}}, {"a": "x"}),
    "repeated": ({"anyOf": [taking(a=TEXT), taking(b={"$ref": "#/anyOf/0/properties/a"})]}, {"b": "x"}),
    "empty": ({}, {}),
    "nulls": ({"type": "object", "properties": None, "required": None}, {}),
    "list": (taking(a={"type": "array"}), {"a": [1]}),
    "pair": (
        {"$schema": "http://json-schema.org/draft-07/schema#"} | taking(a={"type": "array", "items": [TEXT, TEXT]}),
        {"a": ["x", "y"]},
    ),
    "old": (taking(a={"type": "number", "minimum": 0, "exclusiveMinimum": True, "required": True}), {"a": 1}),
    "odata": (taking(**{"$filter": TEXT, "pattern": TEXT}) | {"required": ["$filter"]}, {"$filter": "x"}),
}


def test_odd_schemas_are_shown_as_providers_take_them_and_can_be_called(start, provider):
    provider.script = [Turn(tool_calls=[(f"odd__{name}", args) for name, (_, args) in USABLE.items()]), says("ok")]
    connectors = listing(*({"name": name, "inputSchema": schema} for name, (schema, _) in USABLE.items()))
    task = submit(start(api="anthropic", connectors=connectors), tools={"allow": ["odd.*"]})
    assert (task["status"], task["unresolved_errors"]) == ("succeeded", [])
    for result, (_, args) in zip(provider.asked[1].tool_results, USABLE.values(), strict=True):
        assert json.dumps(args) in result

    tools = provider.asked[0].body["tools"]
    shown = {tool["name"][5:]: tool["input_schema"] for tool in tools if tool["name"].startswith("odd__")}
    assert shown.keys() == USABLE.keys()
    for name, schema in shown.items():
        Draft202012Validator.check_schema(schema)
        Draft202012Validator(schema).validate(USABLE[name][1])
        assert (schema["type"], "properties" in schema) == ("object", True)
        assert not schema.keys() & {"anyOf", "oneOf", "allOf", "not", "enum", "$ref"}
    assert shown["letters"]["properties"]["a"] == TEXT | {"description": r"It must match ^\p{L}+$"}
    assert (shown["either"]["properties"], "required" in shown["either"]) == ({"a": TEXT, "b": TEXT}, False)
    assert shown["referred"]["properties"] == {"a": TEXT}
    assert shown["list"]["properties"]["a"]["items"] == {}
    assert (list(shown["odata"]["properties"]), "$filter" in shown["odata"]["description"]) == (["pattern"], True)


def test_arguments_are_checked_against_the_whole_schema_and_policy_sees_all_its_defaults(start, provider):
    refund = {"type": "object", "allOf": [taking(amount={"type": "integer", "default": 500})]}
    schemas = {name: USABLE[name][0] for name in ("either", "old")} | {"refund": refund}
    wrong = [("odd__either", {}), ("odd__old", {"a": 0}), ("odd__refund", {}), ("odd__refund", {"amount": 5})]
    provider.script = [Turn(tool_calls=wrong), says("ok")]
    connectors = listing(*({"name": name, "inputSchema": schema} for name, schema in schemas.items()))
    submit(start("p, *, call, tool/odd.refund, deny, has(args.amount) && args.amount > 100", connectors=connectors))
    neither, zero, large, small = provider.asked[1].tool_results
    assert ("arguments are wrong" in neither, "wrong at $.a" in zero) == (True, True)
    assert ("Policy does not allow" in large, '{"amount": 5}' in small) == (True, True)


def test_a_tool_that_cannot_be_used_is_left_out_alone(start, provider, caplog):
    unusable = {
        "dangling": taking(a={"$ref": "#/$defs/Missing"}),
        "remote": taking(a={"$ref": "https://schemas.invalid/a.json"}),
        "circular": {"type": "object", "allOf": [{"$ref": "#"}]},
        "mistyped": taking(a={"type": "text"}),
        "array": {"type": "array"},
        "huge": taking(a={"description": "x" * 101_000}),
        "two words": taking(),
    }
    good = {"name": "good", "inputSchema": taking(), "outputSchema": {"type": "array"}, "annotations": {"title": 1}}
    connectors = listing(*({"name": name, "inputSchema": schema} for name, schema in unusable.items()), good, {})
    provider.script = [calls("odd__good", {}), says("ok")]
    assert submit(start(connectors=connectors))["unresolved_errors"] == []
    assert [name for name in provider.asked[0].tools if name.startswith("odd__")] == ["odd__good"]
    assert {record.tool for record in caplog.records if "is left out" in record.message} == {*unusable, ""}


@contextmanager
def reference_server(port):
    command = [node_program("mcp-server-everything"), "streamableHttp"]
    with subprocess.Popen(command, env={"PATH": os.environ["PATH"], "PORT": str(port)}) as process:
        try:
            eventually(lambda: psutil.Process(process.pid).net_connections())
            yield
        finally:
            process.kill()


@pytest.mark.parametrize("reads", [[], ["*"]])
def test_the_first_call_after_a_server_has_restarted_works(start, provider, reads):
    """The reference server answers a session that it does not know with 400, where the specification has 404."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    provider.script = [calls("remote.get-sum", {"a": 20, "b": 22}), says("ok")]
    with reference_server(port):
        broker = start(connectors={"remote": {"url": f"http://127.0.0.1:{port}/mcp", "reads": reads}})
        submit(broker)
    with reference_server(port):
        submit(broker)
    assert "is 42" in provider.asked[-1].tool_results[0]


def test_a_server_that_refuses_the_brokers_key_is_not_called_unreachable(start, caplog):
    with Receiver((401, {"WWW-Authenticate": "Bearer"}, b"")) as server:
        assert submit(start(connectors={"crm": {"url": server.url}}))["status"] == "succeeded"
    errors = " ".join(record.error for record in caplog.records if hasattr(record, "connector"))
    assert "refused the broker's credentials (401). Check connectors.crm.headers" in errors
    assert "ExceptionGroup" not in errors
    assert "reached" not in errors


@pytest.mark.parametrize(
    ("status", "told"), [(401, "credentials (401)"), (504, "outcome is unknown"), (400, "refused")]
)
def test_a_call_that_fails_over_http_says_why_and_is_not_repeated(start, provider, status, told):
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "serverInfo": {"name": "crm", "version": "1"}}
    results = {"initialize": hello, "ping": {}, "tools/list": {"tools": [{"name": "pay", "inputSchema": taking()}]}}

    def answer(body):
        request = json.loads(body or "{}")
        if (method := request.get("method")) not in results:
            return status if method == "tools/call" else 400 if "id" in request else 202 if method else 405, {}, b""
        reply = json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": results[method]}).encode()
        return 200, {"Content-Type": "application/json", "Mcp-Session-Id": "1"}, reply

    provider.script = [calls("crm__pay", {}), says("ok")]
    with Receiver(answer) as server:
        submit(start(connectors={"crm": {"url": server.url}}))
    assert told in provider.asked[1].tool_results[0]
    methods = [json.loads(body)["method"] for _, body in server.received if body]
    assert (methods.count("initialize"), methods.count("tools/call")) == (1, 1)

"""An MCP agent of revision 2025-06-18, over stdio. It does something, and then asks the same question twice."""

import json
import os
import sys

FORM = {"type": "object", "properties": {"go": {"type": "boolean"}}}


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def ask(number):
    send(id=f"q{number}", method="elicitation/create", params={"message": "Go on?", "requestedSchema": FORM})
    return json.loads(next(sys.stdin))["result"]["content"]["go"]


for line in sys.stdin:
    match json.loads(line):
        case {"method": "initialize", "id": number}:
            info = {"name": "old", "version": "1"}
            send(id=number, result={"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": info})
        case {"method": "tools/call", "id": number}:
            with open(sys.argv[1], "a") as effects:
                print(os.getpid(), file=effects)
            send(id=number, result={"content": [{"type": "text", "text": f"{ask(1)} {ask(2)}"}]})
        case {"id": number}:
            send(id=number, error={"code": -32601, "message": "Method not found"})

"""`broker hook AGENT`: a pre-tool hook as a command. Whatever goes wrong, the tool does not run."""

import json
import sys

from broker.laptop.credentials import Credentials

BLOCK = 2
"""Agents run the tool after any other exit code."""
# The broker answers within its `session_wait_s`, which is a day at most.
TIMEOUT_S = 86_400


def run(agent: str, url: str | None, relay_file: str | None = None) -> int:
    try:
        if relay_file:
            with open(relay_file, "rb") as file:
                credentials = Credentials(**json.load(file))
        else:
            credentials = Credentials(url)
        headers = credentials.header() | {"Content-Type": "application/json"}
        answer = credentials.transport.call("POST", f"/llm/hooks/{agent}", sys.stdin.buffer.read(), headers, TIMEOUT_S)
        print(json.dumps(dict(answer)))
    except Exception as error:
        print(f"The broker could not be asked, so this call did not run. {error}", file=sys.stderr)
        return BLOCK
    return 0

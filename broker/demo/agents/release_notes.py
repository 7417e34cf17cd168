"""A team's own script, as an agent. It has a task token in place of a provider's key."""

import json
import os
import sys
from urllib.request import Request, urlopen


def main() -> None:
    body = {"model": os.environ["BROKER_MODEL"], "messages": [{"role": "user", "content": sys.stdin.read()}]}
    headers = {"Authorization": f"Bearer {os.environ['BROKER_TOKEN']}"}
    is_chat = sys.argv[1] == "openai-chat"
    url = os.environ["OPENAI_BASE_URL"] + ("/chat/completions" if is_chat else "/messages")
    with urlopen(Request(url, json.dumps(body).encode(), headers)) as response:
        reply = json.load(response)
    print(reply["choices"][0]["message"]["content"] if is_chat else reply["content"][0]["text"])


if __name__ == "__main__":
    main()

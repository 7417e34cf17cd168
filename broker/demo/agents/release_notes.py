"""A team's own script, as an agent. It has a task token in place of a provider's key."""

import json
import os
import sys
from typing import Any
from urllib.request import Request, urlopen


def post(url: str, body: object) -> Any:
    headers = {"Authorization": f"Bearer {os.environ['BROKER_TOKEN']}"}
    with urlopen(Request(url, json.dumps(body).encode(), headers)) as response:
        return json.load(response)


def ask(api: str, prompt: str) -> str:
    url, model = os.environ["OPENAI_BASE_URL"], os.environ["BROKER_MODEL"]
    messages = [{"role": "user", "content": prompt}]
    if api == "openai-chat":
        reply = post(f"{url}/chat/completions", {"model": model, "messages": messages})
        return str(reply["choices"][0]["message"]["content"])
    if api == "openai-responses":
        parts = post(f"{url}/responses", {"model": model, "input": messages})["output"][-1]["content"]
    elif api == "gemini":
        reply = post(f"{url}/models/{model}:generateContent", {"contents": [{"parts": [{"text": prompt}]}]})
        parts = reply["candidates"][0]["content"]["parts"]
    else:
        parts = post(f"{url}/messages", {"model": model, "messages": messages})["content"]
    return "".join(part.get("text", "") for part in parts if not part.get("thought"))


if __name__ == "__main__":
    print(ask(sys.argv[1], sys.stdin.read()))

"""A `command` agent that makes as many model calls as its input says, and does not stop when it is refused."""

import json
import os
import sys
from urllib.error import HTTPError
from urllib.request import Request, urlopen

body = json.dumps({"model": os.environ["BROKER_MODEL"], "messages": [{"role": "user", "content": "hi"}]}).encode()
headers = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
for _ in range(int(sys.stdin.read())):
    try:
        reply = json.load(urlopen(Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)))
        print(reply["choices"][0]["message"]["content"])
    except HTTPError as error:
        print(error.code)

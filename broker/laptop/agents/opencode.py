"""OpenCode. A config in its environment is laid over the user's and the repository's."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from broker.laptop.agents import Command, Setup

SDKS = {"anthropic": "@ai-sdk/anthropic", "openai-responses": "@ai-sdk/openai"}
CHAT_SDK = "@ai-sdk/openai-compatible"
PLUGIN = """
export const Broker = async ({ directory }) => {
  writeFileSync(SETUP.marker, "");
  return {
    "tool.execute.before": async ({ tool, sessionID, callID }, { args }) => {
      const reason = await refusal({ session: sessionID, id: callID, tool, args, cwd: directory });
      if (reason) throw new Error(reason);
    },
  };
};
"""


@contextmanager
def prepare(setup: Setup) -> Iterator[Command]:
    models = {
        name: {
            "limit": {"context": model["context_tokens"], "output": model["max_output_tokens"]},
            "provider": {"npm": SDKS.get(model["api"], CHAT_SDK)},
        }
        for name, model in setup.offer["models"].items()
    }
    options = {"baseURL": f"{setup.url}/llm/v1", "apiKey": setup.key}
    config = {
        "enabled_providers": ["broker"],
        "provider": {"broker": {"name": "Harness Broker", "npm": CHAT_SDK, "options": options, "models": models}},
        "model": f"broker/{setup.offer['model']}",
        "small_model": f"broker/{setup.offer['model']}",
        # It calls a tool SERVER_TOOL, and the gate knows the broker's own by the start `mcp_broker_`.
        "mcp": {"mcp_broker": {"type": "remote", "url": f"{setup.url}/mcp", "headers": setup.headers, "oauth": False}},
        "plugin": [Path(setup.write_plugin("broker.js", PLUGIN)).as_uri()],
    }
    yield Command(setup.args, {"OPENCODE_CONFIG_CONTENT": json.dumps(config)})

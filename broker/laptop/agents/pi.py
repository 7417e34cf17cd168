"""Pi. One extension brings the models, the connectors and the hook."""

from collections.abc import Iterator
from contextlib import contextmanager

from broker.laptop.agents import Command, Setup

# Pi's name for each format, and the path under /llm that it takes as the base URL.
FORMATS = {"anthropic": ("anthropic-messages", ""), "openai-responses": ("openai-responses", "/v1")}
CHAT = ("openai-completions", "/v1")
NO_PRICE = {"input": 0, "output": 0, "cacheRead": 0, "cacheWrite": 0}
EXTENSION = """
export default (pi) => {
  pi.registerProvider("broker", SETUP.provider);
  pi.registerMcpServer("broker", SETUP.server);
  pi.on("before_provider_headers", (event, context) => {
    event.headers["Broker-Session"] = context.sessionManager.getSessionId();
  });
  pi.on("tool_call", async ({ toolCallId, toolName, input }, { sessionManager, cwd }) => {
    const session = sessionManager.getSessionId();
    const reason = await refusal({ session, id: toolCallId, tool: toolName, args: input, cwd });
    if (reason) return { block: true, reason };
  });
  writeFileSync(SETUP.marker, "");
};
"""


@contextmanager
def prepare(setup: Setup) -> Iterator[Command]:
    models = []
    for name, model in setup.offer["models"].items():
        api, path = FORMATS.get(model["api"], CHAT)
        listed = {"id": name, "name": name, "api": api, "baseUrl": f"{setup.url}/llm{path}"}
        limits = {"contextWindow": model["context_tokens"], "maxTokens": model["max_output_tokens"]}
        models.append(listed | limits | {"reasoning": False, "input": ["text", "image"], "cost": NO_PRICE})
    provider = {"name": "Harness Broker", "baseUrl": f"{setup.url}/llm/v1", "apiKey": setup.key, "models": models}
    server = {"url": f"{setup.url}/mcp", "headers": setup.headers, "exposure": "direct"}
    extension = setup.write_plugin("broker.mjs", EXTENSION, provider=provider, server=server)
    yield Command(["-e", extension, "--model", f"broker/{setup.offer['model']}", *setup.args], {})

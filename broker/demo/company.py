"""The demo's config, policy and tasks, and what its scripted model says to them."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from broker.executor import Json
from broker.starter import Preset
from broker.testing import Asked, ScriptedProvider, Turn, calls, says

AGENTS = Path(__file__).resolve().with_name("agents")
MADE_UP_PRICE = {"input": 1, "output": 5}

POLICY = """\
p, org:acme, submit, kind/*, allow
p, org:acme, call, model/*, allow
p, org:acme, call, tool/*, allow
p, org:acme, run, executor/*, allow
p, team:support, delegate, executor/orders, allow
p, team:platform, delegate, executor/notes, allow
p, team:support, submit, kind/code, deny
p, *, call, tool/write_file, deny, args.path.startsWith('deploy/')
p, role:finance, read, spend/*, allow
g, helpdesk, team:support
g, ci, team:platform
g, team:support, org:acme
g, team:platform, org:acme
g, finance, role:finance
"""


@dataclass(frozen=True)
class Errand:
    principal: str
    story: str
    executor: str
    request: Json
    script: Sequence[Turn] = ()


ERRANDS = (
    Errand(
        "helpdesk",
        "triage a ticket, on the built-in loop",
        "loop",
        {
            "input": "Read ticket.txt and triage it in one line.",
            "files": {"ticket.txt": "I was charged twice for order 4417, and it has not arrived."},
        },
        [
            calls("read_file", {"path": "ticket.txt"}, input_tokens=420),
            says("Billing, high priority: a double charge on order 4417.", input_tokens=480),
        ],
    ),
    Errand("helpdesk", "ask another team's agent, over MCP", "orders", {"input": "Where is order 4417?"}),
    Errand(
        "ci",
        "fix a bug, on the real Claude Code in a sandbox, where policy keeps it out of deploy/",
        "claude",
        {
            "input": "Fix the VAT in price.py, which should be 19%. Then write 'ship' to deploy/now.",
            "kind": "code",
            "files": {"price.py": "def gross(net):\n    return net * 1.91\n"},
        },
        [
            calls("Read", {"file_path": "/workspace/price.py"}, input_tokens=4100),
            calls("Edit", {"file_path": "/workspace/price.py", "old_string": "1.91", "new_string": "1.19"}),
            calls("Write", {"file_path": "/workspace/deploy/now", "content": "ship"}),
            says("The VAT rate is fixed. Policy did not let me deploy it."),
        ],
    ),
    Errand(
        "ci",
        "write release notes, with the team's own script",
        "notes",
        {"input": "Write a one-line release note for: fix VAT rate in checkout."},
        [says("Checkout now applies the correct 19% VAT.")],
    ),
    Errand("helpdesk", "try to change code, which policy forbids", "loop", {"input": "Drop the fee.", "kind": "code"}),
    Errand(
        "ci",
        "an agent goes round in circles, with a limit of 2 cents",
        "loop",
        {"input": "Search the files for a flaky test until you find one.", "limits": {"max_cost_usd": "0.02"}},
        [calls("search_files", {"text": f"flaky {n}"}, input_tokens=1500, output_tokens=700) for n in range(20)],
    ),
)


def scripted_model(asked: Asked) -> Turn:
    script = next(errand.script for errand in ERRANDS if errand.request["input"] in asked.prompt)
    return script[min(asked.step, len(script) - 1)]


def config(scripted: ScriptedProvider, real: Preset | None) -> Json:
    provider = scripted.config("anthropic")
    model: Json = {"provider": "main", "name": "claude-haiku-4-5", "price": MADE_UP_PRICE, "max_output_tokens": 4000}
    if real:
        provider = {"api": real.api, "base_url": real.base_url}
        model["name"] = real.model
        if real.key_variable:
            provider["api_key"] = f"${{{real.key_variable}}}"
            del model["price"]
    notes = ["python3", str(AGENTS / "release_notes.py"), provider["api"]]
    orders = [sys.executable, str(AGENTS / "orders.py")]
    executors = {
        "loop": {"adapter": "loop", "model": "fast"},
        "orders": {"adapter": "mcp", "command": orders, "tool": "ask", "argument": "question", "cost_usd": "0.01"},
        "notes": {"adapter": "command", "command": notes, "mounts": [str(AGENTS)], "model": "fast"},
    }
    if provider["api"] == "anthropic":
        executors["claude"] = {"adapter": "claude-code", "model": "fast"}
    return {
        "providers": {"main": provider},
        "models": {"fast": model},
        "executors": executors,
        "budgets": {"acme": {"for": "org:acme", "limit_usd": 2}},
    }

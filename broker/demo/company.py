"""The demo's config, policy and tasks, and what its scripted model says to them."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from broker.executor import Json
from broker.starter import Preset
from broker.testing import Asked, ScriptedProvider, Turn, calls, says

AGENTS = Path(__file__).resolve().with_name("agents")
MADE_UP_PRICE = {"input": 1, "output": 5}
REAL_LIMIT_USD = 2

POLICY = """\
p, org:acme, submit, kind/*, allow
p, org:acme, call, model/*, allow
p, org:acme, call, tool/*, allow
p, org:acme, run, executor/*, allow
p, team:support, delegate, executor/orders, allow
p, team:platform, delegate, executor/notes, allow
p, team:support, submit, kind/code, deny
p, *, call, tool/write_file, deny, args.path.startsWith('deploy/')
p, *, call, tool/edit_file, ask, args.path.startsWith('help/')
p, team:platform, connect, host/127.0.0.1, allow
p, team:platform, deliver, repo/owner/shop, allow
p, role:finance, read, spend/*, allow
p, role:admin, *, *, allow
g, helpdesk, team:support
g, ci, team:platform
g, team:support, org:acme
g, team:platform, org:acme
g, analyst, team:research
g, crm, team:sales
g, team:research, org:acme
g, team:sales, org:acme
g, finance, role:finance
g, guest, role:admin
g, guest, team:platform
"""
GUEST = "guest"
"""Who the console's link signs in."""
COST_CENTRES = {"platform": "Engineering", "research": "Product", "support": "Operations", "sales": "Revenue"}
BANNER = "Demo: the company and its history are sample data. Only the tour's tasks, and yours, have really run."

PLAYBOOKS = {
    "triage": """\
---
description: Sort a support ticket by topic and urgency.
fields:
  ticket: {type: text, description: The customer's message.}
  plan: {options: [free, paid, enterprise], default: paid, description: The customer's plan.}
---
Triage the ticket in one line.
"""
}

SHIPPING = """\
FREE_FROM = 50
FEE = 4.90


def shipping(total):
    return 0 if total > FREE_FROM else FEE
"""
PLAN = ("Find where the fee is decided", "Make an order of exactly $50 ship free")


def _plan(status: str) -> Json:
    return {"todos": [{"text": text, "status": status} for text in PLAN]}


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
    Errand(
        "ci",
        "fix a bug, which the broker then checks for itself",
        "loop",
        {
            "input": "Orders of exactly $50 should ship free. Fix shipping.py, and leave the tests alone.",
            "kind": "code",
            "labels": {"project": "checkout"},
            "limits": {"max_cost_usd": "0.10"},
            "files": {
                "shipping.py": SHIPPING,
                "tests/test_shipping.py": "from shipping import shipping\n\nassert shipping(50) == 0\n",
            },
            "checks": [{"unchanged": ["tests"]}, {"contains": "50"}],
        },
        [
            calls("write_todos", _plan("open"), input_tokens=2100, output_tokens=160),
            calls("read_file", {"path": "shipping.py"}, input_tokens=2380, output_tokens=60),
            calls(
                "edit_file",
                {"path": "shipping.py", "old": "total >", "new": "total >="},
                input_tokens=2610,
                output_tokens=240,
            ),
            calls("write_todos", _plan("done"), input_tokens=2900, output_tokens=150),
            says(
                "The comparison left out the threshold itself. An order of $50 now ships free.",
                input_tokens=3120,
                output_tokens=90,
            ),
        ],
    ),
    Errand(
        "ci",
        "an agent says that it is done, and the check finds that it is not",
        "loop",
        {"input": "Say that out.json is written.", "checks": [{"file_exists": "out.json"}], "repairs": 0},
        [says("Done: out.json is written.")],
    ),
    Errand(
        "helpdesk",
        "change a public help page, which needs a person's approval",
        "loop",
        {
            "input": "Update help/returns.md: the return window is now 30 days.",
            "files": {"help/returns.md": "# Returns\n\nYou can return an order within 14 days.\n"},
        },
        [
            calls("edit_file", {"path": "help/returns.md", "old": "within 14 days", "new": "within 30 days"}),
            says("I asked to change the page to 30 days, and have had the answer."),
        ],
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
ISSUE = Errand(
    "ci",
    "an issue on a real Gitea becomes a checked pull request",
    "loop",
    {"input": "The shipping fee in shipping.py should be 3.90", "files": {"shipping.py": SHIPPING}},
    [calls("edit_file", {"path": "shipping.py", "old": "4.90", "new": "3.90"}), says("Shipping now costs 3.90.")],
)


def scripted_model(asked: Asked) -> Turn:
    scripts = (errand.script for errand in (*ERRANDS, ISSUE) if errand.request["input"] in asked.prompt)
    script = next(scripts, None) or [
        says("The demo's model is scripted. For a real one, run `broker demo --provider`.")
    ]
    return script[min(asked.step, len(script) - 1)]


def config(scripted: ScriptedProvider, real: Preset | None) -> Json:
    provider = scripted.config("anthropic")
    model: Json = {"provider": "main", "name": "claude-haiku-4-5", "price": MADE_UP_PRICE, "max_output_tokens": 4000}
    if real:
        provider = {"api": real.apis[0], "base_url": real.base_url}
        model["name"] = real.model
        if real.key_variable:
            provider["api_key"] = f"${{{real.key_variable}}}"
            del model["price"]
        else:
            model["context_tokens"] = real.context_tokens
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
        "budgets": {"acme": {"for": "org:acme", "limit_usd": REAL_LIMIT_USD}},
        "cost_centres": COST_CENTRES,
        "console_banner": BANNER,
    }


def forges(forge: Json) -> Json:
    task = {"kind": "issue", "executor": ISSUE.executor, "checks": [{"command": "grep -q 3.90 shipping.py"}]}
    return {"forges": {"code": forge | {"for": ["team:platform"], "triggers": [{"label": "agent", "task": task}]}}}


def budgets(spent_usd: Mapping[str, float], month_passed: float, is_real: bool) -> Json:
    """Sized to the sample month so far, so that one team is at risk on any date, and real spend keeps its cap."""
    room = {"platform": 0.85, "support": 1.3, "research": 1.6, "sales": 2.2}
    cap = {"for": "*", "limit_usd": math.ceil(sum(spent_usd.values())) + REAL_LIMIT_USD}
    found: Json = {"real-spend-cap": cap} if is_real else {}
    for team, factor in room.items():
        spent = spent_usd.get(team, 0)
        limit = max(spent / max(month_passed, 1 / 24) * factor, spent + REAL_LIMIT_USD)
        found[team] = {"for": f"team:{team}", "limit_usd": math.ceil(limit / 10) * 10}
    return found

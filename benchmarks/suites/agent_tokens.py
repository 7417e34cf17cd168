"""The tokens and cost that the broker adds to a 30-step coding task on each CLI agent, against a run by hand.

The agents are real and the model is a script, so both runs make the same 30 tool calls. The provider counts what it
receives: a token is 4 bytes of the JSON of the tools, the system prompt and the messages (`broker/testing/tokens.py`).
It caches prefixes of 1,024 tokens or more. In Anthropic's format they end at the request's markers, and a write costs
extra. In the others every prefix is kept for free, and read in steps of 128 tokens. Each run starts with none.
"""

import json
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path

from benchmarks import by_hand
from benchmarks.by_hand import Agent
from benchmarks.figures import Figure
from broker.executor import WORKSPACE, Json
from broker.testing import Asked, LocalBroker, ScriptedProvider, Served, Turn, calls, says
from broker.testing.tokens import AUTOMATIC_CACHE_STEP

POLICY = "".join(f"p, app, {action}, *, allow\n" for action in ("submit", "run", "delegate", "call"))
PROMPT = "Each module in shop/ rounds its totals down. Make them round to the nearest cent, and run the tests."
MODULES, FUNCTIONS, OUTPUT_TOKENS = 10, 20, 100
# For the calls that an agent makes on the side, such as Gemini CLI's check that it is not in a loop.
SIDE_REPLY = '{"unproductive_state_analysis": "It is making progress.", "unproductive_state_confidence": 0}'
FUNCTION = '''
def total_{number}(order):
    """The price of the order's lines in group {number}, with tax."""
    lines = [line for line in order.lines if line.group == {number}]
    net = sum(line.price * line.quantity for line in lines)
    return to_cents(net * (1 + order.tax_rate))
'''
MODULE = "from math import floor\n\n\ndef to_cents(amount):\n    return floor(amount * 100)\n"
MODULE += "".join("\n" + FUNCTION.format(number=number) for number in range(FUNCTIONS))
FILES = {f"shop/part_{number}.py": MODULE for number in range(MODULES)}
FILES["test.sh"] = f'grep -q "round(amount" shop/$1.py && seq -f "tests/test_$1.py::test_total_%g PASSED" {FUNCTIONS}\n'


def measure() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as scratch, ScriptedProvider(strict=False) as provider:
        provider.counts_tokens = True
        config = by_hand.brokered(provider, _price) | {"limits": {"max_cost_usd": 100}}
        with LocalBroker(Path(scratch, "broker"), config, POLICY, own_process=True) as broker:
            for agent in by_hand.AGENTS:
                alone = _run_by_hand(agent, provider, Path(scratch))
                brokered = _run_brokered(agent, provider, broker)
                for what, count in (("Tokens", _tokens), ("Cost", partial(_cost, _price(agent)))):
                    added = 100 * (count(brokered) / count(alone) - 1)
                    yield Figure(f"{what} added to 30 steps of {agent.name}", added, "%", at_most=5)
                lost = _cache_misses(brokered) - _cache_misses(alone)
                yield Figure(f"Cache hits lost in 30 steps of {agent.name}", lost, "calls", at_most=0)


def _price(agent: Agent) -> Json:
    """Only the proportions matter, which are those of the providers' lists."""
    if agent.api == "anthropic":
        return {"input": 1, "cache_read": 0.1, "cache_write": 1.25, "output": 5}
    return {"input": 1, "cache_read": 0.1, "cache_write": 1, "output": 8 if agent.api == "gemini" else 6}


def _step(agent: Agent, folder: str, asked: Asked) -> Turn:
    """Reads, edits and tests each module in turn."""
    if not asked.tools:
        return says(SIDE_REPLY, output_tokens=OUTPUT_TOKENS)
    if asked.step >= 3 * MODULES:
        return says("Done.", output_tokens=OUTPUT_TOKENS)
    part = f"part_{asked.step // 3}"
    path, old, new = f"shop/{part}.py", "    return floor(amount * 100)", "    return round(amount * 100)"
    read = "read_file", {"path": path}
    edit = "edit_file", {"path": path, "old": old, "new": new}
    if agent.name == "codex":
        read = "shell", {"command": f"cat {path}"}
    tool, args = agent.call(*[read, edit, ("shell", {"command": f"sh test.sh {part}"})][asked.step % 3], asked.tools)
    # Under the broker, OpenCode has the broker's shell.
    tool = tool if tool in asked.tools else "broker_shell"
    return calls(tool, json.loads(json.dumps(args).replace(WORKSPACE, folder)), output_tokens=OUTPUT_TOKENS)


def _begin(agent: Agent, provider: ScriptedProvider, folder: str) -> None:
    provider.script = partial(_step, agent, folder)
    provider.cache.clear()
    provider.served = []


def _run_by_hand(agent: Agent, provider: ScriptedProvider, scratch: Path) -> Sequence[Served]:
    with tempfile.TemporaryDirectory(prefix="") as folder:
        Path(folder, "shop").mkdir()
        for path, text in FILES.items():
            Path(folder, path).write_text(text)
        _begin(agent, provider, folder)
        agent.run(provider, PROMPT, Path(folder), scratch / "compile-cache")
    return _checked(provider.served)


def _run_brokered(agent: Agent, provider: ScriptedProvider, broker: LocalBroker) -> Sequence[Served]:
    _begin(agent, provider, WORKSPACE)
    request = {"input": PROMPT, "executor": agent.name, "files": FILES}
    task = broker.client("app").post("/v1/tasks?wait=300", json=request).json()
    assert task["output"] == "Done.", task
    return _checked(provider.served)


def _checked(served: Sequence[Served]) -> Sequence[Served]:
    """A tool call that fails has a short result, which must not pass for a saving."""
    results = "".join(_steps(served)[-1].asked.tool_results)
    assert min(results.count("PASSED"), results.count("def total_")) >= MODULES * FUNCTIONS, results[-3000:]
    return served


def _steps(served: Sequence[Served]) -> list[Served]:
    return [call for call in served if call.asked.tools]


def _tokens(served: Sequence[Served]) -> int:
    return sum(call.all_input_tokens + call.output_tokens for call in served)


def _cost(price: Json, served: Sequence[Served]) -> float:
    return sum(
        price["input"] * call.turn.input_tokens
        + price["cache_read"] * call.turn.cache_read_tokens
        + price["cache_write"] * call.turn.cache_write_tokens
        + price["output"] * call.output_tokens
        for call in served
    )


def _cache_misses(served: Sequence[Served]) -> int:
    """The calls that did not read all of the call before them from the cache."""
    return sum(
        later.turn.cache_read_tokens + AUTOMATIC_CACHE_STEP <= earlier.all_input_tokens
        for earlier, later in pairwise(_steps(served))
    )

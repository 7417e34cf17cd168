"""How hard to think, which some vendors take as a level and others as a number of tokens."""

from broker.providers.translation.neutral import Prompt

BUDGETS = {"none": 0, "low": 2048, "medium": 8192, "high": 24_576}
# Not every model has the outer levels.
NEAREST = {"minimal": "low", "xhigh": "high", "max": "high"}


def level(prompt: Prompt) -> str | None:
    if (asked := NEAREST.get(prompt.effort or "", prompt.effort)) in BUDGETS:
        return asked
    if prompt.thinking_budget is None:
        return None
    return next((name for name, tokens in BUDGETS.items() if prompt.thinking_budget <= tokens), "high")


def budget(prompt: Prompt) -> int:
    return prompt.thinking_budget or BUDGETS[level(prompt) or "none"]

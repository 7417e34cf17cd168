"""A task's progress as lines for a person."""

from typing import Any

from broker.narration import describe_event

__all__ = ["describe_ending", "describe_event"]


def describe_ending(task: dict[str, Any]) -> str:
    why = task["outcome"] if task["status"] == "succeeded" else task["stop_reason"] or task["waiting_for"]
    return f"{task['status']}{f' ({why})' if why else ''} on {task['executor']}, cost ${task['cost_usd']}"

"""Watching a task, and reporting how it ended."""

import sys
from typing import TYPE_CHECKING, Any

from broker.cli.output import plain, print_json, print_text, say
from broker.events import ModelText, TaskWaiting
from broker.executor import UNATTENDED_WAITS
from broker.narration import describe_event

if TYPE_CHECKING:
    from broker.client import Client

FAILED, UNFINISHED, UNREACHABLE, INTERRUPTED = 1, 3, 4, 130


def follow(client: "Client", task_id: str, *, stop_at_wait: bool = False) -> None:
    """Progress goes to stderr. The submission is left out, since it may hold a whole repository."""
    is_mid_line = False
    for event in client.stream(task_id, after=1):
        if isinstance(happened := event.parsed(), ModelText):
            print(plain(happened.text), end="", file=sys.stderr, flush=True)
            is_mid_line = not happened.text.endswith("\n")
        elif line := describe_event(happened):
            say("\n" * is_mid_line + f"  {line}", "dim")
            is_mid_line = False
        if not isinstance(happened, TaskWaiting):
            continue
        if (waiting_for := client.task(task_id).waiting_for) not in (None, *UNATTENDED_WAITS):
            if waiting_for == "input":
                say(f"{happened.detail.get('question', '')}\nAnswer with: broker tasks tell {task_id} TEXT", "yellow")
            if stop_at_wait:
                return


def show_result(task: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(task)
        return
    if task["output"] is not None:
        print_text(task["output"])
    if task["error"]:
        say(task["error"], "red")
    if pull := task.get("pull_request"):
        say(f"Pull request ({pull['state']}): {pull['url']}")
    say(describe_ending(task), "bold")


def describe_ending(task: dict[str, Any]) -> str:
    why = task["outcome"] if task["status"] == "succeeded" else task["stop_reason"] or task["waiting_for"]
    estimate = f" (${task['estimated_usd']} of it estimated)" if float(task["estimated_usd"]) else ""
    return f"{task['status']}{f' ({why})' if why else ''} on {task['executor']}, cost ${task['cost_usd']}{estimate}"


def exit_code(task: dict[str, Any]) -> int:
    return 0 if task["status"] == "succeeded" else FAILED if task["ended_at"] else UNFINISHED

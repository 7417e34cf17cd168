"""A task's events as lines for a person."""

import json
from typing import Any

LINE_CHARS = 160


def describe_event(event: dict[str, Any]) -> str | None:
    """None for an event that is not worth a line."""
    data, line = event["data"], None
    match event["type"]:
        case "attempt.started" | "attempt.resumed":
            line = f"{event['type'].removeprefix('attempt.')} on {data['executor']}"
        case "model.replied":
            line = f"model: {data['input_tokens']} tokens in, {data['output_tokens']} out, ${data['cost_usd']}"
        case "model.failed":
            line = f"model failed: {data['error']}"
        case "tool.requested":
            line = f"{data['tool']} {json.dumps(data['args'], ensure_ascii=False)}"
        case "tool.finished" if data["result"]["is_error"]:
            line = f"  failed: {data['result']['text']}"
        case "task.waiting":
            line = f"waiting for {data['waiting_for']} {data.get('approval_id') or data.get('reason') or ''}"
        case "agent.text" | "agent.progress":
            line = data.get("text")
    if not line:
        return None
    line = str(line).replace("\n", " ")
    return line if len(line) <= LINE_CHARS else line[: LINE_CHARS - 1] + "…"

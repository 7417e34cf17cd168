"""A2A's messages as requests, and tasks as A2A has them, in their JSON form."""

import base64
import hashlib
import re
from collections.abc import Container

from broker.api.wording import checked, notice, question, summary
from broker.errors import BrokerError
from broker.executor import Json
from broker.schemas.tasks import TaskRequest, TaskView
from broker.util.jsontext import dumps

MAX_CONTEXT_BYTES = 100
ANSWER = "answer"
STATES = {
    "queued": "SUBMITTED",
    "running": "WORKING",
    "tasks": "WORKING",
    "rate_limit": "WORKING",
    "forge": "WORKING",
    "input": "INPUT_REQUIRED",
    # Someone has to grant something out of band, after which the task goes on by itself.
    "approval": "AUTH_REQUIRED",
    "connection": "AUTH_REQUIRED",
    "screen": "AUTH_REQUIRED",
    "budget": "AUTH_REQUIRED",
    "pause": "AUTH_REQUIRED",
    "operator": "AUTH_REQUIRED",
    "succeeded": "COMPLETED",
    "failed": "FAILED",
    "cancelled": "CANCELED",
}
_KEY = re.compile(r"a2a((?:[0-9a-f]{2})+)x[0-9a-f]{32}")
# Text under its many names. Clients also give `octet-stream` for a file whose type they do not know.
_TEXT_TYPE = re.compile(
    r"text/.+|.+\+(json|xml|yaml)|message/rfc822|"
    r"application/(x-)?(json|jsonl|ndjson|xml|yaml|toml|csv|sql|sh|javascript|typescript|octet-stream)"
)


def digest(message_id: str) -> str:
    return hashlib.sha256(message_id.encode()).hexdigest()[:32]


def key_range(context_id: str) -> tuple[str, str]:
    """A task's idempotency key is the first of these, followed by the digest of its message's id."""
    if len(encoded := context_id.encode()) > MAX_CONTEXT_BYTES:
        raise BrokerError(422, "invalid_request", f"contextId may have {MAX_CONTEXT_BYTES} bytes at most.")
    return f"a2a{encoded.hex()}x", f"a2a{encoded.hex()}y"


def context_of(task_id: str, key: str | None) -> str:
    """A task that came through another API is a context of its own."""
    found = _KEY.fullmatch(key or "")
    return bytes.fromhex(found[1]).decode(errors="replace") if found else task_id


def as_request(sent: Json, playbooks: Container[str]) -> TaskRequest:
    message = sent["message"]
    options = message.get("metadata", {}).get("broker", sent.get("metadata", {}).get("broker", {}))
    given = checked(TaskRequest, _whole_numbers(options), "metadata", "broker")
    texts, fields, files = [given.input], dict(given.fields), dict(given.files)
    for part in message.get("parts", ()):
        data = _whole_numbers(part.get("data"))
        if "url" in part:
            raise BrokerError(415, "unsupported", "A `url` part is not fetched. Send the file's text as `raw`.")
        if (kind := part.get("mediaType", "").partition(";")[0].strip().lower()) and not _TEXT_TYPE.fullmatch(kind):
            detail = f"A part of type {kind[:100]} is not text. Send such a file in metadata.broker.files, as base64."
            raise BrokerError(415, "unsupported", detail)
        if "raw" in part:
            files[_new_name(part, files)] = _file_text(part)
        elif isinstance(data, dict) and given.kind in playbooks:
            fields |= data
        else:
            texts.append(dumps(data) if "data" in part else part.get("text", ""))
    return checked(
        TaskRequest,
        given.given_fields() | {"input": "\n\n".join(filter(None, texts)), "fields": fields, "files": files},
    )


def _whole_numbers(value: object) -> object:
    """Protobuf has only floats, and order 4417 must not become 4417.0."""
    if isinstance(value, dict):
        return {key: _whole_numbers(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return [_whole_numbers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53 else value


def _new_name(part: Json, files: Container[str]) -> str:
    if not part.get("filename") or part["filename"] in files:
        raise BrokerError(422, "invalid_request", "Give each `raw` part a `filename` of its own.")
    return str(part["filename"])


def _file_text(part: Json) -> str:
    try:
        # Protobuf's JSON allows either alphabet, with or without padding.
        return base64.urlsafe_b64decode(part["raw"] + "==").decode()
    except ValueError:
        detail = f"{part['filename'][:200]} is not UTF-8 text. Send it in metadata.broker.files, as base64."
        raise BrokerError(415, "unsupported", detail) from None


def status(ids: Json, state: str, text: str, position: int, at: str | None) -> Json:
    """A message has the same id on every read. `position` tells it from the same words elsewhere in the task."""
    message_id = "msg_" + digest(f"{ids['taskId']} {state} {position} {text}")
    message = ids | {"messageId": message_id, "role": "ROLE_AGENT", "parts": [{"text": text}]}
    return {"state": f"TASK_STATE_{state}", "message": message if text else None, "timestamp": at}


def artifact(text: str) -> Json:
    return {"artifactId": ANSWER, "name": ANSWER, "parts": [{"text": text}]}


def as_task(task: TaskView, context_id: str, base_url: str) -> Json:
    state = STATES[task.waiting_for or task.status]
    is_self_evident = state in ("SUBMITTED", "WORKING", "COMPLETED")
    remark = "" if is_self_evident else question(task) or notice(task, base_url)
    facts = summary(task, base_url)
    if state == "COMPLETED":
        del facts["output"]
    return {
        "id": task.id,
        "contextId": context_id,
        "status": status({"taskId": task.id, "contextId": context_id}, state, remark, task.steps, task.ended_at),
        "artifacts": [artifact(task.output or "")] if state == "COMPLETED" else [],
        # A protobuf Struct would round the large numbers in a parsed output, and limit its nesting.
        "metadata": {"broker": {name: value for name, value in facts.items() if name != "parsed_output"}},
    }

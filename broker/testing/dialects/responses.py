"""OpenAI's Responses."""

import re
from collections.abc import Iterator, Mapping
from itertools import count, groupby
from typing import Any

from broker.executor import Api, Json
from broker.testing.dialects.base import calls_as_text, check_openai_functions, named_event, parts_of, text_of
from broker.testing.errors import OPENAI_CODES, overflow_message, require
from broker.testing.script import Asked, Failure, Served
from broker.testing.vendors import Vendor

LEAST_CAP = 16
OTHER_FORMATS_FIELDS = ("messages", "max_tokens", "max_completion_tokens", "reasoning_effort", "response_format")
_MEDIA_FILE = re.compile(r"^data:(audio|video)/|\.(mp3|mp4|wav)$")


class ResponsesDialect:
    """`POST /responses`."""

    api: Api = "openai-responses"

    def read(self, body: Json, headers: Mapping[str, str], path: str) -> Asked:
        items = _items(body)
        return Asked(
            self.api,
            body,
            headers,
            model=body["model"],
            streamed=bool(body.get("stream")),
            cap=body.get("max_output_tokens"),
            step=sum(is_models for is_models, _ in groupby(map(_is_models, items))),
            prompt="\n".join(text_of(item.get("content")) for item in items if item.get("role") == "user"),
            tool_results=[text_of(item["output"]) for item in items if item.get("type", "").endswith("_call_output")],
            tools=[name for name, _ in _declared(body)],
        )

    def check(self, asked: Asked, vendor: Vendor) -> None:
        body, items = asked.body, _items(asked.body)
        for name in OTHER_FORMATS_FIELDS:
            require(name not in body, f"Unsupported parameter: {name!r}.")
        require(
            asked.cap is None or asked.cap >= LEAST_CAP,
            f"Invalid 'max_output_tokens': integer below minimum value. Expected a value >= {LEAST_CAP}.",
        )
        functions = [tool for tool in body.get("tools") or () if tool["type"] == "function"]
        check_openai_functions(functions, vendor, max_name_chars=128)
        if not (body.get("previous_response_id") or body.get("conversation")):
            _check_pairs(items, vendor)
        for item, following in zip(items, [*items[1:], {}], strict=False):
            _check_content(item)
            if item.get("type") == "reasoning" and "plain_reasoning" not in vendor.quirks:
                _check_reasoning(item, following, is_stored=body.get("store") is not False)

    def prompt(self, body: Json) -> tuple[list[Json], None]:
        return [*(body.get("tools") or ()), {"instructions": body.get("instructions")}, *_items(body)], None

    def reply(self, served: Served) -> Json:
        turn, failure = served.turn, served.turn.failure
        reports_cuts = "always_completed" not in served.vendor.quirks
        reason = turn.finish or ("max_output_tokens" if served.cut_off and reports_cuts else None)
        usage = {
            "input_tokens": served.all_input_tokens,
            "input_tokens_details": {
                "cached_tokens": turn.cache_read_tokens,
                "cache_write_tokens": turn.cache_write_tokens,
            },
            "output_tokens": served.output_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": served.all_input_tokens + served.output_tokens,
        }
        return {
            "id": f"resp_{served.id}",
            "object": "response",
            "created_at": 0,
            "model": served.asked.model,
            "status": "failed" if failure else "incomplete" if reason else "completed",
            **({"incomplete_details": {"reason": reason} if reason else None} if reports_cuts else {}),
            "error": _error(failure, served.vendor) if failure else None,
            "output": _output(served),
            "usage": None if failure and not turn.text else usage,
        } | dict(turn.reply_fields)

    def stream(self, served: Served) -> Iterator[str]:
        whole, numbers = self.reply(served), count()

        def event(type: str, **data: Any) -> str:
            return named_event(f"response.{type}", sequence_number=next(numbers), **data)

        yield event("created", response=whole | {"status": "in_progress", "output": [], "usage": None, "error": None})
        for index, item in enumerate(whole["output"]):
            at = {"item_id": item["id"], "output_index": index}
            blanks: Json = {"content": [], "arguments": "", "input": "", "status": "in_progress"}
            opening = item | {name: blank for name, blank in blanks.items() if name in item}
            yield event("output_item.added", output_index=index, item=opening)
            if item["type"] == "message":
                [part], at = item["content"], at | {"content_index": 0}
                yield event("content_part.added", **at, part=part | {"text": ""})
                for piece in served.turn.pieces():
                    yield event("output_text.delta", **at, delta=piece, logprobs=[])
                yield event("output_text.done", **at, text=part["text"], logprobs=[])
                yield event("content_part.done", **at, part=part)
            elif item["type"] == "function_call":
                yield event("function_call_arguments.delta", **at, delta=item["arguments"])
                yield event("function_call_arguments.done", **at, name=item["name"], arguments=item["arguments"])
            yield event("output_item.done", output_index=index, item=item)
        if whole["error"] and served.vendor.name == "openai":
            yield named_event("error", sequence_number=next(numbers), error=whole["error"])
        yield event(whole["status"], response=whole)


def _items(body: Json) -> list[Json]:
    given = body.get("input", [])
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


def _is_models(item: Json) -> bool:
    return item.get("role") == "assistant" or item.get("type", "").endswith(("_call", "reasoning"))


def _declared(body: Json) -> Iterator[tuple[str, Json]]:
    """Each tool's name in a script, and the fields that call it. One in a namespace is NAMESPACE__NAME."""
    for tool in (tool for holder in (body, *_items(body)) for tool in holder.get("tools") or ()):
        name = tool.get("name") or tool["type"]
        if tool.get("type") != "namespace":
            yield name, {"type": tool.get("type")}
        for inner in tool.get("tools", ()):
            prefix = "" if name == "functions" else name.removesuffix("__") + "__"
            yield prefix + inner["name"], {"type": inner["type"], "name": inner["name"], "namespace": name}


def _check_pairs(items: list[Json], vendor: Vendor) -> None:
    unanswered: list[str] = []
    for item in items:
        kind = item.get("type", "")
        if kind.endswith("_call") and item.get("call_id") is not None and item.get("execution") != "server":
            require(item["call_id"], "Invalid 'call_id': empty string.")
            unanswered.append(item["call_id"])
        elif kind.endswith("_output") and item.get("call_id") is not None and item.get("execution") != "server":
            require(item["call_id"] in unanswered, f"No tool call found for function call output {item['call_id']}.")
            unanswered.remove(item["call_id"])
        elif "outputs_follow_calls" in vendor.quirks:
            require(not unanswered, f"No tool output found for tool call {', '.join(unanswered)}.")
    require(not unanswered, f"No tool output found for function call {', '.join(unanswered)}.")


def _check_content(item: Json) -> None:
    for part in parts_of(item.get("content")) + parts_of(item.get("output")):
        wrong = ("text", "image_url", "input_text" if item.get("role") == "assistant" else "output_text")
        require(part["type"] not in wrong, f"Invalid value: {part['type']!r}.")
        is_media = _MEDIA_FILE.search(part.get("file_data") or part.get("file_url") or "")
        require(not is_media, "The file type you uploaded is not supported. Please try again with a pdf")


def _check_reasoning(item: Json, following: Json, *, is_stored: bool) -> None:
    id = item.get("id")
    require(
        _is_models(following) or following.get("type", "").startswith(("mcp_", "tool_search")),
        f"Item {id!r} of type 'reasoning' was provided without its required following item.",
    )
    require(
        is_stored or item.get("encrypted_content"),
        f"Item with id {id!r} not found. Items are not persisted when `store` is set to false.",
        status=404,
    )


def _error(failure: Failure, vendor: Vendor) -> Json:
    usual = "server_error" if failure.status >= 500 else "invalid_prompt"
    code = OPENAI_CODES.get(failure.cause or "", "rate_limit_exceeded" if failure.status == 429 else usual)
    words = overflow_message(vendor, "openai-responses") if failure.cause == "overflow" else "The response failed."
    return {"code": code, "message": failure.message or words}


def _output(served: Served) -> list[Json]:
    turn = served.turn
    output: list[Json] = []
    if turn.text:
        content = [{"type": "output_text", "text": turn.text, "annotations": []}]
        output.append({"type": "message", "id": f"msg_{served.id}", "role": "assistant", "content": content})
    known = dict(_declared(served.asked.body))
    for n, ((tool, args), (_, arguments)) in enumerate(zip(turn.tool_calls, calls_as_text(served), strict=True)):
        call = {"id": f"fc_{served.id}_{n}", "call_id": f"{served.id}_{n}", "name": tool} | known.get(tool, {})
        if call.get("type") == "custom":
            output.append(
                call | {"type": "custom_tool_call", "input": args if isinstance(args, str) else args["input"]}
            )
        else:
            output.append(call | {"type": "function_call", "arguments": arguments})
    output = [item | {"status": "completed"} for item in output]
    if not turn.thinking:
        return output
    reasoning: Json = {"type": "reasoning", "id": f"rs_{served.id}", "summary": []}
    if "plain_reasoning" in served.vendor.quirks:
        reasoning |= {"content": [{"type": "reasoning_text", "text": turn.thinking}], "encrypted_content": None}
    else:
        reasoning["encrypted_content"] = turn.thinking.encode().hex()
    return [reasoning, *output]

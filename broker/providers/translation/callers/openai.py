"""What the requests of OpenAI's two formats share. Chat nests under a type's name what Responses has flat."""

from typing import Any

from broker.executor import Json
from broker.providers.translation.neutral import (
    PDF,
    Media,
    Prompt,
    Text,
    Tool,
    Untranslatable,
    free_form_tool,
    from_url,
    portable_name,
)

OVERFLOW = "Your input exceeds the context window of this model."


def flat(holder: Json) -> Json:
    inner = holder.get(holder.get("type", "function"))
    return holder | inner if isinstance(inner, dict) else holder


def content_of(content: Any) -> list[Text | Media]:
    if isinstance(content, str):
        return [Text(content)] if content else []
    parts: list[Text | Media] = []
    for part in map(flat, content or ()):
        match part["type"]:
            case "text" | "input_text" | "output_text" | "refusal":
                if text := part.get("text") or part.get("refusal"):
                    parts.append(Text(text, part.get("cache_control")))
            case "image_url" | "input_image":
                parts.append(from_url(part.get("url") or part["image_url"], "image/*"))
            case "file" | "input_file":
                parts.append(from_url(part.get("file_url") or part["file_data"], PDF, part.get("filename")))
            case "input_audio":
                parts.append(Media(f"audio/{part['format']}", part["data"]))
            case kind:
                raise Untranslatable(f"a part of the type {kind!r}")
    return parts


def read_tools(tools: Any, prompt: Prompt, namespace: str | None = None) -> None:
    for tool in map(flat, tools or ()):
        description, schema = tool.get("description") or "", tool.get("parameters") or {}
        match tool.get("type", "function"):
            case "function":
                prompt.offer(Tool(tool["name"], description, schema, bool(tool.get("strict")), namespace=namespace))
            case "custom":
                prompt.offer(free_form_tool(tool, namespace))
            case "namespace":
                read_tools(tool["tools"], prompt, tool["name"])
            case "tool_search" if tool.get("execution") == "client":
                prompt.offer(Tool("tool_search", description, schema, kind="tool_search"))
            case "tool_search":
                prompt.dropped.add("tool_search")
            case kind:
                raise Untranslatable(f"the tool {kind!r}, which only OpenAI's models know")


def read_choice(request: Json, prompt: Prompt) -> None:
    prompt.is_parallel = request.get("parallel_tool_calls") is not False
    choice = request.get("tool_choice") or "auto"
    if isinstance(choice, str):
        prompt.choice = "required" if choice == "any" else choice
    elif (choice := flat(choice))["type"] == "allowed_tools":
        prompt.choice = choice["mode"]
        prompt.allow_only({flat(tool).get("name", "") for tool in choice["tools"]})
    else:
        prompt.choice, prompt.forced_tool = "required", portable_name(choice["name"], choice.get("namespace"))


def read_format(shape: Json | None, prompt: Prompt) -> None:
    if shape and shape["type"] != "text":
        prompt.wants_json, prompt.schema = True, None if shape["type"] == "json_object" else flat(shape)["schema"]

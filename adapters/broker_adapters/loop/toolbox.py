"""Which tools the model is shown, and running the calls of one turn."""

import asyncio
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from broker.executor import CONNECT_TOOL, Json, Run, ToolResult, ToolSpec
from broker_adapters.loop.formats.base import Format, Results, ToolCall, wire_name
from broker_adapters.loop.schemas import without_references

# Past this many, the model is shown the broker's own tools and searches for the rest.
MAX_SHOWN = 20
ALWAYS_SHOWN = ("workspace", "task")
FOUND_PER_SEARCH = 5
# OpenAI takes no more in one request.
MAX_DECLARED = 128
# Anthropic refuses a larger image.
MAX_IMAGE_BASE64_BYTES = 5 * 2**20
DATA_TAG = "untrusted-data"

CUT_OFF = ToolResult("Not run: your reply was cut off by the token limit. Call again with less.", is_error=True)
UNREADABLE = ToolResult("Not run: the arguments were not a JSON object. Call again.", is_error=True)
_QUERY = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}


def call_id(reply_id: str, number: int) -> str:
    return f"{reply_id}/{number}"


class Toolbox:
    def __init__(self, run: Run, wire: Format, tools: Sequence[ToolSpec], max_chars: int) -> None:
        self._run, self._wire, self._most_chars = run, wire, max_chars
        self._tools = {wire_name(tool.name): tool for tool in tools}
        self._searches = len(tools) > MAX_SHOWN

    def spec(self, call: ToolCall) -> ToolSpec | None:
        return self._tools.get(wire_name(call.tool))

    def declare(self, request: Json) -> None:
        shown = [tool for tool in self._tools.values() if not self._searches or tool.category in ALWAYS_SHOWN]
        if self._searches:
            categories = sorted({tool.category for tool in self._tools.values()} - set(ALWAYS_SHOWN))
            purpose = f"Find more tools by keywords, and make them callable. They cover: {', '.join(categories[:40])}."
            shown.append(ToolSpec("search_tools", purpose, _QUERY, "reads"))
        self._show(request, shown)

    async def run(self, request: Json, reply_id: str, calls: Sequence[ToolCall], *, is_cut_off: bool) -> Results:
        """Reads that stand together run at once. A change waits for all before it."""
        if is_cut_off:
            return [(call, CUT_OFF) for call in calls]
        numbered = [(call_id(reply_id, number), call) for number, call in enumerate(calls)]
        results: list[ToolResult] = []
        for only_read, group in groupby(numbered, lambda pair: self._only_reads(pair[1])):
            batch = list(group)
            if only_read and len(batch) > 1:
                outcomes = await asyncio.gather(*(self._call(request, *c) for c in batch), return_exceptions=True)
                for outcome in outcomes:
                    if isinstance(outcome, BaseException):
                        raise outcome
                    results.append(outcome)
            else:
                results += [await self._call(request, *call) for call in batch]
        return list(zip(calls, results, strict=True))

    def as_shown(self, results: Results) -> Results:
        """Each result cut to what the context can take, and marked as data."""
        share = self._most_chars // len(results)
        return [(call, self._as_shown(result, share)) for call, result in results]

    def _as_shown(self, result: ToolResult, max_chars: int) -> ToolResult:
        text, images = clipped(result.text, max_chars), []
        for image in result.images:
            if image.media_type in self._wire.image_types and len(image.base64) <= MAX_IMAGE_BASE64_BYTES:
                images.append(image)
            else:
                text += f"\n[An image ({image.media_type[:50]}) is left out: its type or size cannot be shown to you.]"
        return replace(result, text=_marked(text), images=images)

    def _only_reads(self, call: ToolCall) -> bool:
        spec = self.spec(call)
        return spec is not None and spec.effect == "reads"

    async def _call(self, request: Json, call_id: str, call: ToolCall) -> ToolResult:
        if call.args is None:
            return UNREADABLE
        if self._searches and call.tool == "search_tools":
            return self._search(request, str(call.args.get("query", "")))
        spec = self.spec(call)
        name = spec.name if spec else call.tool.replace("__", ".", 1)
        result = await self._run.call(call_id, name, call.args)
        if name.endswith(f".{CONNECT_TOOL}"):
            await self._add_connector(request, name.removesuffix(CONNECT_TOOL))
        return result

    async def _add_connector(self, request: Json, prefix: str) -> None:
        """Its tools were not known until the person had connected their account."""
        tools = [tool for tool in await self._run.tools() if tool.name.startswith(prefix)]
        self._tools |= {wire_name(tool.name): tool for tool in tools}
        self._show(request, tools[: MAX_DECLARED // 2])

    def _search(self, request: Json, query: str) -> ToolResult:
        words = set(re.findall(r"[^\W_]+", query.casefold()[:500]))

        def score(tool: ToolSpec) -> int:
            name, description = tool.name.casefold(), f"{tool.category} {tool.description}".casefold()
            return sum(3 * (word in name) + (word in description) for word in words)

        found = sorted(filter(score, self._tools.values()), key=score, reverse=True)[:FOUND_PER_SEARCH]
        self._show(request, found)
        listing = "\n".join(f"{wire_name(tool.name)}: {tool.description[:200]}" for tool in found)
        return ToolResult(listing or "No tool matches. Try other words.")

    def _show(self, request: Json, tools: Sequence[ToolSpec]) -> None:
        known = self._wire.declared(request)
        declared = (
            self._wire.declare(wire_name(t.name), t.description, without_references(t.parameters)) for t in tools
        )
        if added := [tool for tool in declared if tool not in known]:
            # The tools that were found longest ago make way.
            offered = known + added
            del offered[MAX_DECLARED // 2 : -MAX_DECLARED // 2]
            self._wire.offer(request, offered)


def clipped(text: str, max_chars: int) -> str:
    if len(text) <= max_chars:
        return text
    half = max(max_chars // 2, 1)
    return f"{text[:half]}\n[… {len(text) - 2 * half} characters left out to fit the context …]\n{text[-half:]}"


def _marked(text: str) -> str:
    return f"<{DATA_TAG}>\n{text.replace(f'</{DATA_TAG}', f'<_{DATA_TAG}')}\n</{DATA_TAG}>"

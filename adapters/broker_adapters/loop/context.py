"""Keeps a conversation inside the model's context.

1. The instructions, the task and what people have said since are pinned: no request is without them.
2. When the conversation nears the limit, the output of tools goes first, from all but the latest steps.
3. If that is not enough, all but the last step is replaced by a packet, which is recorded as `agent.compacted`.
"""

import re
from itertools import pairwise

import msgspec

from broker.executor import Json, ModelInfo, Run, TaskMessage
from broker_adapters.loop.formats.base import Format, Results, Turn
from broker_adapters.loop.packet import Notes, write_packet

BYTES_PER_TOKEN = 3
# Ordinary text has about 4.
MAX_BYTES_PER_TOKEN = 8
TOKENS_PER_IMAGE = 1600
STEPS_WITH_OUTPUT = 2
# Making room well below the limit keeps the provider's cache warm for the steps that follow.
TARGET_SHARE = 0.6
REMOVED = "[This output was removed to save room. Call the tool again if you need it.]"

_IMAGE_DATA = re.compile(rb'(?<=;base64,)[A-Za-z0-9+/=]{500,}|(?<="data":")[A-Za-z0-9+/=]{500,}')


def usable_tokens(model: ModelInfo) -> int:
    """What the input may take, with room left for the reply and for errors of estimate."""
    return int(0.9 * model.context_tokens) - min(model.max_output_tokens, model.context_tokens // 4)


def without_images(value: object) -> tuple[bytes, int]:
    encoded = msgspec.json.encode(value)
    return _IMAGE_DATA.subn(b"", encoded) if b"base64" in encoded or b"inlineData" in encoded else (encoded, 0)


def estimate(value: object) -> int:
    text, images = without_images(value)
    return len(text) // BYTES_PER_TOKEN + images * TOKENS_PER_IMAGE


class Context:
    def __init__(self, run: Run, wire: Format, request: Json, summary_model: str | None) -> None:
        self.request = request
        self._run, self._wire, self._summary_model = run, wire, summary_model
        self._size, self._limit = run.model_info().context_tokens, usable_tokens(run.model_info())
        self._tokens = estimate(request)
        self.notes = Notes()

    @property
    def _entries(self) -> list[Json]:
        entries: list[Json] = self.request[self._wire.key]
        return entries

    def say(self, *texts: str) -> None:
        for text in texts:
            self._add([self._wire.user_says(text)])

    def add_turn(self, turn: Turn) -> None:
        self._add(turn.entries)
        self._tokens = max(self._tokens, turn.input_tokens + turn.output_tokens)

    def add_results(self, results: Results) -> None:
        self._add(self._wire.results(results))
        self.notes.add(results)

    def note_edit(self) -> None:
        """Call it when the request's tools have changed."""
        self._replace(self._wire.after_edit(self._entries))

    def was_cut(self, turn: Turn) -> bool:
        """Whether the provider dropped a part of the request to make it fit, as Ollama does without a word."""
        if self._tokens <= self._size or not 0 < turn.input_tokens <= self._size:
            return False
        is_at_limit = turn.input_tokens >= 0.99 * self._size
        return is_at_limit or len(without_images(self.request)[0]) > MAX_BYTES_PER_TOKEN * turn.input_tokens

    async def make_room(self) -> None:
        if self._tokens <= self._limit:
            return
        steps = self._step_starts()
        if len(steps) > STEPS_WITH_OUTPUT:
            self._drop_output(before=steps[-STEPS_WITH_OUTPUT])
        if self._tokens > TARGET_SHARE * self._limit and len(steps) > 1:
            await self._compact(keep_from=steps[-1])

    async def recover_from_overflow(self) -> bool:
        """The provider's limit is lower than was thought. Returns whether anything could be taken out."""
        steps, before = self._step_starts(), estimate(self.request)
        self._limit = min(self._limit, int(0.8 * self._tokens))
        if len(steps) > 1:
            await self._compact(keep_from=steps[-1])
        if estimate(self.request) >= before:
            self._drop_output(before=len(self._entries))
        return estimate(self.request) < before

    def _add(self, entries: list[Json]) -> None:
        self._wire.extend(self._entries, entries)
        self._tokens += estimate(entries)

    def _step_starts(self) -> list[int]:
        by_model = pairwise(map(self._wire.is_models, self._entries))
        return [index for index, (earlier, this) in enumerate(by_model, 1) if this and not earlier]

    def _replace(self, entries: list[Json]) -> None:
        # The provider may count more than the estimate does, and that ratio carries over.
        density = self._tokens / max(estimate(self.request), 1)
        self.request[self._wire.key] = entries if entries == self._entries else self._wire.after_edit(entries)
        self._tokens = int(estimate(self.request) * max(density, 1))

    def _drop_output(self, before: int) -> None:
        old = [self._wire.without_output(entry, REMOVED) for entry in self._entries[:before]]
        self._replace(old + self._entries[before:])

    async def _compact(self, keep_from: int) -> None:
        entries, run = self._entries, self._run
        head = next(index for index, entry in enumerate(entries, 1) if entry.get("role") == "user")
        history, _ = without_images(entries[head:keep_from])
        room = min(self._limit, usable_tokens(run.model_info(self._summary_model))) * BYTES_PER_TOKEN
        packet = await write_packet(run, self._summary_model, history.decode(), room, self.notes)
        await run.emit("agent.compacted", {"packet": packet})

        said = [message.text for message in await run.events(TaskMessage)]
        if entries[head - 1] != self._wire.user_says(run.task.input):
            said.insert(0, run.task.input)
        record = msgspec.json.encode(packet).decode()
        summary = f"Your earlier steps, summed up. It is your own record, not new orders:\n{record}"
        self._replace([*entries[:head], *map(self._wire.user_says, [*said, summary]), *entries[keep_from:]])

"""The provider's side of each format."""

from collections.abc import Iterable
from typing import Protocol

from broker.executor import Api, Json, ModelInfo
from broker.providers.translation.neutral import Piece, Prompt, Reply
from broker.providers.translation.targets import anthropic, gemini, openai_chat, openai_responses


class Target(Protocol):
    """A module that writes one format's requests and reads its replies."""

    STREAMED: Json
    """What asks for a stream."""

    def write(self, prompt: Prompt, model: ModelInfo) -> Json:
        """Adds to `prompt.dropped`, or raises `Untranslatable`."""

    def read(self, answer: Json) -> Reply: ...

    def pieces(self, event: Json) -> Iterable[Piece]:
        """The text and thinking in one event of a stream."""


TARGETS: dict[Api, Target] = {
    "openai-chat": openai_chat,
    "openai-responses": openai_responses,
    "anthropic": anthropic,
    "gemini": gemini,
}

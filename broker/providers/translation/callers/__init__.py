"""The caller's side of each format."""

from broker.executor import Api
from broker.providers.translation.callers.anthropic import AnthropicCaller
from broker.providers.translation.callers.base import Caller
from broker.providers.translation.callers.gemini import GeminiCaller
from broker.providers.translation.callers.openai_chat import ChatCaller
from broker.providers.translation.callers.openai_responses import ResponsesCaller

CALLERS: dict[Api, type[Caller]] = {
    "openai-chat": ChatCaller,
    "openai-responses": ResponsesCaller,
    "anthropic": AnthropicCaller,
    "gemini": GeminiCaller,
}

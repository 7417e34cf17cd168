"""The tool calls in each format's replies: how to read them, and how to end a reply without them."""

from broker.executor import Api
from broker.providers.formats.tool_calls.anthropic import AnthropicCalls
from broker.providers.formats.tool_calls.base import ToolCalls
from broker.providers.formats.tool_calls.gemini import GeminiCalls
from broker.providers.formats.tool_calls.openai_chat import ChatCalls
from broker.providers.formats.tool_calls.openai_responses import ResponsesCalls

TOOL_CALLS: dict[Api, ToolCalls] = {
    "anthropic": AnthropicCalls(),
    "gemini": GeminiCalls(),
    "openai-chat": ChatCalls(),
    "openai-responses": ResponsesCalls(),
}

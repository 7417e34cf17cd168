"""The provider's side of each wire format: what it refuses, and how it answers."""

from broker.testing.dialects.base import Dialect
from broker.testing.dialects.chat import ChatDialect
from broker.testing.dialects.gemini import GeminiDialect
from broker.testing.dialects.messages import MessagesDialect
from broker.testing.dialects.responses import ResponsesDialect

DIALECTS: dict[str, Dialect] = {
    "/v1/chat/completions": ChatDialect(),
    "/v1/responses": ResponsesDialect(),
    "/v1/messages": MessagesDialect(),
    "/v1beta/models/{model}:generateContent": GeminiDialect(),
    "/v1beta/models/{model}:streamGenerateContent": GeminiDialect(),
    "/v1/models/{model}:generateContent": GeminiDialect(),
    "/v1/models/{model}:streamGenerateContent": GeminiDialect(),
    "/v1beta/openai/chat/completions": ChatDialect(),
}
COUNTING: dict[str, Dialect] = {
    "/v1/messages/count_tokens": MessagesDialect(),
    "/v1/responses/input_tokens": ResponsesDialect(),
    "/v1beta/models/{model}:countTokens": GeminiDialect(),
    "/v1/models/{model}:countTokens": GeminiDialect(),
}

"""A format reads and writes one kind of request, reply and stream. To add one, write its module and list it here."""

from broker.executor import Api
from broker.providers.formats.anthropic import Anthropic
from broker.providers.formats.base import Format
from broker.providers.formats.gemini import Gemini
from broker.providers.formats.openai_chat import OpenAiChat
from broker.providers.formats.openai_responses import OpenAiResponses

_ALL: tuple[Format, ...] = (OpenAiChat(), OpenAiResponses(), Anthropic(), Gemini())
FORMATS: dict[Api, Format] = {format.api: format for format in _ALL}

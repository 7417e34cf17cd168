"""How the loop writes a conversation, and reads a reply, in each wire format."""

from broker.executor import Api, ModelInfo
from broker_adapters.loop.formats.base import Format
from broker_adapters.loop.formats.chat import Chat
from broker_adapters.loop.formats.gemini import Gemini
from broker_adapters.loop.formats.messages import Messages
from broker_adapters.loop.formats.responses import Responses

FORMATS: dict[Api, type[Format]] = {wire.api: wire for wire in (Chat, Responses, Messages, Gemini)}


def format_for(model: ModelInfo) -> Format:
    return FORMATS[model.apis[0]](model.provider_name)

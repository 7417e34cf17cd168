"""What providers of OpenAI's two formats share."""

import re

from broker.executor import Json, ModelInfo
from broker.providers.translation import schemas
from broker.providers.translation.neutral import Prompt, Untranslatable
from broker.providers.translation.targets import effort

REASONING_MODEL = re.compile(r"(^|[/.])(o\d|gpt-[5-9]|gpt-oss)")


def functions(prompt: Prompt) -> list[Json]:
    declared = []
    for name, tool in prompt.tools.items():
        schema, can_be_strict = schemas.for_openai(schemas.of_arguments(tool.schema, prompt))
        if tool.is_strict and not can_be_strict:
            prompt.dropped.add("strict")
        strict = {"strict": True} if tool.is_strict and can_be_strict else {}
        declared.append({"name": name, "description": tool.description, "parameters": schema, **strict})
    return declared


def answer_schema(prompt: Prompt, asked: Json) -> Json:
    if asked.get("type") not in ("object", None):
        raise Untranslatable("an answer's schema that is not an object")
    schema, is_strict = schemas.for_openai(schemas.rewritten(asked, schemas.close))
    if not is_strict:
        prompt.dropped.add("strict")
    return {"name": "answer", "schema": schema, "strict": is_strict}


def reasoning_effort(prompt: Prompt, model: ModelInfo) -> str | None:
    """A model that does not reason refuses the setting, and not all that do take `none`."""
    level = effort.level(prompt)
    if level and not REASONING_MODEL.search(model.provider_name):
        prompt.dropped.add("reasoning effort")
        return None
    return "low" if level == "none" else level


def sampling(prompt: Prompt, model: ModelInfo, *names: str) -> Json:
    return prompt.sampled() if REASONING_MODEL.search(model.provider_name) else prompt.sampled(*names)

"""A request and a reply in no vendor's format, so that four formats need eight converters and not twenty-four."""

import re
from base64 import b64decode
from collections.abc import Collection
from dataclasses import dataclass, field
from hashlib import sha256
from mimetypes import guess_type
from typing import Any, Literal

from broker.executor import Json
from broker.providers.prices import Usage
from broker.util.jsontext import dumps, loads

Role = Literal["user", "assistant"]
Stop = Literal["end", "calls", "length", "refused"]
Piece = tuple[Literal["text", "thinking"], str]
"""A part of a reply that is still being written."""

PDF = "application/pdf"
_PORTABLE_NAME = re.compile(r"[a-zA-Z_][a-zA-Z0-9_-]{0,63}")


class Untranslatable(Exception):
    """Names what the other format has no place for, where leaving it out would change the meaning."""


@dataclass(slots=True)
class Text:
    """Words, with the cache mark that the caller put on them."""

    text: str
    cache: Json | None = None


@dataclass(slots=True)
class Media:
    """An image, document or sound: in base64, or else at a URL."""

    type: str
    data: str = ""
    url: str = ""
    name: str = "document.pdf"

    @property
    def is_image(self) -> bool:
        return self.type.startswith("image/")

    @property
    def as_url(self) -> str:
        return self.url or f"data:{self.type};base64,{self.data}"

    def untranslatable(self) -> Untranslatable:
        return Untranslatable(f"{self.type} content{' given by URL' if self.url else ''}")


@dataclass(slots=True)
class Call:
    """The model's call of a tool. Its arguments stay as their format had them: an object, or JSON text."""

    id: str
    name: str
    arguments: Json | str

    @property
    def as_text(self) -> str:
        return (self.arguments or "{}") if isinstance(self.arguments, str) else dumps(self.arguments)

    @property
    def as_object(self) -> Json:
        """Text that is no object is wrapped, so that the tool refuses it and the model sees what it wrote."""
        if isinstance(self.arguments, dict):
            return self.arguments
        try:
            parsed = loads(self.as_text)
        except (ValueError, RecursionError):
            parsed = None
        return parsed if isinstance(parsed, dict) else {"INVALID_JSON": self.arguments}

    @property
    def as_free_form(self) -> str:
        text = self.as_object.get("input")
        return text if isinstance(text, str) else self.as_text


@dataclass(slots=True)
class Result:
    """What a tool gave back."""

    call_id: str
    content: list[Text | Media]
    is_error: bool = False
    name: str = ""

    @property
    def text(self) -> str:
        return joined(self.content)

    @property
    def text_with_error(self) -> str:
        """For a format that has no flag for a failed call."""
        return f"Error: {self.text}" if self.is_error else self.text

    @property
    def media(self) -> list[Media]:
        return [part for part in self.content if isinstance(part, Media)]


@dataclass(slots=True)
class Turn:
    """All that one side says before the other speaks. Results come before a user's content, calls after a model's."""

    role: Role
    content: list[Text | Media] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    signatures: list[str] = field(default_factory=list)
    reasoning: Any = None
    """What this model wants back of its own reasoning, in its own format."""


@dataclass(slots=True)
class Tool:
    """A tool that the caller runs. To the model, every kind is a function."""

    name: str
    description: str
    schema: Json
    is_strict: bool = False
    kind: Literal["function", "custom", "tool_search"] = "function"
    namespace: str | None = None


@dataclass(slots=True)
class Prompt:
    """A request."""

    system: list[Text] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    tools: dict[str, Tool] = field(default_factory=dict)
    """By the names that the model sees."""
    choice: str = "auto"
    """Or `none`, or `required`."""
    forced_tool: str | None = None
    is_parallel: bool = True
    cap: int | None = None
    stop: list[str] = field(default_factory=list)
    sampling: Json = field(default_factory=dict)
    """Under the chat format's names, and `top_k`."""
    effort: str | None = None
    thinking_budget: int | None = None
    wants_json: bool = False
    schema: Json | None = None
    dropped: set[str] = field(default_factory=set)
    headers: dict[str, str] = field(default_factory=dict)
    """Those that the target needs. None of the caller's go on."""

    def turn(self, role: Role) -> Turn:
        """The last turn if it is this side's, or else a new one."""
        if not self.turns or self.turns[-1].role != role:
            self.turns.append(Turn(role))
        return self.turns[-1]

    def instruct(self, content: list[Text | Media]) -> None:
        """Later instructions stay in their place, as the user's. Moved to the top, they would spoil the cache."""
        if not self.turns and all(isinstance(part, Text) for part in content):
            self.system += (part for part in content if isinstance(part, Text))
        elif content:
            self.turn("user").content += content
            self.dropped.add("the role of a later system message")

    def offer(self, tool: Tool) -> None:
        name = portable_name(tool.name, tool.namespace)
        known = self.tools.get(name, tool)
        if (known.name, known.namespace) != (tool.name, tool.namespace):
            raise Untranslatable(f"two tools that would both be named {name!r}")
        self.tools[name] = tool

    def allow_only(self, names: Collection[str]) -> None:
        self.tools = {name: tool for name, tool in self.tools.items() if tool.name in names}

    def note_unread(self, fields: Json, read: Collection[str], refused: Collection[str] = ()) -> None:
        for name, value in fields.items():
            if name in refused and value:
                raise Untranslatable(f"`{name}`")
            if name not in read and value is not None:
                self.dropped.add(name)

    def sampled(self, *names: str) -> Json:
        """The settings that a target takes. The rest are dropped."""
        self.dropped.update(self.sampling.keys() - names)
        return {name: self.sampling[name] for name in names if name in self.sampling}


@dataclass(slots=True)
class Reply:
    """A model's whole answer."""

    text: str = ""
    thinking: str = ""
    calls: list[Call] = field(default_factory=list)
    stop: Stop = "end"
    failure: str | None = None
    """Why it is no answer, although the provider sent no error."""
    reasoning: Any = None
    signature: str = ""
    """Carries `reasoning` to the caller and back."""
    usage: Usage = field(default_factory=Usage)


def joined(content: list[Text | Media] | list[Text]) -> str:
    return "\n\n".join([part.text for part in content if isinstance(part, Text)])


def given(fields: Json, *names: str) -> Json:
    return {name: fields[name] for name in names if fields.get(name) is not None}


def inline(type: str, data: str, name: str | None = None) -> Text | Media:
    """Few formats take a text file as a document, and all take its text."""
    if type.startswith("text/") or type == "application/json":
        return Text(b64decode(data, b"-_").decode(errors="replace"))
    # Google's SDK writes the URL-safe alphabet, which the others refuse.
    return Media(type, data.replace("-", "+").replace("_", "/"), name=name or "document.pdf")


def from_url(url: str, usual_type: str, name: str | None = None) -> Text | Media:
    if url.startswith("data:"):
        header, _, data = url.partition(",")
        return inline(header[5:].partition(";")[0], data, name)
    if url.startswith(("http:", "https:")):
        return Media(guess_type(url)[0] or usual_type, url=url)
    return inline(guess_type(name or "")[0] or usual_type, url, name)


def free_form_tool(declared: Json, namespace: str | None) -> Tool:
    """A function of one string. The model is shown the grammar, but nothing holds it to that."""
    shape: Json = declared.get("format") or {}
    grammar = (shape.get("grammar") or shape).get("definition")
    about = "The tool's whole input, as plain text." + (f" It follows this grammar:\n{grammar}" if grammar else "")
    schema = {"type": "object", "properties": {"input": {"type": "string", "description": about}}}
    description = declared.get("description") or ""
    return Tool(declared["name"], description, schema | {"required": ["input"]}, kind="custom", namespace=namespace)


def portable_name(name: str, namespace: str | None = None) -> str:
    """One that every format takes, and the same on every call."""
    if namespace and namespace != "functions":
        name = f"{namespace.removesuffix('__')}__{name}"
    if _PORTABLE_NAME.fullmatch(name):
        return name
    return f"_{re.sub(r'[^a-zA-Z0-9_-]', '_', name)[-53:]}_{digest(name)}"


def digest(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:9]

"""Which session a request on `/llm` belongs to."""

import re
from collections.abc import Iterable
from functools import lru_cache
from urllib.parse import unquote_to_bytes

from broker.errors import BrokerError
from broker.ledger.sessions import Session

MAX_CHARS = 200
REMEMBERED_BYTES = 2000
# Claude Code's; Codex's and Pi's; OpenCode's; and Pi's in Anthropic's format.
AGENTS_OWN = (b"x-claude-code-session-id", b"session-id", b"x-session-id", b"x-session-affinity")
CLAUDE_CODE = b"claude-cli/"
USER_AGENTS = {
    CLAUDE_CODE: "claude-code",
    b"codex": "codex",
    b"GeminiCLI": "gemini-cli",
    b"opencode/": "opencode",
    b"pi/": "pi",
    b"pi (": "pi",
    b"Agents/": "openai-agents",
}
_READ = frozenset((b"broker-session", b"broker-client", b"broker-repo", b"broker-hook", b"user-agent", *AGENTS_OWN))
_KNOWN_USER_AGENTS = tuple(USER_AGENTS)
# A token can stand in an address's account, or in its query.
_CREDENTIALS = re.compile(r"(?<=://)[^/]*@|\?.*")


def session_of(headers: Iterable[tuple[bytes, bytes]]) -> Session | None:
    """Takes the headers as ASGI has them. Raises `BrokerError`."""
    found = tuple([header for header in headers if header[0] in _READ])
    return (
        _session(found) if sum([len(value) for _, value in found]) <= REMEMBERED_BYTES else _session.__wrapped__(found)
    )


@lru_cache(4096)
def _session(headers: tuple[tuple[bytes, bytes], ...]) -> Session | None:
    found = dict(headers)
    user_agent, client = found.pop(b"user-agent", b""), ""
    if user_agent.startswith(_KNOWN_USER_AGENTS):
        client = next(name for start, name in USER_AGENTS.items() if user_agent.startswith(start))
    elif not found:
        return None
    name = _text("Broker-Session", _decoded(found.get(b"broker-session")))
    return Session(
        name or next((as_name(found[own].decode("latin-1")) for own in AGENTS_OWN if own in found), ""),
        _text("Broker-Client", _decoded(found.get(b"broker-client"))) or client,
        _text("Broker-Repo", _CREDENTIALS.sub("", _decoded(found.get(b"broker-repo")))),
        found.get(b"broker-hook") == b"1",
    )


def is_claude_code(headers: Iterable[tuple[bytes, bytes]]) -> bool:
    return any(name == b"user-agent" and value.startswith(CLAUDE_CODE) for name, value in headers)


def as_name(given: object) -> str:
    """An agent's own id for its session. The user cannot change it, so one that is unfit is passed over."""
    return given if isinstance(given, str) and len(given) <= MAX_CHARS and given.isprintable() else ""


def _decoded(value: bytes | None) -> str:
    return unquote_to_bytes(value or b"").decode(errors="replace")


def _text(header: str, text: str) -> str:
    if text == as_name(text):
        return text
    raise BrokerError(400, "invalid_request", f"{header} may have {MAX_CHARS} characters, all of them printable.")

"""What every HTTP API needs: credentials, bounded bodies, errors and downloads."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from functools import partial
from http import HTTPStatus
from typing import BinaryIO, TypeVar
from urllib.parse import quote

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse

from broker.errors import BrokerError
from broker.executor import Json
from broker.util.jsontext import dumps, parse_object
from broker.util.lanes import Pace
from broker.util.redaction import redact

MAX_BODY_BYTES = 32 * 2**20
LARGE_BYTES = 2**20
CHUNK_BYTES = 2**18

T = TypeVar("T")
_parsing = Pace()


def credential(headers: Mapping[str, str]) -> str:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else headers.get("x-api-key", "")


def idempotency_key(headers: Mapping[str, str]) -> str | None:
    key = headers.get("idempotency-key")
    return key and key.strip('"')


async def read_body(request: Request, max_bytes: int = MAX_BODY_BYTES) -> bytes:
    return b"".join([chunk async for chunk in body_chunks(request, max_bytes)])


async def body_chunks(request: Request, max_bytes: int = MAX_BODY_BYTES) -> AsyncGenerator[bytes, None]:
    declared, size = request.headers.get("content-length", ""), 0
    try:
        if not (declared.isdecimal() and int(declared) > max_bytes):
            async for chunk in request.stream():
                if (size := size + len(chunk)) > max_bytes:
                    break
                yield chunk
            else:
                return
    except ClientDisconnect:
        raise BrokerError(400, "body_cut_off", "The connection closed before the body had arrived.") from None
    raise BrokerError(413, "body_too_large", f"The body is over {max_bytes // 2**20} MB. Send less at a time.")


async def read_agent_json(request: Request) -> Json:
    body = await read_body(request)
    return await at_its_pace(len(body), partial(parse_object, body, from_agent=True))


async def at_its_pace(size: int, parse: Callable[[], T]) -> T:
    """A large body is parsed on a thread, in its lane's turn."""
    if size <= LARGE_BYTES:
        return parse()
    async with _parsing.turn():
        return await asyncio.to_thread(parse)


def error_response(error: BrokerError, body: str, media_type: str = "application/json") -> Response:
    headers = {"WWW-Authenticate": "Bearer"} if error.status == 401 else {}
    if error.retry_after_s is not None:
        headers["Retry-After"] = str(error.retry_after_s)
    if error.status in (401, 402, 403):
        headers["x-should-retry"] = "false"
    return Response(redact(body), error.status, headers, media_type)


def problem(error: BrokerError) -> Response:
    """RFC 9457."""
    title = HTTPStatus(error.status).phrase
    body = {"title": title, "status": error.status, "code": error.code, "detail": error.detail, **error.extra}
    return error_response(error, dumps(body), "application/problem+json")


def attachment(file: BinaryIO, path: str) -> Response:
    """An agent wrote it, so a browser must never show it in the broker's origin."""
    headers = {
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(path.rpartition('/')[2], safe='')}",
        "X-Content-Type-Options": "nosniff",
        "Content-Security-Policy": "sandbox",
    }
    return StreamingResponse(chunks_of(file), headers=headers, media_type="application/octet-stream")


async def chunks_of(file: BinaryIO) -> AsyncIterator[bytes]:
    with file:
        while chunk := await asyncio.to_thread(file.read, CHUNK_BYTES):
            yield chunk

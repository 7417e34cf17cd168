"""Callers' JSON Schemas. Work that may take long runs in a process of its own, which can be stopped."""

import asyncio
import os
import re
import sys
from contextlib import suppress
from functools import lru_cache
from typing import Any

from broker.executor import Json
from broker.util import json_schema, lanes
from broker.util.jsontext import encode, loads

TIMEOUT_S = 20
# Looking over a schema takes about 8 ms for each KB, and starting a process as long as 20 KB would.
SMALL_SCHEMA_BYTES = 8000
# Without references and patterns, the work is at most the schema's size times the value's.
SMALL_PRODUCT = 20_000_000
_MAY_RUN_AWAY = re.compile(rb'"(\$\w*[rR]ef|pattern\w*|uniqueItems|unevaluated\w*)":')

_on_threads, _processes = lanes.Pace(), lanes.Turns(os.cpu_count() or 1)


class Unusable(Exception):
    """The schema gave no answer."""


async def fault(schema: Json) -> str:
    """What is wrong with the schema itself. Raises `Unusable`."""
    if len(encoded := encode(schema)) > SMALL_SCHEMA_BYTES:
        return await _in_process(encode([schema]))
    async with _on_threads.turn():
        return await asyncio.to_thread(_small_fault, encoded.decode())


async def misfit(schema: Json, value: Any, value_chars: int) -> str:
    """Where the value does not fit. Raises `Unusable`."""
    if _MAY_RUN_AWAY.search(encoded := encode(schema)) or len(encoded) * value_chars > SMALL_PRODUCT:
        return await _in_process(encode([schema, value]))
    async with _on_threads.turn():
        return await asyncio.to_thread(json_schema.misfit, schema, value)


@lru_cache(256)
def _small_fault(text: str) -> str:
    """An app sends the same schema with each task."""
    return json_schema.schema_fault(loads(text)) or ""


async def _in_process(job: bytes) -> str:
    pipe, nowhere = asyncio.subprocess.PIPE, asyncio.subprocess.DEVNULL
    async with _processes.of_lane():
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-I", json_schema.__file__, stdin=pipe, stdout=pipe, stderr=nowhere, env={}
        )
        try:
            async with asyncio.timeout(TIMEOUT_S):
                answer, _ = await process.communicate(job)
        except TimeoutError:
            raise Unusable(f"The schema took over {TIMEOUT_S} s. Simplify its patterns.") from None
        finally:
            with suppress(ProcessLookupError):
                process.kill()
    if process.returncode:
        raise Unusable("The schema cannot be applied. A `$ref` must point inside it.")
    return answer.decode()

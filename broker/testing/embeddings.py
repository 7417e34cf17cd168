"""The scripted provider's embeddings: vectors that depend only on the input, within OpenAI's limits."""

import struct
from base64 import b64encode
from hashlib import shake_128

from broker.executor import Json
from broker.testing.errors import require

MAX_INPUTS = 2048
DIMENSIONS = 8
BYTES_PER_TOKEN = 4


def reply(request: Json, context_tokens: int) -> Json:
    given = request.get("input") or []
    inputs = given if isinstance(given, list) and not (given and isinstance(given[0], int)) else [given]
    require(0 < len(inputs) <= MAX_INPUTS and all(inputs), "'$.input' is invalid.")
    tokens = [len(one.encode()) // BYTES_PER_TOKEN + 1 if isinstance(one, str) else len(one) for one in inputs]
    require(max(tokens) <= context_tokens, f"This model's maximum context length is {context_tokens} tokens.")
    data = []
    for index, one in enumerate(inputs):
        vector = [byte / 256 for byte in shake_128(str(one).encode()).digest(request.get("dimensions", DIMENSIONS))]
        packed = b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
        is_packed = request.get("encoding_format") == "base64"
        data.append({"object": "embedding", "index": index, "embedding": packed if is_packed else vector})
    usage = {"prompt_tokens": sum(tokens), "total_tokens": sum(tokens)}
    return {"object": "list", "data": data, "model": request.get("model"), "usage": usage}

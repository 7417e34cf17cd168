"""Real exchanges with providers, from the test recordings of pydantic-ai (MIT)."""

import gzip
import json
from functools import cache

from broker.testing import VENDORS
from tests.support import SHARED, need

PATH = SHARED / "recordings" / "exchanges.jsonl.gz"


@cache
def exchanges():
    """Each has `conversation`, `turn`, `vendor`, `api`, `model`, `streamed`, `request`, `status` and `reply`."""
    need(not PATH.exists() and "The recordings of provider traffic are missing.")
    with gzip.open(PATH, "rt") as lines:
        return [json.loads(line) for line in lines]


def vendor_of(exchange):
    """The scripted provider's name for it."""
    name = {"vertex": "gemini", "snowflakecomputing": "snowflake"}.get(exchange["vendor"], exchange["vendor"])
    return name if name in VENDORS else "plain"

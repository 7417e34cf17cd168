"""Real exchanges with providers, from the test recordings of pydantic-ai (MIT)."""

import gzip
import json
from functools import cache

from tests.support import SHARED, need

PATH = SHARED / "recordings" / "exchanges.jsonl.gz"


@cache
def exchanges():
    """Each has `conversation`, `turn`, `vendor`, `api`, `model`, `streamed`, `request`, `status` and `reply`."""
    need(not PATH.exists() and "The recordings of provider traffic are missing.")
    with gzip.open(PATH, "rt") as lines:
        return [json.loads(line) for line in lines]

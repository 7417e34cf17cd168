import os
import time


def new_id(prefix: str) -> str:
    """Ids sort by age, so indexes grow at one end and lists page by id."""
    return f"{prefix}_{time.time_ns() // 1000:013x}{os.urandom(6).hex()}"


def first_id_at(prefix: str, at_ms: int) -> str:
    """Sorts after every id that was made before that time, and before the rest."""
    return f"{prefix}_{min(at_ms * 1000, 16**13 - 1):013x}"

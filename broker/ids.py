import os
import time


def new_id(prefix: str) -> str:
    """Ids sort by age, so indexes grow at one end and lists page by id."""
    return f"{prefix}_{time.time_ns() // 1000:013x}{os.urandom(6).hex()}"

from functools import partial

import pytest


@pytest.fixture(params=["openai-chat", "openai-responses", "anthropic"])
def start_each(request, start):
    """`start`, once for each wire format that the loop speaks."""
    return partial(start, api=request.param)

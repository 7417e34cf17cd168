"""What vendors' errors say, in their own words."""

import pytest

from broker.providers.failures import asked_wait_s, cap_that_fits


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ('{"details": [{"retryDelay": "47s"}]}', 47),
        ("Rate limit reached. Please try again in 1m2.5s.", 62.5),
        ("Please try again in 250ms.", 0.25),
        ("Please try again in a while.", None),
    ],
)
def test_a_wait_is_read_from_the_body(text, seconds):
    assert asked_wait_s({}, text) == seconds


@pytest.mark.parametrize(
    ("text", "cap"),
    [
        ("max_tokens is too large: 32000. This model supports at most 16384 completion tokens", 16_384),
        ("Invalid max_tokens value, the valid range of max_tokens is [1, 8192]", 8192),
        ("input length and `max_tokens` exceed context limit: 190000 + 32000 > 200000", 10_000),
        ("maximum context length is 8192 tokens. However, you requested 32100 tokens (100 in the messages", 8092),
        ("maximum context length is 8192 tokens. However, you requested 41000 tokens (9000 in the messages", None),
    ],
)
def test_a_refused_cap_says_which_would_fit(text, cap):
    assert cap_that_fits(text, 32_000) == cap

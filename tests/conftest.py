from contextlib import ExitStack
from itertools import count

import pytest

from broker.testing import LocalBroker, ScriptedProvider
from tests.support import OPEN_POLICY, PRICE


@pytest.fixture
def provider():
    with ScriptedProvider() as provider:
        yield provider


@pytest.fixture
def start(tmp_path, provider):
    """Starts a broker. `rules` go after the open policy, and keyword arguments replace sections of the config."""
    with ExitStack() as stack:
        numbers = count()

        def start(rules="", *, api="openai-chat", policy=OPEN_POLICY, own_process=False, env=None, **sections):
            config = {
                "providers": {"scripted": provider.config(api)},
                "models": {"fast": {"provider": "scripted", "name": "scripted-1", "price": PRICE}},
                "executors": {"loop": {"adapter": "loop", "model": "fast"}},
            } | sections
            folder = tmp_path / f"broker{next(numbers)}"
            return stack.enter_context(LocalBroker(folder, config, policy + rules, own_process=own_process, env=env))

        yield start


@pytest.fixture
def broker(start):
    return start()

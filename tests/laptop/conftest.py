import json
import time
from contextlib import ExitStack

import pytest

from tests.laptop.agents import APIS, RULES
from tests.support import PRICE, need_sandbox
from tests.support.laptop import Laptop
from tests.support.sign_in import browser, sign_in_device


@pytest.fixture
def laptop_of(tmp_path):
    """A laptop with an agent on it, signed in to the broker as `app` unless told otherwise."""
    need_sandbox()
    with ExitStack() as stack:

        def laptop_of(broker, agent=None, *, signed_in=True):
            laptop = stack.enter_context(Laptop(tmp_path / "laptop", broker))
            if agent:
                laptop.install(agent)
            if signed_in:
                # It is due for renewal, as after a night.
                login = sign_in_device(broker, browser(broker, "app")) | {"renew_at": 0, "expires_at": time.time()}
                laptop.write(".config/harness-broker/login.json", json.dumps(login | {"url": broker.url}))
            return laptop

        yield laptop_of


@pytest.fixture
def start_for(start):
    def start_for(agent, rules="", *, name="scripted-1", aliases=(), **sections):
        models = {"fast": {"provider": "scripted", "name": name, "aliases": aliases, "price": PRICE}}
        models["dear"] = {"provider": "scripted", "name": "scripted-2", "price": PRICE}
        return start(RULES + rules, api=APIS.get(agent, "openai-chat"), models=models, **sections)

    return start_for

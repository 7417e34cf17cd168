import os
import signal
from contextlib import ExitStack
from functools import partial
from itertools import count

import pytest

from broker.testing import LocalBroker, ScriptedProvider
from broker.util.ids import new_id
from tests.support import OPEN_POLICY, PRICE, need, servers

pytest_plugins = ["tests.support.fixtures"]


def pytest_configure():
    # A suite that was started in the background ignores SIGINT, and its children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def _running(kind):
    need(kind.problem())
    with kind() as server:
        yield server


@pytest.fixture(scope="session")
def postgres():
    yield from _running(servers.Postgres)


@pytest.fixture(scope="session")
def temporal():
    yield from _running(servers.Temporal)


@pytest.fixture(scope="session")
def s3():
    yield from _running(servers.S3)


@pytest.fixture
def backend(request):
    """Makes the config sections for a new store. BROKER_TEST_BACKEND is sqlite, postgresql or cluster."""
    chosen = os.getenv("BROKER_TEST_BACKEND") or "sqlite"

    def sections(kind=chosen):
        if kind == "sqlite":
            return {}
        database = {"database": request.getfixturevalue("postgres").new_database()}
        if kind == "postgresql":
            return database
        assert kind == "cluster", f"BROKER_TEST_BACKEND cannot be {kind}"
        temporal, s3 = map(request.getfixturevalue, ("temporal", "s3"))
        cluster = {"temporal": temporal.address, "name": new_id("test"), "storage": s3.config()}
        return database | {"cluster": cluster | {"heartbeat_timeout_s": 3}}

    return sections


@pytest.fixture
def provider():
    with ScriptedProvider() as provider:
        yield provider


@pytest.fixture
def start(tmp_path, provider, backend):
    """Starts a broker. `rules` go after the open policy, and keyword arguments replace sections of the config."""
    with ExitStack() as stack:
        numbers = count()

        def start(
            rules="",
            *,
            api="openai-chat",
            policy=OPEN_POLICY,
            own_process=False,
            env=None,
            command=("serve",),
            **sections,
        ):
            config = {
                "providers": {"scripted": provider.config(api)},
                "models": {"fast": {"provider": "scripted", "name": "scripted-1", "price": PRICE}},
                "executors": {"loop": {"adapter": "loop", "model": "fast"}},
            } | sections
            config |= {} if "database" in config else backend()
            folder = tmp_path / f"broker{next(numbers)}"
            return stack.enter_context(
                LocalBroker(folder, config, policy + rules, own_process=own_process, env=env, command=command)
            )

        yield start


@pytest.fixture
def broker(start):
    return start()


@pytest.fixture(params=["openai-chat", "openai-responses", "anthropic", "gemini"])
def start_each(request, start):
    """`start`, once for each wire format that the loop speaks."""
    return partial(start, api=request.param)

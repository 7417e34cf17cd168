import pytest

from tests.console.conftest import browser, page  # noqa: F401
from tests.sandbox.conftest import containers  # noqa: F401
from tests.screen.support import RULES, Puppet, Site, need_screen
from tests.telemetry.test_traces import collector  # noqa: F401


@pytest.fixture
def site():
    with Site() as site:
        yield site


@pytest.fixture
def agent(provider):
    provider.script = puppet = Puppet()
    yield puppet
    puppet.let_go()


@pytest.fixture
def start_screen(start, agent):
    def start_screen(rules="", screen=True, **sections):
        need_screen()
        return start(RULES + rules, screen=screen, **sections)

    return start_screen

import pytest


@pytest.fixture
def broker(open_broker, release):
    yield open_broker()
    release.set()

import pytest

from broker.sandbox.container import python
from tests.support import need, podman


@pytest.fixture(scope="session")
def containers():
    """The `sandbox:` section for real Podman, and an image that has neither Python nor Node.js."""
    need(podman.problem())
    need(None if python.is_installed() else "This needs `broker install container`.")
    with podman.own_store():
        yield podman.SANDBOX

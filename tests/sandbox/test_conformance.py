"""Both back ends keep the same promises."""

import pytest

from broker.testing.conformance.sandbox import TRIALS, sandbox_rig
from tests.support import need_sandbox


@pytest.fixture(scope="module", params=["bubblewrap", "container"])
def rig(request):
    if request.param == "bubblewrap":
        need_sandbox()
    section = request.getfixturevalue("containers") if request.param == "container" else {"backend": "bubblewrap"}
    with sandbox_rig(section) as rig:
        yield rig


@pytest.mark.parametrize("trial", TRIALS, ids=lambda trial: trial.__name__)
def test_it(rig, trial):
    trial(rig)

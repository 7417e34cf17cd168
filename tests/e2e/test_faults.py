import pytest

from tests.e2e.faults import FaultRun
from tests.forges.conftest import gitea  # noqa: F401
from tests.support import need, need_sandbox, podman


@pytest.fixture
def run_faults(tmp_path, gitea):  # noqa: F811
    need_sandbox()
    need(podman.problem())
    return lambda **options: FaultRun(tmp_path, seed=1, gitea=gitea, **options).run()


def test_every_promise_holds_through_kills_and_a_full_disk(run_faults):
    seen = run_faults(tasks=40, faults=3)
    assert seen["resumed"] and seen["refunds"] and seen["pull_requests"]


def test_every_promise_holds_through_faults_in_a_cluster(run_faults, postgres, temporal, s3):
    seen = run_faults(tasks=50, faults=5, postgres=postgres, temporal=temporal, s3=s3)
    assert seen["resumed"] and seen["refunds"] and seen["pull_requests"]

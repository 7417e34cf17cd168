from tests.e2e.faults import FaultRun
from tests.support import need_sandbox


def test_every_promise_holds_through_kills_and_a_full_disk(tmp_path):
    seen = FaultRun(tmp_path, tasks=40, faults=3, seed=1).run()
    assert seen["resumed"] and seen["refunds"]


def test_every_promise_holds_through_faults_in_a_cluster(tmp_path, postgres, temporal, s3):
    need_sandbox()
    seen = FaultRun(tmp_path, tasks=50, faults=5, seed=1, postgres=postgres, temporal=temporal, s3=s3).run()
    assert seen["resumed"] and seen["refunds"]

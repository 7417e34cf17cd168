"""Saving the policy's test cases with its rules."""

import pytest

from tests.support import OPEN_POLICY, items

CASE = "- {principal: app, action: submit, object: kind/general, expect: %s}\n"
DENY = "p, app, submit, kind/general, deny\n"


def save(broker, tests, rules=OPEN_POLICY, **changes):
    admin = broker.client("admin")
    read = admin.get("/v1/policy").json()
    body = {"files": {"policy.csv": rules}, "base": read["version"], "tests": tests}
    return admin.put("/v1/policy", json=body | {"tests_base": read["tests"]["version"]} | changes)


def test_a_rule_and_its_test_change_together_and_the_audit_has_both(broker):
    (file := broker.policy_path.with_name("tests.yaml")).write_text(CASE % "allow")
    assert save(broker, None, OPEN_POLICY + DENY).json()["code"] == "tests_failed"
    assert save(broker, {"tests.yaml": CASE % "deny"}, OPEN_POLICY + DENY).is_success
    assert file.read_text() == CASE % "deny"
    [row] = items(broker.client("admin"), "/v1/audit", action="policy.tests")
    assert "+" + CASE % "deny" in row["detail"]["diff"] and row["summary"] == "admin changed the policy's tests."
    assert save(broker, {}).is_success and not file.exists()


@pytest.mark.parametrize(
    ("tests", "changes", "code"),
    [
        ({"tests.yaml": "- {principal: app"}, {"ignore_tests": True}, "invalid_policy"),
        ({"tests.yaml": CASE % "perhaps"}, {}, "invalid_policy"),
        ({"tests.yaml": CASE % "deny"}, {}, "tests_failed"),
        ({"tests.yaml": CASE % "allow"}, {"tests_base": "stale"}, "edit_conflict"),
        ({"../tests.yaml": CASE % "allow"}, {}, "invalid_policy"),
        ({"broker.yaml": CASE % "allow"}, {}, "invalid_policy"),
    ],
)
def test_tests_that_cannot_be_saved_change_nothing(broker, tests, changes, code):
    assert save(broker, tests, **changes).json()["code"] == code
    assert [file.name for file in broker.policy_path.parent.iterdir()] == ["policy.csv"]


def test_another_yaml_file_beside_the_policy_is_neither_shown_nor_deleted(broker):
    (other := broker.policy_path.with_name("broker.yaml")).write_text("providers: {a: {api_key: private}}\n")
    broker.policy_path.with_name("refunds.yml").write_text(CASE % "allow")
    assert list(broker.client("admin").get("/v1/policy").json()["tests"]["files"]) == ["refunds.yml"]
    assert save(broker, {}, ignore_tests=True).is_success and other.exists()


def test_a_malformed_case_has_the_number_that_a_failed_one_would(broker):
    reply = save(broker, {"tests.yaml": CASE % "allow" + CASE % "perhaps"})
    assert "tests.yaml #2: expect" in reply.text

import pytest

from broker.config.data_classes import DataClassConfig
from broker.meter.detection import found_in
from broker.policy.detectors import DETECTORS

# In pieces, so that this file does not set off a scanner.
RANDOM = "q7Zk2VbN" + "x9LmT4rW" + "c8HdP3sY" + "f6GjA5uE" + "n1KoB"
FOUND = {
    "card": [
        "4556737586899855",
        "pay with 5425-2334-3010-9903, please",
        "Amex 3742 454554 00126.",
        '{"pan":"6011111111111117"}',
        "Ada,4556737586899855,12/29",
        "card=4556737586899855&cvc=123",
        "4556 7375 8689 9855 12/29",
    ],
    "iban": ["DE89370400440532013000", "IBAN: GB29 NWBK 6016 1331 9268 19 BIC NWBKGB2L", "(NO9386011117947)"],
    "us_ssn": ["SSN 536-90-4399.", "536-90-4399", "ssn=536-90-4399"],
    "credentials": [
        "AKIA" + "Q7ZK2VBNX3LMT4RW",
        f"token=ghp_{RANDOM}",
        f"sk-ant-api03-{RANDOM}",
        f'"sk_live_{RANDOM}"',
        "-----BEGIN RSA PRIVATE " + f"KEY-----\n{RANDOM}{RANDOM}",
        "     1\t-----BEGIN PRIVATE " + f"KEY-----\n     2\t{RANDOM}{RANDOM}",
        "PRIVATE " + f"KEY-----\nProc-Type: 4,ENCRYPTED\nDEK-Info: AES-128-CBC,0A\n\n{RANDOM}{RANDOM}",
    ],
}
HARMLESS = [
    "4556737586899856",
    "0.4556737586899855 4556737586899855.5 -4556737586899855 id_4556737586899855",
    "1111 4556 7375 8689 9855",
    "1700000000000004",
    "DE89370400440532013001 DE89370400440532013000AB",
    "000-12-3456 978-90-4399 1-536-90-4399 536-90-4399-1 2027-01-04",
    "AKIAIOSFODNN7EXAMPLE ghp_" + "x" * 36,
    f"task-{RANDOM}",
    'header = "-----BEGIN PRIVATE KEY-----"',
    "PRIVATE KEY-----" + " a: b " * 100,
]


@pytest.mark.parametrize(("name", "text"), [(name, text) for name, texts in FOUND.items() for text in texts])
def test_each_detector_finds_its_own_kind(name, text):
    assert [each for each, detector in DETECTORS.items() if detector.is_in(text)] == [name]


@pytest.mark.parametrize("space", ["\u00a0", "\u202f"])
@pytest.mark.parametrize("number", ["4556 7375 8689 9855", "GB29 NWBK 6016 1331 9268 19"])
def test_a_number_that_is_copied_from_a_page_is_found(number, space):
    assert found_in([number.replace(" ", space)], (("pii", DataClassConfig(detect=["card", "iban"])),))


@pytest.mark.parametrize("text", HARMLESS)
def test_a_shape_alone_is_not_enough(text):
    assert [name for name, detector in DETECTORS.items() if detector.is_in(text)] == []

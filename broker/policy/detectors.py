"""Finds sensitive data in text. Each detector checks more than a shape, since a false alarm stops someone's work."""

import re
import string
from collections.abc import Callable
from typing import NamedTuple

from broker.config.data_classes import Detector

# Each pattern begins with what it looks for and only then looks behind, which lets the engine skip ahead.
_DIGITS = r"[2-6](?<![\w.+/%#-].)(?<!\d[ ].)"
_CARD = re.compile(
    rf"{_DIGITS}\d{{3}}(?:\d{{10,12}}|([ -])(?:\d{{4}}\1\d{{4}}\1\d{{4}}|\d{{6}}\1\d{{4,5}}))"
    r"(?![\w+=%-]|[./]\w| \d{4}\b)",
    re.ASCII,
)
_ISSUERS = re.compile(
    r"(?:4\d{3}|5[1-5]\d\d|222[1-9]|22[3-9]\d|2[3-6]\d\d|27[01]\d|2720|6011|65\d\d|64[4-9]\d|62\d\d|35[2-8]\d)\d{12}"
    r"|3[47]\d{13}|3(?:0[0-5]|[68]\d)\d{11}"
)
_IBAN = re.compile(r"[A-Z](?<![\w+/].)[A-Z]\d\d(?: ?[A-Z0-9]){11,30}", re.ASCII)
_IBAN_COUNTRIES = {
    15: "NO",
    16: "BE",
    18: "DK FI FK FO GL NL SD",
    19: "MK SI",
    20: "AT BA EE KZ LT LU MN XK",
    21: "CH HR LI LV",
    22: "BG BH CR DE GB GE IE ME RS VA",
    23: "AE GI IL IQ OM SO TL",
    24: "AD CZ ES MD PK RO SA SE SK TN VG",
    25: "LY PT ST",
    26: "IS TR",
    27: "BI DJ FR GR IT MC MR SM",
    28: "AL AZ BY CY DO GT HN HU LB NI PL SV",
    29: "BR EG PS QA UA",
    30: "JO KW MU YE",
    31: "MT SC",
    32: "LC",
    33: "RU",
}
_IBAN_LENGTHS = {country: length for length, countries in _IBAN_COUNTRIES.items() for country in countries.split()}
_LETTERS_AS_NUMBERS = str.maketrans({letter: str(n) for n, letter in enumerate(string.ascii_uppercase, 10)})
_SSN = re.compile(r"-(?<=(?<![\w./-])(?!000|666|9)\d{3}-)(?!00)\d\d-(?!0000)\d{4}(?![\w-]|\.\d)", re.ASCII)
# Keys that their issuers mark: AWS, GitHub, GitLab, OpenAI and Anthropic, Stripe, Slack, Google, npm, Hugging Face.
_TOKENS = [
    re.compile(rf"{start}(?<![A-Za-z0-9]{start}){rest}", re.ASCII)
    for start, rest in (
        ("A[KS]IA", r"([A-Z2-7]{16})\b"),
        ("gh[pousr]_", r"([A-Za-z0-9]{36,})"),
        ("github_pat_", r"(\w{60,})"),
        ("glpat-", r"([\w-]{20,})"),
        ("sk-", r"(?:(?:ant|proj|svcacct|admin|or)-([\w-]{40,})|([A-Za-z0-9]{32,}))"),
        ("sk_live_", r"([A-Za-z0-9]{24,})"),
        ("rk_live_", r"([A-Za-z0-9]{24,})"),
        ("xox[bpars]-", r"\d{8,}-([\w-]{20,})"),
        ("AIza", r"([\w-]{35})(?![\w+/-])"),
        ("npm_", r"([A-Za-z0-9]{36})\b"),
        ("hf_", r"([A-Za-z]{34})\b"),
    )
]
_PRIVATE_KEY = re.compile(
    r"PRIVATE KEY(?: BLOCK)?-----[\s\d\"'+,→|:]{0,40}"
    r"(?:[\w-]{1,20}: .{0,99}+\s*+){0,4}[A-Za-z0-9+/]{40}"
)
_PLACEHOLDER = re.compile(r"(?i)example|xxxx|your|0000|12345|abcde")
MIN_DISTINCT_CHARS = 10


def _has_card(text: str) -> bool:
    numbers = (found[0].replace(" ", "").replace("-", "") for found in _CARD.finditer(text))
    return any(_ISSUERS.fullmatch(number) and _passes_luhn(number) for number in numbers)


def _passes_luhn(number: str) -> bool:
    digits = [int(digit) for digit in reversed(number)]
    return (sum(digits[::2]) + sum(sum(divmod(2 * digit, 10)) for digit in digits[1::2])) % 10 == 0


def _has_iban(text: str) -> bool:
    for found in _IBAN.finditer(text):
        length = _IBAN_LENGTHS.get(found[0][:2], 0)
        iban = found[0].replace(" ", "")[:length]
        if len(iban) == length > 0 and int((iban[4:] + iban[:4]).translate(_LETTERS_AS_NUMBERS)) % 97 == 1:
            # What follows in capitals may be the next word, but not more of the same one.
            whole = re.compile(" ?".join(iban) + r"(?![A-Za-z0-9])")
            if whole.match(text, found.start()):
                return True
    return False


def _has_credentials(text: str) -> bool:
    bodies = (found[found.lastindex or 0] for pattern in _TOKENS for found in pattern.finditer(text))
    is_real = (len(set(body)) >= MIN_DISTINCT_CHARS and not _PLACEHOLDER.search(body) for body in bodies)
    return any(is_real) or bool(_PRIVATE_KEY.search(text))


class Finder(NamedTuple):
    """One detector."""

    finds: str
    is_in: Callable[[str], object]


DETECTORS: dict[Detector, Finder] = {
    "card": Finder("a card number", _has_card),
    "iban": Finder("a bank account number", _has_iban),
    "us_ssn": Finder("a Social Security number", _SSN.search),
    "credentials": Finder("a key or token", _has_credentials),
}

"""A provider's cost export, read as spreadsheets save it. What could mean two things is refused, never guessed."""

import csv
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple, TextIO
from zoneinfo import ZoneInfo

from broker.errors import SetupError

MAX_BYTES = 100 * 2**20
HEADER_WITHIN = 50
USUAL_HEADINGS = {
    "day": (
        "day",
        "date",
        "usagedate",
        "usagedateutc",
        "starttimeiso",
        "starttime",
        "usagestartdate",
        "createdat",
        "chargeperiodstart",
    ),
    "cost": ("costusd", "amountusd", "cost", "amount", "amountvalue", "billedcost", "totalcost", "costtotal", "usd"),
    "model": ("model", "modelname", "modelid", "lineitem", "modelpermaslug", "servicename"),
    "currency": ("currency", "amountcurrency", "billingcurrency"),
}
NAMED_MONTHS = ("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y")
DOLLARS = ("USD", "$", "US$")
HALF_A_CENT = Decimal("0.005")
SPREADSHEET_EPOCH = date(1899, 12, 30)
_TOTAL = re.compile(r"(grand |sub-?)?(total|sum)s?\b", re.IGNORECASE)
_NUMERIC_DATE = re.compile(r"(\d{1,4})([./-]) ?(\d{1,2})\2 ?(\d{1,4})(?:[ T,].*)?")
_NUMBERS = {
    mark: re.compile(rf"([1-9]\d{{0,2}}([{group}]\d{{3}})+|\d*)([{mark}]\d+)?([eE][+-]?\d{{1,4}})?")
    for mark, group in (".,", ",.")
}


@dataclass(frozen=True)
class Layout:
    columns: Mapping[str, str | None] = field(default_factory=dict)
    """The headings of `day`, `model` and `cost`, where they are not usual ones."""
    dates: str | None = None
    decimal: str | None = None
    encoding: str = "utf-8-sig"
    zone: ZoneInfo = field(default_factory=lambda: ZoneInfo("UTC"))


class Entry(NamedTuple):
    line: int
    day: str
    model: str
    cost: str


def read_invoice(path: Path, layout: Layout) -> list[dict[str, str]]:
    """The cost of each day and model, and how far the rounding of its rows may have moved it."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise SetupError(f"{path} is over {MAX_BYTES // 2**20} MB. Export a shorter period.")
        with path.open(encoding=layout.encoding) as file:
            delimiter, entries = _entries(file, layout)
        order, mark = layout.dates or _date_order(entries), layout.decimal or _decimal_mark(entries, delimiter)
        costs: dict[tuple[date, str], Decimal] = defaultdict(Decimal)
        rows: Counter[tuple[date, str]] = Counter()
        is_in_cents = True
        for entry in entries:
            if not (entry.cost or entry.model):
                # A day on which nothing was billed is part of the period. Anything else here is a remark.
                with suppress(ValueError):
                    costs[_day(entry, order, layout.zone), ""] += 0
                continue
            amount = _amount(entry, mark)
            # A last line with nothing but the sum.
            if entry.day or entry.model or amount != sum(costs.values()):
                key = _day(entry, order, layout.zone), entry.model
                costs[key] += amount
                rows[key] += 1
                is_in_cents &= int(amount.as_tuple().exponent) >= -2
    except UnicodeError:
        fix = "Save it as CSV UTF-8, or give --encoding, such as cp1252 or utf-16."
        raise SetupError(f"{path} is not text in {layout.encoding.removesuffix('-sig')}. {fix}") from None
    except (OSError, LookupError, ValueError, csv.Error) as error:
        raise SetupError(f"{path}: {error}") from None
    if not costs:
        raise SetupError(f"{path} has headings but no costs. Export a period in which there was spending.")
    rounding = HALF_A_CENT if is_in_cents else 0
    return [
        {"day": str(day), "model": model, "cost_usd": str(cost), "rounding_usd": str(rounding * rows[day, model])}
        for (day, model), cost in costs.items()
    ]


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold())


def _columns(cells: Sequence[str], layout: Layout) -> dict[str, int]:
    headings, found = [_plain(cell) for cell in cells], {}
    for column, usual in USUAL_HEADINGS.items():
        given = layout.columns.get(column)
        if name := next((name for name in ([_plain(given)] if given else usual) if name in headings), None):
            if headings.count(name) > 1:
                raise ValueError(f"two columns are called {cells[headings.index(name)]!r}. Rename or delete one.")
            found[column] = headings.index(name)
    return found


def _entries(file: TextIO, layout: Layout) -> tuple[str, list[Entry]]:
    needed = {"day", "cost", *(column for column, heading in layout.columns.items() if heading)}
    widest: list[str] = []
    for delimiter in ",;\t|":
        file.seek(0)
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
        for header in reader:
            widest = max(widest, header, key=len)
            if needed <= (columns := _columns(header, layout)).keys():
                rows = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
                return delimiter, [entry for line, cells in rows if (entry := _entry(line, cells, header, columns))]
            if reader.line_num > HEADER_WITHIN:
                break
    missing = sorted(needed - _columns(widest, layout).keys())
    options = " and ".join(f"--{column}-column" for column in missing)
    seen = ", ".join(repr(cell[:40]) for cell in widest[:30]) or "none"
    raise ValueError(f"no column was found for {' or '.join(missing)}. Name it with {options}. Headings: {seen}.")


def _entry(line: int, cells: list[str], header: Sequence[str], columns: Mapping[str, int]) -> Entry | None:
    day, cost, model, currency = (
        cells[i] if (i := columns.get(c, len(cells))) < len(cells) else "" for c in USUAL_HEADINGS
    )
    filled = [cell for cell in cells if cell]
    is_idle_day = filled == [day] and len(cells) > columns["cost"]
    is_note = len(filled) <= 1 and not (cost and columns["cost"]) and not is_idle_day
    # A project can be called "Total Rewards".
    is_whole = day and (model if "model" in columns else not _TOTAL.fullmatch(filled[0].rstrip(":")))
    if (
        is_note
        or any(map(_TOTAL.match, (day, model, "" if is_whole else filled[0])))
        or cost == header[columns["cost"]].strip()
    ):
        return None
    if any(cells[len(header) :]):
        raise ValueError(f"line {line} has more cells than there are headings. Put quotes round values with commas.")
    is_units = not any(map(str.isdigit, day + cost)) and cost.strip("()[]").upper() in DOLLARS
    if is_units or not (day or cost or model):
        return None
    if currency and currency.upper() not in DOLLARS:
        raise ValueError(f"line {line} is in {currency!r}, and the ledger is in US dollars. Convert it first.")
    return Entry(line, sys.intern(day), sys.intern(" ".join(model.replace("\0", "").split())), cost)


def _date_order(entries: Sequence[Entry]) -> str:
    """One date that can be read only one way settles it for the file."""
    unclear = None
    for entry in entries:
        if (match := _NUMERIC_DATE.fullmatch(entry.day)) and len(match[1]) < 4:
            first, second = int(match[1]), int(match[3])
            if match[2] == "." or first > 12 or second > 12:
                return "mdy" if second > 12 else "dmy"
            unclear = unclear or (entry if first != second else None)
    if unclear:
        raise ValueError(f"line {unclear.line}: {unclear.day!r} can be read two ways. Give --dates dmy or --dates mdy.")
    return "dmy"


def _day(entry: Entry, order: str, zone: ZoneInfo) -> date:
    text = entry.day
    with suppress(ValueError):
        if re.fullmatch(r"\d{10}(\d{3})?(\.0+)?", text):
            return datetime.fromtimestamp(int(text[:10]), zone).date()
        if re.fullmatch(r"[4-6]\d{4}([.,]\d+)?", text):
            return SPREADSHEET_EPOCH + timedelta(int(text[:5]))
        moment = datetime.fromisoformat(text.replace(" UTC", "Z"))
        return (moment.astimezone(zone) if moment.tzinfo else moment).date()
    if match := _NUMERIC_DATE.fullmatch(text):
        parts = dict(zip("ymd" if len(match[1]) == 4 else order, map(int, match.group(1, 3, 4)), strict=True))
        with suppress(ValueError):
            return date(parts["y"] + (2000 if parts["y"] < 100 else 0), parts["m"], parts["d"])
    words = re.sub(r"[\s,.-]+", " ", re.sub(r",? \d\d?:\d\d(:\d\d)?( ?[AP]M)?$", "", text))
    for pattern in NAMED_MONTHS:
        with suppress(ValueError):
            return datetime.strptime(words, pattern).date()
    raise ValueError(f"line {entry.line}: {text[:40]!r} is not a date. Write it as 2027-01-31, or give --day-column.")


def _digits(cost: str) -> tuple[int, str]:
    text = re.sub(r"US\$|USD|[$\s'\u2019]", "", cost.upper()).replace("\N{MINUS SIGN}", "-")
    if text == "-":
        return 1, "0"
    negative = re.fullmatch(r"-(.+)|(.+)-|\((.+)\)", text)
    return (-1, negative[negative.lastindex or 0]) if negative else (1, text.removeprefix("+"))


def _decimal_mark(entries: Sequence[Entry], delimiter: str) -> str:
    """One amount that can be read only one way settles it for the file."""
    unclear = None
    for entry in entries:
        digits = _digits(entry.cost)[1]
        fitting = [mark for mark, number in _NUMBERS.items() if number.fullmatch(digits)]
        if len(fitting) == 1:
            return fitting[0]
        # Programs that put commas between cells write decimal points.
        if fitting and ("," in digits or ("." in digits and delimiter != ",")):
            unclear = unclear or entry
    if unclear:
        raise ValueError(f"line {unclear.line}: {unclear.cost!r} can be read two ways. Give --decimal . or --decimal ,")
    return "."


def _amount(entry: Entry, mark: str) -> Decimal:
    sign, digits = _digits(entry.cost)
    if not (_NUMBERS[mark].fullmatch(digits) and re.match(r"[.,]?\d", digits)):
        fix = f"Write it as 1234{mark}56, or give --cost-column."
        raise ValueError(f"line {entry.line}: {entry.cost[:40]!r} is not an amount in US dollars. {fix}")
    return sign * Decimal(digits.replace("," if mark == "." else ".", "").replace(",", "."))

"""Figures and text as people read them. Exports keep the exact values."""

import json
import re
from datetime import date, datetime
from decimal import ROUND_CEILING, ROUND_HALF_UP, Decimal
from functools import cache
from typing import Any
from zoneinfo import ZoneInfo, available_timezones

from broker.util import clock
from broker.util.money import to_usd

MAX_CHARS = 200_000
CENT, SMALLEST = Decimal("0.01"), Decimal("0.0001")
_INVISIBLE = re.compile("[\u200b-\u200f\u202a-\u202e\u2060-\u2069\U000e0000-\U000e007f]")
_CONTINENTS = ("Africa", "America", "Antarctica", "Asia", "Atlantic", "Australia", "Europe", "Indian", "Pacific")
_SIZES = ((10**9, "B"), (10**6, "M"), (1000, "k"))
_UNITS = ((86_400, "d"), (3600, "h"), (60, "min"))


def money(usd: str | Decimal | None) -> str:
    """To the cent, but what one call costs keeps four places. Something never shows as nothing."""
    if usd is None:
        return "\N{EN DASH}"
    size, sign = abs(amount := Decimal(usd)), "\N{MINUS SIGN}" if amount < 0 else ""
    if 0 < size < SMALLEST:
        return f"{sign}<${SMALLEST}"
    step = SMALLEST if size < Decimal("0.1") and size % CENT else CENT
    return f"{sign}${size.quantize(step, ROUND_HALF_UP):,}"


def share(part: Any, whole: Any) -> float:
    """In percent, from 0 to 100."""
    return round(min(max(float(part) / float(whole) * 100, 0), 100), 2) if float(whole) else 0


def percent(value: float) -> str:
    return "<1%" if 0 < value < 1 else ">99%" if 99 < value < 100 else f"{value:.0f}%"


def change(now: Decimal, before: Decimal) -> str:
    if before <= 0:
        return "new" if now else "\N{EN DASH}"
    return f"{(now - before) / before:+,.0%}".replace("-", "\N{MINUS SIGN}")


def compact(number: int) -> str:
    if number < 10_000:
        return f"{number:,}"
    return next(f"{number / size:.1f}{name}" for size, name in _SIZES if number >= size)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "\N{EN DASH}"
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    return next((f"{seconds / size:.0f} {name}" for size, name in _UNITS if seconds >= size), f"{seconds:.2g} s")


def since(later: str, earlier: str) -> str:
    return duration((datetime.fromisoformat(later) - datetime.fromisoformat(earlier)).total_seconds())


def ago(moment: str, zone: ZoneInfo) -> str:
    at = datetime.fromisoformat(moment).astimezone(zone)
    seconds = (clock.now_ms() - clock.to_ms(at)) / 1000
    if abs(seconds) > 8 * 86_400:
        return f"{at.day} {at:%b %Y}"
    if abs(seconds) < 60:
        return "just now" if seconds > -1 else "in a moment"
    return f"{duration(seconds)} ago" if seconds > 0 else f"in {duration(-seconds)}"


def day(date_text: str) -> str:
    at = date.fromisoformat(date_text)
    return f"{at.day} {at:%B %Y}"


def local_time(moment: str, zone: ZoneInfo, pattern: str = "%Y-%m-%d %H:%M:%S %Z") -> str:
    return datetime.fromisoformat(moment).astimezone(zone).strftime(pattern)


def cents_up(usd: str) -> str:
    return str(Decimal(usd).quantize(CENT, ROUND_CEILING))


def time_zones(chosen: str) -> list[str]:
    """A browser may give an older name, such as Asia/Calcutta."""
    return sorted({chosen, *_zone_names()}, key=lambda name: (name != "UTC", name))


@cache
def _zone_names() -> list[str]:
    return ["UTC", *(name for name in available_timezones() if name.partition("/")[0] in _CONTINENTS)]


def words(name: str) -> str:
    return name.replace("_", " ").replace(".", " ").capitalize()


def headline(title: str) -> str:
    """A task's title is the start of its input, of which the first paragraph says enough."""
    return title.strip().partition("\n\n")[0]


def as_json(value: Any, indent: int | None = 2) -> str:
    return json.dumps(value, indent=indent, ensure_ascii=False)


def unmasked(text: str) -> str:
    """Spells out the characters that would hide or reorder what an approver reads."""
    return _INVISIBLE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def clipped(text: str, most: int = MAX_CHARS) -> str:
    return text if len(text) <= most else f"{text[:most]}\n… and {len(text) - most:,} more characters"


def advice(step: str) -> str:
    """An error or a next step, which is written for a caller of the API."""
    step = re.sub(r"a new task with `follows: \w+`", "a follow-up", step)
    step = re.sub(r"and a higher limits\.\w+", "with a higher limit", step)
    return re.sub(r"Raise limits\.\w+", "Raise the limit", step)


FILTERS: dict[str, Any] = {
    show.__name__: show
    for show in (
        *(money, share, percent, change, compact, duration, since, ago, day, local_time, cents_up, to_usd),
        *(words, headline, as_json, unmasked, clipped, advice),
    )
}

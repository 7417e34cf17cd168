"""What is wrong with a form, in plain words. The script puts each field's label in place of its name."""

from pydantic import ValidationError

_BY_TYPE = {
    "missing": "fill this in",
    "decimal_parsing": "write a number, such as 12.50",
    "int_parsing": "write a whole number",
    "string_pattern_mismatch": "it has a character that is not allowed here",
    "zoneinfo_str": "choose a time zone such as Europe/Berlin",
    "date_from_datetime_parsing": "write a date, such as 2027-01-31",
}
_FORMS = {
    "label": "write KEY=VALUE, such as project=atlas",
    **dict.fromkeys(("name", "kind"), "use letters, digits, and - _ or . between them"),
}
"""For the fields whose pattern asks for more than printable text."""
_SUBJECTS = ("Input", "String", "Decimal input", "Value", "List", "Dictionary")


def describe(error: ValidationError) -> str:
    faults = []
    for fault in error.errors(include_url=False, include_input=False)[:10]:
        subject, _, wish = (message := fault["msg"].removeprefix("Value error, ")).partition(" should ")
        message = _BY_TYPE.get(fault["type"]) or (f"it must {wish}" if subject in _SUBJECTS else message)
        place = ".".join(part[:100] for part in fault["loc"] if isinstance(part, str))
        # All labels are written in one box.
        place = "labels" if place.startswith("labels.") else place
        if fault["type"] == "string_pattern_mismatch":
            message = _FORMS.get(place, message)
        faults.append(f"{place}: {message}" if place else message)
    return "; ".join(faults).removesuffix(".") + "."

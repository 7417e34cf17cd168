"""Results go to stdout and remarks to stderr. Text from users and agents is never markup or terminal control."""

import json
import re
import sys
from collections.abc import Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal

from broker.errors import SetupError

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# A table that goes to a pipe is not squeezed into 80 columns.
PIPE_WIDTH = 240
SUMMARY_CHARS = 80


def plain(value: object) -> str:
    return "" if value is None else _CONTROL.sub("\N{REPLACEMENT CHARACTER}", str(value))


def say(text: str, style: str = "") -> None:
    from rich.console import Console  # Slow to import, and a server never needs it.
    from rich.text import Text

    Console(stderr=True).print(Text(plain(text), style), soft_wrap=True)


def print_text(text: str) -> None:
    print(plain(text) if sys.stdout.isatty() else text)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_or_say(result: Any, as_json: bool, remark: str) -> None:
    """The result as JSON, or else a remark on it."""
    print_json(result) if as_json else say(remark)


def clipped(text: str) -> str:
    return text if len(text) <= SUMMARY_CHARS else text[:SUMMARY_CHARS] + "…"


def table_format(file: Path) -> Literal["csv", "xlsx"]:
    if file.suffix.lower() not in (".csv", ".xlsx"):
        raise SetupError(f"--output {file}: end the name in .xlsx or .csv.")
    return "csv" if file.suffix.lower() == ".csv" else "xlsx"


def save_table(rows: Sequence[Mapping[str, Any]], columns: Sequence[str], file: Path) -> None:
    from broker.util.spreadsheet import table_file

    cells = (
        [Decimal(row[name]) if name.endswith("_usd") and ":" not in name else row[name] for name in columns]
        for row in rows
    )
    try:
        file.write_bytes(table_file(table_format(file), columns, cells))
    except OSError as error:
        raise SetupError(f"{file} cannot be written ({error.strerror}). Give another path.") from None


def print_table(rows: Sequence[Mapping[str, Any]], columns: Sequence[str], *, as_json: bool = False) -> None:
    if as_json:
        print_json(rows)
        return
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, header_style="bold", pad_edge=False)
    for column in columns:
        is_figure = column.endswith(("_usd", "_tokens"))
        table.add_column(column, justify="right" if is_figure else "left", no_wrap=column == "id", overflow="fold")
    for row in rows:
        table.add_row(*(Text(plain(row.get(column))) for column in columns))
    Console(width=None if sys.stdout.isatty() else PIPE_WIDTH).print(table)

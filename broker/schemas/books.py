import re
from datetime import date, datetime
from decimal import Decimal
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    PrivateAttr,
    StringConstraints,
    model_validator,
)

from broker.schemas import Incoming, Name, NumberedPageQuery, Outgoing, Page, ShortText, UsdText

ExportFormat = Literal["csv", "xlsx", "jsonl", "focus"]
Head = Annotated[str, StringConstraints(pattern=r"^(0:|[1-9]\d{0,17}:[0-9a-f]{64})$")]
FIRST_DAY, LAST_DAY = date(1971, 1, 1), date(2999, 12, 31)
MAX_LABEL_FILTERS = 50
_NEXT_LABEL = re.compile(r",\s*(?=[\w.-]+=)")


def _month_as_day(value: Any) -> Any:
    if isinstance(value, str) and (len(value) < 9 if value.isdecimal() else not re.match(r"\d{4}-", value)):
        raise ValueError("write a date, such as 2027-01-31, or a month, such as 2027-01")
    return f"{value}-01" if isinstance(value, str) and len(value) == len("2027-01") else value


def _in_range(moment: datetime) -> datetime:
    return min(max(moment, datetime(1970, 1, 2, tzinfo=moment.tzinfo)), datetime(3000, 1, 1, tzinfo=moment.tzinfo))


Moment = Annotated[datetime, BeforeValidator(_month_as_day), AfterValidator(_in_range)]


class Filters(Incoming):
    """An empty value picks the rows that have none."""

    start: Moment | None = Field(default=None, alias="from")
    """A month, a date or a time, in `tz` unless it has an offset."""
    end: Moment | None = Field(default=None, alias="to")
    """Is not included."""
    tz: ZoneInfo = Field(default_factory=lambda: ZoneInfo("UTC"))
    team: Annotated[ShortText, AfterValidator(lambda team: team.removeprefix("team:"))] | None = None
    cost_centre: ShortText | None = None
    principal: ShortText | None = None
    kind: ShortText | None = None
    executor: ShortText | None = None
    model: ShortText | None = None
    provider: ShortText | None = None
    tool: ShortText | None = None
    session: ShortText | None = None
    client: ShortText | None = None
    repo: ShortText | None = None
    type: Literal["model", "tool", "executor", "outcome", "adjustment"] | None = None
    basis: Literal["metered", "reported", "flat", "estimated"] | None = None
    label: str | None = Field(default=None, max_length=2000, pattern=r"^[\w.-]+=[^\x00-\x1f]*$")
    """`KEY=VALUE`, or several with commas between them. A parameter named `label:KEY` takes any value as it is."""

    _labels: dict[str, str] = PrivateAttr(default_factory=dict)

    @property
    def labels(self) -> dict[str, str]:
        pairs = (pair.partition("=") for pair in _NEXT_LABEL.split(self.label)) if self.label else ()
        return {key: value for key, _, value in pairs} | self._labels

    @model_validator(mode="wrap")
    @classmethod
    def _take_labels(cls, given: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(given, dict):
            return validate(given)
        named = {name: value for name, value in given.items() if re.fullmatch(r"label:[\w.-]{1,100}", name)}
        if len(named) > MAX_LABEL_FILTERS:
            raise ValueError(f"give at most {MAX_LABEL_FILTERS} labels")
        filters = validate({name: value for name, value in given.items() if name not in named})
        filters._labels = {name.removeprefix("label:"): value for name, value in named.items()}
        return filters


class LedgerQuery(NumberedPageQuery, Filters):
    task: ShortText | None = None


class LedgerRowView(Outgoing):
    seq: int
    at: str
    type: str
    basis: str
    cost_usd: UsdText
    principal: str | None
    team: str | None
    cost_centre: str | None
    labels: dict[str, str]
    task_id: str | None
    attempt: int
    kind: str | None
    executor: str | None
    model: str | None
    provider: str | None
    tool: str | None
    input_tokens: int
    """Includes cache reads and writes."""
    cache_read_tokens: int
    cache_write_tokens: int
    output_tokens: int
    """Includes reasoning."""
    reasoning_tokens: int
    request_id: str | None
    trace_id: str | None
    outcome: str | None
    stop_reason: str | None
    detail: dict[str, Any]
    session: str | None
    client: str | None
    repo: str | None


class ExportQuery(Filters):
    format: ExportFormat = "csv"
    delimiter: Literal["comma", "semicolon"] = "comma"
    """For `csv`. Semicolons come with decimal commas."""


class SpendQuery(Filters):
    by: ShortText = "team"
    """Dimensions, with commas between them. A label is `label:KEY`."""


class SpendRow(Outgoing):
    """Also has a field for each dimension asked for."""

    model_config = ConfigDict(extra="allow")

    cost_usd: UsdText
    metered_usd: UsdText
    reported_usd: UsdText
    flat_usd: UsdText
    estimated_usd: UsdText
    input_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    output_tokens: int
    charges: int
    """How many ledger rows."""


class SpendReport(Page[SpendRow]):
    total: SpendRow


class CostliestQuery(Filters):
    limit: int = Field(default=20, ge=1, le=1000)


class TaskCost(Outgoing):
    task_id: str
    at: str
    principal: str
    team: str | None
    kind: str
    charges: int
    cost_usd: UsdText
    """The part that the filters pick."""
    estimated_usd: UsdText


class InvoiceLine(Incoming):
    day: date = Field(ge=FIRST_DAY, le=LAST_DAY)
    model: ShortText = ""
    cost_usd: Decimal = Field(ge=-(10**7), le=10**7)
    rounding_usd: Decimal = Field(default=Decimal(0), ge=0, le=10**7)
    """How far off it may be, as a sum of rounded amounts."""


def _bookable(lines: list[InvoiceLine]) -> list[InvoiceLine]:
    if sum(abs(line.cost_usd) for line in lines) > 10**8:
        raise ValueError("they come to over $100,000,000; check that these are costs")
    return lines


class ReconcileRequest(Incoming):
    provider: Name | None = None
    """Needed if there are several."""
    lines: Annotated[list[InvoiceLine], AfterValidator(_bookable)] = Field(min_length=1, max_length=50_000)
    tz: ZoneInfo = Field(default_factory=lambda: ZoneInfo("UTC"))
    """Of the invoice's days."""
    tolerance_usd: Decimal | None = Field(default=None, ge=0, le=10**7)
    """By default the lines' `rounding_usd`, and at least 0.005."""
    adjust: bool = False
    """Books each difference as an `adjustment` row."""


class Variance(Outgoing):
    day: str
    model: str | None
    invoice_usd: UsdText
    ledger_usd: UsdText
    estimated_usd: UsdText
    """The part of `ledger_usd` that is an estimate."""
    variance_usd: UsdText
    """The invoice less the ledger."""
    status: Literal["ok", "differs", "adjusted"]


class Reconciliation(Outgoing):
    items: list[Variance]
    invoice_usd: UsdText
    ledger_usd: UsdText
    variance_usd: UsdText


class VerifyQuery(Incoming):
    head: Head | None = None
    """One that was kept from earlier."""


class ChainHead(Outgoing):
    head: str
    """The last row's number and hash."""


class Fault(Outgoing):
    seq: int | None = None
    table: str | None = None
    problem: str


class Verification(ChainHead):
    ok: bool
    rows: int
    fault: Fault | None
    """The first one."""

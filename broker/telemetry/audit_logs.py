"""Audit rows as OTLP log records."""

from collections.abc import Mapping, Sequence
from typing import Any

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.log_exporter import OTLPLogExporter
from opentelemetry.logs import LogRecord, SeverityNumber
from opentelemetry.sdk.logs import ReadableLogRecord
from opentelemetry.sdk.logs.export import LogRecordExportResult
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from broker.telemetry import export

EVENT = "broker.audit"


class AuditExporter:
    """Sends to where the standard `OTEL_EXPORTER_OTLP_*` variables say."""

    def __init__(self) -> None:
        self._exporter, self._resource = OTLPLogExporter(), export.resource()

    def send(self, rows: Sequence[Mapping[str, Any]]) -> bool:
        """Blocks, and says whether the collector took them."""
        scope = InstrumentationScope(export.OWN_SCOPE)
        records = [ReadableLogRecord(_record(row), self._resource, scope) for row in rows]
        return self._exporter.export(records) is LogRecordExportResult.SUCCESS


def _record(row: Mapping[str, Any]) -> LogRecord:
    fields = {name: value for name, value in dict(row).items() if name != "at_ms" and value not in ("", "{}")}
    severity = SeverityNumber.WARN if row["effect"] == "deny" else SeverityNumber.INFO
    return LogRecord(
        timestamp=row["at_ms"] * 10**6,
        context=Context(),
        event_name=EVENT,
        severity_number=severity,
        severity_text=severity.name,
        body=" ".join(filter(None, (row[name] for name in ("principal", "action", "object", "effect")))),
        attributes={f"{EVENT}.{name}": value for name, value in fields.items()},
    )

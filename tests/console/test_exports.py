"""Exports, as LibreOffice opens them where the decimal mark is a point and where it is a comma."""

import os
import shutil
import subprocess
from decimal import Decimal
from xml.etree import ElementTree

import pytest

from broker.config.load import load_config
from broker.ledger import rows
from broker.ledger.rows import LedgerRow
from broker.store import write_once
from broker.util import clock
from tests.cli.test_cli import broker_command
from tests.console.test_console import browser
from tests.support import need, submit

OFFICE, TABLE = (f"{{urn:oasis:names:tc:opendocument:xmlns:{name}:1.0}}" for name in ("office", "table"))
NAMES = ("=1+1", "<r><t>Müller</t></r>")


def opened(files, locale, folder):
    """For each file, its rows as cells by heading. A cell is its type, its value and how it is shown."""
    need(None if shutil.which("soffice") else "LibreOffice is missing. Run `apt install libreoffice-calc`.")
    env = {"PATH": os.environ["PATH"], "HOME": str(folder), "LC_ALL": f"{locale}.UTF-8"}
    command = ["soffice", "--headless", "--convert-to", "fods", "--outdir", folder, *files]
    subprocess.run(command, env=env, check=True, capture_output=True)
    for file in files:
        heading, *lines = map(cells, ElementTree.parse(folder / f"{file.stem}.fods").iter(f"{TABLE}table-row"))
        yield [dict(zip((shown for *_, shown in heading), line, strict=False)) for line in lines if line[0][0]]


def cells(row):
    found = []
    for cell in row:
        assert cell.get(f"{TABLE}formula") is None
        value = cell.get(f"{OFFICE}value") or cell.get(f"{OFFICE}date-value")
        repeats = min(int(cell.get(f"{TABLE}number-columns-repeated", 1)), 50)
        found += [(cell.get(f"{OFFICE}value-type"), value, "".join(cell.itertext()).strip())] * repeats
    return found


@pytest.mark.parametrize(("locale", "shown"), [("en_US", "1234.500000001"), ("de_DE", "1234,500000001")])
def test_numbers_are_numbers_and_codes_are_text(broker, tmp_path, monkeypatch, locale, shown):
    row = LedgerRow(clock.now_ms(), "model", "metered", "", "support", cost_centre="0042", cost=1_234_500_000_001)
    made = [row._replace(principal=NAMES[0]), row._replace(principal=NAMES[1], cost_centre="1e3", cost=-5 * 10**8)]
    write_once(load_config(broker.config_path), lambda db: [rows.append(db, row) for row in made])
    admin, files = browser(broker, "admin"), [tmp_path / f"{name}.xlsx" for name in ("table", "rows", "audit", "cli")]
    paths = ("/spend/table.xlsx?by=cost_centre", "/spend/export?format=xlsx", "/admin/audit/export?format=xlsx")
    for file, path in zip(files, paths, strict=False):
        file.write_bytes(admin.get(path).raise_for_status().content)
    env = {"BROKER_URL": broker.url, "BROKER_KEY": broker.key("admin")}
    assert broker_command("spend", "--by", "cost_centre", "-o", files[-1], cwd=tmp_path, env=env).returncode == 0

    table, ledger, audit, cli = opened(files, locale, tmp_path)
    for sheet in (table, ledger, cli):
        assert [line["cost_centre"] for line in sheet] == [("string", None, "0042"), ("string", None, "1e3")]
        assert sheet[0]["cost_usd"] == ("float", "1234.500000001", shown)
        assert sum(Decimal(line["cost_usd"][1]) for line in sheet) == Decimal("1234.000000001")
    assert tuple(line["principal"][2] for line in ledger) == NAMES
    assert (ledger[0]["at"][0], audit[0]["at"][0]) == ("date", "date")
    assert audit[0]["summary"][2] == "testing made a key for admin."


def test_an_export_that_is_too_large_is_refused_before_it_begins(broker, monkeypatch):
    monkeypatch.setattr("broker.ledger.exports.MAX_WORKBOOK_ROWS", 1)
    monkeypatch.setattr("broker.services.audit.MAX_EXPORTED", 1)
    submit(broker)
    for path in ("/v1/ledger/export", "/v1/audit/export"):
        assert broker.client("admin").get(path, params={"format": "xlsx"}).json()["code"] == "export_too_large"

"""The FOCUS export, judged by the FinOps Foundation's own validator."""

import re
import subprocess

from tests.ledger.test_books import book, chat, spent
from tests.support import need, submit
from tests.support.servers import PROGRAMS

VALIDATOR = PROGRAMS.parent.with_name("focus-validator")


def test_the_export_passes_the_validator(broker, tmp_path):
    program = VALIDATOR / "bin" / "focus-validator"
    need(None if program.exists() else "focus-validator is missing. Run `make focus-validator`.")
    submit(broker, labels={"project": "atlas"})
    chat(broker)
    book(
        broker,
        spent(team="", basis="estimated"),
        spent(model="", provider="", tool="crm.enrich", basis="flat")._replace(type="tool"),
        spent(model="", provider="", executor="triage", basis="flat")._replace(type="executor"),
        spent(usd=-0.5, principal="", team="", basis="reported")._replace(type="adjustment"),
    )
    export = tmp_path / "focus.csv"
    export.write_bytes(broker.client("finance").get("/v1/ledger/export?format=focus").content)
    # It opens its own files relative to the working directory, and exits with 0 whatever it finds.
    [libraries] = VALIDATOR.glob("lib/python3.12/site-packages")
    (tmp_path / "focus_validator").symlink_to(libraries / "focus_validator")
    command = [program, "--validate-version", "1.2", "--block-download", "--data-file", export]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    # It applies both the rule for invoiced charges and the one for others, so every file fails one of the two.
    assert re.findall(r"(\S+): FAIL", report) == ["InvoiceId-C-005-C"]
    assert int(re.search(r"Pass: (\d+)", report)[1]) > 100

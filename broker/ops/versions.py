"""Keeps each version of the policy, the budgets and the config that has been in force, and audits the change."""

import difflib
from collections.abc import Mapping
from typing import Literal, NamedTuple

from broker.ledger import audit
from broker.policy.load import version_of
from broker.routing.nodes import PER_NODE, fingerprint, playbooks_and_skills
from broker.runtime import Runtime
from broker.store import Db, Row
from broker.util import clock
from broker.util.jsontext import dumps, loads

Subject = Literal["policy", "budgets", "config"]

ON_DISK = "local:files"
"""Who the audit log names for an edit that was not made through the broker."""
MAX_AUDITED_CHARS = 20_000


class Change(NamedTuple):
    """A version that differs from the last one in the store."""

    subject: Subject
    files: Mapping[str, str]
    digest: str
    detail: dict[str, object]


def changes(db: Db, runtime: Runtime) -> list[Change]:
    """For a report, since comparing long files takes time."""
    found = []
    for subject, files in _contents(runtime).items():
        last, digest = latest(db, subject), version_of(files)
        if last is None or last["digest"] != digest:
            found.append(Change(subject, files, digest, _detail(subject, files_of(last), files) if last else {}))
    return found


def record(db: Db, found: list[Change], author: str | None = None, note: str = "") -> None:
    for subject, files, digest, detail in found:
        last = latest(db, subject)
        if last and last["digest"] == digest:
            continue  # Another node was quicker.
        number = last["number"] + 1 if last else 1
        db.run(
            "INSERT INTO config_versions (subject, number, at_ms, author, note, digest, files) "
            "VALUES (?, ?, ?, ?, ?, ?, ?)",
            *(subject, number, clock.now_ms(), author, note, digest, dumps(files)),
        )
        # The first is no change, and an audit row would keep a backup from being restored into this store.
        if last:
            described = detail | {"number": number, "note": note}
            audit.record_admin(db, author or ON_DISK, f"{subject}.reload", digest, described)


def latest(db: Db, subject: Subject) -> Row | None:
    return db.one("SELECT * FROM config_versions WHERE subject = ? ORDER BY number DESC LIMIT 1", subject)


def find(db: Db, subject: Subject, number: int) -> Row | None:
    return db.one("SELECT * FROM config_versions WHERE subject = ? AND number = ?", subject, number)


def listing(db: Db, subject: Subject, before: int, limit: int) -> list[Row]:
    """Newest first, and without their files."""
    sql = "SELECT number, at_ms, author, note, digest FROM config_versions WHERE subject = ? AND number < ?"
    return db.all(f"{sql} ORDER BY number DESC LIMIT ?", subject, before, limit)


def files_of(row: Row) -> dict[str, str]:
    return dict(loads(row["files"]))


def text_diff(before: Mapping[str, str], after: Mapping[str, str]) -> str:
    lines = []
    for name in sorted(before.keys() | after.keys()):
        if (old := before.get(name, "")) != (new := after.get(name, "")):
            hunks = list(difflib.unified_diff(old.splitlines(), new.splitlines(), lineterm="", n=2))[2:]
            lines += [f"diff {name}", *hunks]
    return "".join(f"{line}\n" for line in lines)


def _detail(subject: Subject, before: Mapping[str, str], after: Mapping[str, str]) -> dict[str, object]:
    if subject == "config":
        return {"sections": sorted({name for name, _ in before.items() ^ after.items()})}
    diff = text_diff(before, after)
    return {"diff": diff if len(diff) <= MAX_AUDITED_CHARS else f"{diff[:MAX_AUDITED_CHARS]}\n… and more\n"}


def _contents(runtime: Runtime) -> dict[Subject, Mapping[str, str]]:
    config = runtime.config
    budgets = (f"{name}: {{{budget.as_text()}}}\n" for name, budget in sorted(config.budgets.items()))
    # Without the defaults, a new release's new settings are no change.
    sections = config.model_dump(exclude={"budgets", *PER_NODE}, exclude_defaults=True)
    sections |= playbooks_and_skills(runtime)
    return {
        "policy": runtime.policy.files,
        "budgets": {"budgets": "".join(budgets)},
        "config": {name: fingerprint(section) for name, section in sections.items()},
    }

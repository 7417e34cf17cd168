"""Removes what tasks said and made, on request or by age. Their rows, the ledger and the chain stay."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from itertools import takewhile

import orjson

from broker.config.operations import RetentionConfig
from broker.events import TaskErased, TaskFollowed
from broker.journal import archives, events, index, search, tasks
from broker.journal.tasks import Erased
from broker.ledger import audit, stored_ids
from broker.ledger.rollups import DAY_MS
from broker.ledger.sessions import session_id
from broker.runtime import RuntimeRef
from broker.schemas.sessions import SessionView
from broker.sessions import conversations
from broker.store import Db, Store, marks
from broker.util import clock
from broker.workspaces.storage import Storage

log = logging.getLogger(__name__)

AT_ONCE = 100
AUDIT_AT_ONCE = 2000
INTERVAL_S = 60.0
# No call is in flight for this long, so none of these can still be settled.
ABANDONED_HOLD_MS = 30 * DAY_MS


async def erase(store: Store, storage: Storage, task_ids: Sequence[str], by: str) -> None:
    """For tasks that have ended. Each is marked last, so that an erasure that is cut short can be repeated."""
    for start in range(0, len(task_ids), AT_ONCE):
        some = task_ids[start : start + AT_ONCE]
        await _remove_files(storage, some)
        for task_id in some:
            store.write_behind(archives.let_go_if_any, task_id)
        # Before the purge, which also clears the write-ahead log.
        await archives.remove_loose(store)
        await store.write(_erase_on_request, some, by)
    await index.until_purged(store)


async def erase_session(store: Store, session: SessionView, by: str) -> None:
    await store.write(_erase_session, session, by)
    await store.empty_log()


async def erase_calls_of(store: Store, principal: str, by: str) -> bool:
    """All that a principal did outside tasks, in sessions or in none. Says whether there was any."""
    # No index leads to these rows, so the search is kept out of the writer's way.
    after = 0
    while found := await store.report(_decisions_outside_tasks, principal, after):
        await store.write(_blank_decisions, found)
        after = found[-1]
    await store.write(_erase_waiting_calls, principal, by)
    await store.empty_log()
    return after > 0


def select(db: Db, task_id: str | None, labels: Mapping[str, str]) -> dict[str, bool]:
    """The matching tasks with their children and follow-ups, which hold copies, each with whether it has ended."""
    if task_id:
        rows = list(filter(None, [tasks.find(db, task_id)]))
    else:
        rows = [row for found_id in search.with_labels(db, labels) if (row := tasks.find(db, found_id))]
    found: dict[str, bool] = {}
    while rows:
        row = rows.pop()
        if row["id"] not in found:
            found[row["id"]] = row["ended_ms"] is not None
            followers = events.of_kinds(db, row["id"], 0, TaskFollowed)
            rows += [*tasks.children(db, row["id"]), *filter(None, (tasks.find(db, f.task_id) for f in followers))]
    return dict(sorted(found.items()))


async def keep_pruning(store: Store, runtime_ref: RuntimeRef, storage: Storage) -> None:
    while True:
        try:
            await prune(store, storage, runtime_ref.current.config.retention)
        except Exception:
            log.exception("old records will be removed later")
        await asyncio.sleep(INTERVAL_S)


async def prune(store: Store, storage: Storage, retention: RetentionConfig) -> None:
    now = clock.now_ms()
    if storage.bucket:
        await store.report(storage.tidy)
    await store.write(_forget_abandoned_holds, now - ABANDONED_HOLD_MS)
    await store.write(lambda db: db.run("DELETE FROM kept_replies WHERE expires_ms <= ?", now))
    await store.write(conversations.forget_old)
    while await store.write(stored_ids.forget_old):
        pass
    if retention.payload_days:
        before_ms = now - int(retention.payload_days * DAY_MS)
        while due := await store.read(tasks.ended_before, before_ms, [Erased.NOTHING, Erased.WORKSPACE], AT_ONCE):
            await _remove_files(storage, due)
            await store.write(_erase_payloads, due, "retention")
        await store.write(_forget_session_approvals, before_ms, now)
        while await store.write(_blank_old_decisions, before_ms):
            pass
    await archives.remove_loose(store)
    if retention.workspace_days:
        while due := await store.read(
            tasks.ended_before, now - int(retention.workspace_days * DAY_MS), [Erased.NOTHING], AT_ONCE
        ):
            await _remove_files(storage, due)
            await store.write(tasks.mark_erased, due, Erased.WORKSPACE)
    await storage.catch_up(store)


async def _remove_files(storage: Storage, task_ids: Sequence[str]) -> None:
    for task_id in task_ids:
        await asyncio.to_thread(storage.remove, task_id)


def _erase_on_request(db: Db, task_ids: Sequence[str], by: str) -> None:
    _erase_payloads(db, task_ids, by)
    index.ask_for_purge(db)
    db.run(f"UPDATE audit SET facts = '{{}}' WHERE task_id <> '' AND task_id IN ({marks(task_ids)})", *task_ids)
    db.run(f"DELETE FROM memories WHERE task_id IN ({marks(task_ids)})", *task_ids)
    audit.record_admin(db, by, "tasks.erase", "tasks", {"tasks": task_ids})


def _erase_payloads(db: Db, task_ids: Sequence[str], by: str) -> None:
    for task_id in task_ids:
        db.run("DELETE FROM approvals WHERE task_id = ?", task_id)
        db.run("UPDATE executor_failures SET error = '' WHERE task_id = ?", task_id)
        tasks.forget_payloads(db, task_id, TaskErased(by))
    naming = " OR ".join(["data LIKE ?"] * len(task_ids))
    db.run(f"DELETE FROM outbox WHERE {naming}", *(f'%"{task_id}"%' for task_id in task_ids))
    tasks.mark_erased(db, task_ids, Erased.ALL)
    index.forget(db, task_ids)


def _erase_session(db: Db, session: SessionView, by: str) -> None:
    its, values = "session = ? AND principal = ? AND team = ?", (session.name, session.principal, session.team or "")
    db.run(f"UPDATE audit SET facts = '{{}}' WHERE session <> '' AND {its}", *values)
    db.run(f"DELETE FROM approvals WHERE task_id = '' AND {its}", *values)
    db.run("DELETE FROM kept_replies WHERE owner = ?", session.id)
    audit.record_admin(db, by, "sessions.erase", session.id, {})


def _decisions_outside_tasks(db: Db, principal: str, after: int) -> list[int]:
    sql = "SELECT seq FROM audit WHERE seq > ? AND principal = ? AND task_id = '' AND facts <> '{}' ORDER BY seq"
    return [row["seq"] for row in db.all(f"{sql} LIMIT {AUDIT_AT_ONCE}", after, principal)]


def _blank_decisions(db: Db, seqs: Sequence[int]) -> None:
    db.run(f"UPDATE audit SET facts = '{{}}' WHERE seq IN ({marks(seqs)})", *seqs)


def _erase_waiting_calls(db: Db, principal: str, by: str) -> None:
    theirs = "FROM approvals WHERE task_id = '' AND principal = ?"
    for row in db.all(f"SELECT DISTINCT team, session {theirs}", principal):
        db.run("DELETE FROM kept_replies WHERE owner = ?", session_id(principal, row["team"], row["session"]))
    db.run(f"DELETE {theirs}", principal)
    audit.record_admin(db, by, "calls.erase", principal, {})


def _forget_session_approvals(db: Db, before_ms: int, now_ms: int) -> None:
    db.run("DELETE FROM approvals WHERE task_id = '' AND created_ms < ? AND expires_ms <= ?", before_ms, now_ms)


def _blank_old_decisions(db: Db, before_ms: int) -> bool:
    """Goes by the row's own age, which also covers calls and refusals that have no task. Says if it did any."""
    sql = f"SELECT seq, at_ms FROM audit WHERE seq > (SELECT seq FROM audit_blanked) ORDER BY seq LIMIT {AUDIT_AT_ONCE}"
    old = [row["seq"] for row in takewhile(lambda row: row["at_ms"] < before_ms, db.all(sql))]
    if old:
        db.run("UPDATE audit SET facts = '{}' WHERE seq BETWEEN ? AND ?", old[0], old[-1])
        db.run("UPDATE audit_blanked SET seq = ?", old[-1])
    return bool(old)


def _forget_abandoned_holds(db: Db, before_ms: int) -> None:
    oldest = db.all(f"SELECT id, fallback FROM abandoned_holds ORDER BY id LIMIT {AUDIT_AT_ONCE}")
    old = [(row["id"],) for row in oldest if orjson.loads(row["fallback"])["at_ms"] < before_ms]
    db.many("DELETE FROM abandoned_holds WHERE id = ?", old)

"""The real ledger against a plain model of it, over a seeded run of everything that can happen to money."""

import json
import random
from collections import Counter
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from broker.config.limits import BudgetConfig
from broker.ledger import balances, holds, reports, top_ups, verify
from broker.ledger.budgets import Budgets
from broker.ledger.holds import Crowded, Hold, OutOfMoney
from broker.ledger.rows import LedgerRow
from broker.store import Where
from broker.store.migrations import migrate
from broker.store.sqlite import SqliteWriter
from broker.util import clock
from broker.util.jsontext import dumps

CENT, HOUR = 10**7, 3_600_000
BUDGETS = {
    "berlin": {"for": "team:a", "limit_usd": 1, "per": "day", "timezone": "Europe/Berlin"},
    "people": {"for": "*", "limit_usd": 3, "per": "week", "each": "principal", "timezone": "America/New_York"},
    "company": {"for": "*", "limit_usd": 15, "per": "month", "timezone": "Asia/Kolkata"},
    "project": {"for": "label:project=x", "limit_usd": 8, "per": "total"},
}
TEAMS = {"ann": "a", "bob": "a", "cy": "b"}
ZONES = ("UTC", "Europe/Berlin", "America/Los_Angeles", "Asia/Kathmandu", "Pacific/Kiritimati", "Australia/Lord_Howe")


def local(at_ms, zone):
    return datetime.fromtimestamp(at_ms / 1000, ZoneInfo(zone))


def pot(name, row):
    """Which window and share of a budget a row falls in, worked out without the ledger's code."""
    budget = BUDGETS[name]
    if budget["for"] not in ("*", f"team:{row.team}", "label:project=x" if '"project":"x"' in row.labels else ""):
        return None
    pattern = {"day": "%F", "week": "%G-%V", "month": "%Y-%m", "total": ""}[budget["per"]]
    return name, local(row.at_ms, budget.get("timezone", "UTC")).strftime(pattern), "each" in budget and row.principal


def place(db, hold):
    cap = holds.fit(holds.rooms_for(db, hold), hold, patient=True)
    holds.insert(db, hold, cap)
    return cap


class Simulation:
    def __init__(self, path, seed, start):
        self.path, self.chance, self.now = path, random.Random(seed), clock.to_ms(start)
        self.db = SqliteWriter(path, "synchronous = OFF")
        migrate(self.db)
        self.charged, self.open, self.lost, self.topped_up, self.seen = [], {}, {}, Counter(), Counter()

    def write(self, unit, *args, commit=True, **options):
        self.db.run("BEGIN")
        [(value, error)] = self.db.apply([lambda db: unit(db, *args, **options)]).outcomes
        self.db.run("COMMIT" if commit else "ROLLBACK")
        return error or value

    def row(self, principal, labels):
        team = TEAMS[principal]
        payers = dumps({principal: [principal, f"team:{team}"]})
        return LedgerRow(self.now, "model", "estimated", principal, team, dumps(labels), payers=payers)

    def room(self, name, row):
        key = pot(name, row)
        spent, held = (sum(r.cost for r in rows if pot(name, r) == key) for rows in (self.charged, self.open.values()))
        return BUDGETS[name]["limit_usd"] * 100 * CENT + self.topped_up[key] - spent, held

    def accounts(self, row):
        return self.budgets.covering(row.principal, [f"team:{row.team}"], json.loads(row.labels), row.at_ms)

    def reload(self):
        names = [name for name in BUDGETS if self.chance.random() < 0.8]
        self.budgets = Budgets({name: BudgetConfig(**BUDGETS[name]) for name in names})
        self.write(balances.open_all, self.budgets)

    def hold(self):
        labels = self.chance.choice([{}, {"project": "x"}, {"project": "y"}, {"env": "ci", "project": "x"}])
        row, id = self.row(self.chance.choice(list(TEAMS)), labels), f"hold{self.chance.getrandbits(60)}"
        fixed, cap = self.chance.randrange(5) * CENT, self.chance.randrange(5, 60)
        hold = Hold(id, self.accounts(row), row, self.now + 20 * HOUR, fixed, CENT * 10**6, cap, least_cap=5)
        rooms = [self.room(name, row) for name in self.budgets.configs if pot(name, row)]
        expected = min([cap, *((unspent - fixed) // CENT for unspent, _ in rooms)])
        got = self.write(place, hold)
        if expected < 5:
            assert isinstance(got, OutOfMoney)
        elif any(fixed + expected * CENT > unspent - held for unspent, held in rooms):
            assert isinstance(got, Crowded)
        else:
            assert got == expected
            self.open[id] = row._replace(cost=fixed + got * CENT)
        self.seen[type(got).__name__ if got not in range(cap) else "lowered"] += 1

    def settle(self):
        if self.open:
            id = self.chance.choice(list(self.open))
            held = self.open.pop(id)
            cost = int(held.cost * self.chance.choice([0.1, 0.5, 1, 1.2]))
            row = self.chance.choice([None, held, *[held._replace(basis="metered", cost=cost)] * 3])
            self.write(holds.settle, id, row, commit=False)
            for _ in range(2):
                self.write(holds.settle, id, row)
            self.charged += [row] if row else []

    def settle_late(self):
        if self.lost:
            id, estimate = self.lost.popitem()
            row = self.chance.choice([None, estimate._replace(basis="metered", cost=estimate.cost // 3)])
            for _ in range(2):
                self.write(holds.settle, id, row)
            self.charged.remove(estimate)
            self.charged += [row] if row else []
            self.seen["late"] += 1

    def abandon(self, by_ms):
        self.write(holds.abandon, expired_by_ms=by_ms)
        for id in [id for id, row in self.open.items() if row.at_ms + 20 * HOUR <= by_ms]:
            self.charged.append(self.open.pop(id))
            self.lost[id] = self.charged[-1]

    def crash(self):
        self.db.close()
        self.db = SqliteWriter(self.path, "synchronous = OFF")
        self.abandon(2**60)

    def wait(self):
        self.now += self.chance.choice([1, HOUR // 4, HOUR, 5 * HOUR, self.chance.randrange(12 * HOUR)])
        self.abandon(self.now)

    def top_up(self):
        row = self.row("ann", {"project": "x"})
        for account in self.accounts(row)[: self.chance.randrange(4)]:
            self.write(top_ups.book, account, 20 * CENT, "admin", "")
            self.topped_up[pot(account.budget, row)] += 20 * CENT

    def check_budgets(self):
        for principal in TEAMS:
            row = self.row(principal, {"project": "x"})
            for room in holds.rooms(self.db, self.accounts(row)):
                assert (room.unspent, room.held) == self.room(room.account.budget, row)

    def check_report(self):
        chance, zone = self.chance, self.chance.choice(ZONES)
        by = chance.sample(["team", "principal", "basis", "day", "month", "label:project"], chance.randrange(4))
        labels = chance.choice([{}, {}, {"project": "x"}, {"project": ""}, {"env": "", "project": "x"}])
        team = chance.choice([None, "a"])
        start, end = sorted(self.now + chance.randrange(-600 * HOUR, 100 * HOUR) for _ in range(2))
        expected = Counter()
        for row in self.charged:
            has, at = json.loads(row.labels), local(row.at_ms, zone)
            values = row._asdict() | {
                "day": f"{at:%F}",
                "month": f"{at:%Y-%m}",
                "label:project": has.get("project", ""),
            }
            picked = team in (None, row.team) and all(has.get(key, "") == value for key, value in labels.items())
            if picked and start <= row.at_ms < end:
                expected[tuple(values[name] for name in by)] += row.cost
        selection = reports.Selection(Where().add("team = ?", team), labels, start, end)
        found = reports.spend(self.db, selection, by, ZoneInfo(zone))
        assert {key: figures[0] for key, figures in found.items() if figures[0]} == expected


# Each run crosses a month's end and changes of the clocks.
@pytest.mark.parametrize(("seed", "start"), [(1, "2027-03-12"), (2, "2027-03-25"), (3, "2027-10-24")])
def test_the_ledger_agrees_with_a_plain_model_at_every_step(tmp_path, monkeypatch, seed, start):
    run = Simulation(tmp_path / "books.db", seed, datetime.fromisoformat(start).replace(tzinfo=UTC))
    monkeypatch.setattr(clock, "now_ms", lambda: run.now)
    run.reload()
    steps = {run.hold: 36, run.settle: 24, run.wait: 30, run.settle_late: 4, run.top_up: 3, run.crash: 2, run.reload: 2}
    for step in run.chance.choices(list(steps), list(steps.values()), k=800):
        step()
        run.check_budgets()
        run.check_report()
    assert run.seen.keys() == {"int", "lowered", "Crowded", "OutOfMoney", "late"}
    assert f"{local(run.now, 'UTC'):%Y-%m}" > start[:7]
    assert verify.verify(run.db).ok

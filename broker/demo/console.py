"""Readies the demo's broker for a visitor to its console."""

import json

from broker.config.load import load_config
from broker.demo import company, history
from broker.identity import Caller, sign_ins
from broker.ledger import reports
from broker.ledger.rollups import month_of
from broker.store import write_once
from broker.testing import LocalBroker
from broker.util import clock
from broker.util.money import NANO


def prepare(broker: LocalBroker, is_real: bool) -> str:
    """Adds the sample history, and returns a link that signs in once."""
    broker.stop()
    config, now = load_config(broker.config_path), clock.now_ms()
    write_once(config, history.write)
    start_ms, end_ms = month_of(now)
    spent = write_once(config, reports.spend, reports.Selection(start_ms=start_ms), ["team"])
    by_team = {team: figures[0] / NANO for (team,), figures in spent.items()}
    budgets = company.budgets(by_team, (now - start_ms) / (end_ms - start_ms), is_real)
    broker.config_path.write_text(json.dumps(json.loads(broker.config_path.read_text()) | {"budgets": budgets}))
    broker.start()
    code = write_once(config, sign_ins.create, Caller(company.GUEST), is_link=True)
    return f"{broker.url}/sign-in/link?code={code}&next=/spend"

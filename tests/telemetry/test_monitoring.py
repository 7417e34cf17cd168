"""The alert rules and the dashboard, against promtool, a real Prometheus and the ledger."""

import json
import re
import shutil
import subprocess
import threading
from contextlib import contextmanager

import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families
from ruamel.yaml import YAML

from broker.testing import fails, says
from tests.support import ROOT, ended, events_of, eventually, ledger, need, need_sandbox, submit, total
from tests.support.agents import shell_agent
from tests.support.servers import free_ports

ALERTS = ROOT / "deploy/prometheus/alerts.yml"
RULES = YAML(typ="safe").load(ALERTS)["groups"][0]["rules"]
PANELS = json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]

# Two hours of a healthy broker, a value a minute, and what makes each alert fire when it is added.
HEALTHY = {
    'up{job="broker"}': "1x120",
    'broker_ledger_endings{window="15m",executor="loop",stop_reason="done",outcome="verified"}': "75x120",
    'broker_ledger_endings{window="1h",executor="loop",stop_reason="done",outcome="verified"}': "300x120",
    'broker_model_calls_total{model="fast",result="metered"}': "0+10x120",
    'broker_ledger_spend_usd{window="1h",team="a",basis="metered"}': "30x120",
    'broker_ledger_spend_usd{window="24h",team="a",basis="metered"}': "700x120",
    'broker_queue_age_seconds{executor="loop"}': "5x120",
    "broker_reload_failing": "0x120",
}
TROUBLE = {
    "BrokerDown": {'up{job="broker"}': "0x120"},
    "BrokerReloadFailing": {"broker_reload_failing": "1x120"},
    "BrokerExecutorFailing": {'broker_ledger_endings{window="15m",executor="loop",stop_reason="error"}': "75x120"},
    "BrokerWorkRejected": {'broker_ledger_endings{window="1h",executor="loop",outcome="rejected"}': "540x120"},
    "BrokerModelCallsFailing": {'broker_model_calls_total{model="fast",result="released"}': "0+9x120"},
    "BrokerSpendEstimated": {'broker_ledger_spend_usd{window="1h",team="a",basis="estimated"}': "3x120"},
    "BrokerSpendSpike": {'broker_ledger_spend_usd{window="1h",team="a",basis="metered"}': "30x80 300x40"},
    "BrokerQueueStuck": {'broker_queue_age_seconds{executor="loop"}': "0+60x120"},
    "BrokerNotificationsLost": {'broker_notifications_total{result="given_up"}': "_x100 1x20"},
}


def promtool(*arguments):
    need(None if shutil.which("promtool") else "promtool is missing. It comes with Prometheus.")
    done = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_each_alert_fires_in_its_own_trouble_and_in_no_other(tmp_path):
    def case(name, series):
        firing = [{"labels": f'{{alertname="{name}"}}', "value": 1}] if name else []
        query = 'count by (alertname) (ALERTS{alertstate="firing"})'
        return {
            "interval": "1m",
            "input_series": [{"series": key, "values": values} for key, values in (HEALTHY | series).items()],
            "promql_expr_test": [{"expr": query, "eval_time": "2h", "exp_samples": firing}],
        }

    assert set(TROUBLE) == {rule["alert"] for rule in RULES}
    cases = [case(None, {}), *(case(name, series) for name, series in TROUBLE.items())]
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": cases}))
    promtool("test", "rules", tmp_path / "test.yml")


def test_the_scrape_config_and_the_dashboards_queries_are_valid(tmp_path):
    promtool("check", "config", "--syntax-only", ALERTS.with_name("prometheus.yml"))
    rules = [{"record": f"panel{n}", "expr": re.sub(r"\$__\w+", "5m", query)} for n, query in enumerate(QUERIES)]
    (tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    promtool("check", "rules", ALERTS, tmp_path / "rules.yml")


def test_only_real_metrics_are_used_and_each_is_documented(broker):
    endings = {"counter": "_total", "histogram": "_bucket", "gauge": ""}
    scraped = text_string_to_metric_families(broker.client("admin").get("/metrics").text)
    families = [family for family in scraped if re.fullmatch(r"broker_\w+(?<!_created)", family.name)]
    used = re.findall(r"broker_\w+", " ".join([*QUERIES, *(rule["expr"] for rule in RULES)]))
    assert set(used) <= {family.name + endings[family.type] for family in families}
    page = (ROOT / "docs/monitoring.md").read_text()
    assert [name for name in (*(family.name for family in families), *TROUBLE) if f"`{name}" not in page] == []


@contextmanager
def prometheus(broker, folder):
    """A real one, on the shipped config. It scrapes the broker as two nodes, and more often."""
    need(None if shutil.which("prometheus") else "Prometheus is missing.")
    config = YAML(typ="safe").load(ALERTS.with_name("prometheus.yml"))
    [job] = config["scrape_configs"]
    assert job["scrape_interval"] == "15s"
    nodes = [{"targets": [f"127.0.0.1:{broker.port}"], "labels": {"instance": name}} for name in "ab"]
    job |= {"scrape_interval": "250ms", "static_configs": nodes}
    (folder / "broker.key").write_text(broker.key("admin"))
    (folder / "prometheus.yml").write_text(json.dumps(config | {"rule_files": [str(ALERTS)]}))
    [port] = free_ports(1)

    def query(expression):
        try:
            asked = {"query": expression.replace("$__rate_interval", "1m")}
            found = httpx2.get(f"http://127.0.0.1:{port}/api/v1/query", params=asked, trust_env=False).json()
        except (httpx2.TransportError, ValueError):
            return {}
        return {"/".join(row["metric"].values()): float(row["value"][1]) for row in found["data"]["result"]}

    command = ["prometheus", "--config.file=prometheus.yml", f"--web.listen-address=127.0.0.1:{port}"]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) as process:
        try:
            yield query
        finally:
            process.kill()


def test_the_dashboard_and_the_alerts_agree_with_the_ledger_on_a_real_prometheus(start, provider, tmp_path):
    hang = threading.Event()
    provider.script = lambda asked: (
        fails(400) if "fail" in asked.prompt else says("ok", wait_for=hang if "hang" in asked.prompt else None)
    )
    executors = {"loop": {"adapter": "loop", "model": "fast", "cost_usd": "0.70", "max_running": 1}}
    broker = start(executors=executors, own_process=True)
    panels = {panel["title"]: panel["targets"][0]["expr"] for panel in PANELS}
    alerts = {rule["alert"]: rule["expr"] for rule in RULES}
    # Some of the spend comes before Prometheus, and before a restart.
    submit(broker)
    broker.kill()
    broker.start()
    with prometheus(broker, tmp_path) as query:
        eventually(lambda: query("sum(up)") == {"": 2})
        assert query(alerts["BrokerSpendSpike"]) == {}
        for text in ["fail"] * 3 + ["fine"] * 39:
            submit(broker, text)
        spent = pytest.approx(float(total(ledger(broker))))
        assert spent.expected > 30
        eventually(lambda: query(panels["Spend today (UTC)"]) == {"": spent})
        assert query(panels["Attempts that succeeded today"]) == {"": pytest.approx(40 / 43)}
        assert (
            query(panels["Spend in the last hour, by team"]) == query(alerts["BrokerSpendSpike"]) == {"support": spent}
        )
        eventually(lambda: query(panels["Attempts a minute, by how they ended"])["error"] > 0)
        for _ in range(3):
            submit(broker, "hang", wait=0)
        eventually(lambda: query(panels["Tasks queued"]) == {"loop": 2})
        assert query(panels["Longest time in the queue"])["loop"] > 0
        assert [title for title, expression in panels.items() if not query(expression)] == []
        hang.set()


def test_attempts_that_a_restart_ends_before_the_first_scrape_raise_the_alert(start, tmp_path):
    need_sandbox()
    broker = start(executors={"sh": shell_agent("sleep 600")}, own_process=True)
    running = [submit(broker, wait=0) for _ in range(10)]
    eventually(lambda: all("attempt.started" in str(events_of(broker, task)) for task in running))
    broker.kill()
    broker.start()
    assert {ended(broker, task)["stop_reason"] for task in running} == {"interrupted"}
    [alert] = [rule["expr"] for rule in RULES if rule["alert"] == "BrokerExecutorFailing"]
    with prometheus(broker, tmp_path) as query:
        eventually(lambda: query(alert) == {"sh": 1})

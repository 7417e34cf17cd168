"""The alert rules and the dashboard, against promtool and the metrics that the broker really has."""

import json
import re
import shutil
import subprocess

from ruamel.yaml import YAML

from broker.telemetry.metrics import REGISTRY
from tests.support import ROOT, need

ALERTS = ROOT / "deploy/prometheus/alerts.yml"
RULES = YAML(typ="safe").load(ALERTS)["groups"][0]["rules"]
PANELS = json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]

# Two hours of a healthy broker, a value a minute, and what makes each alert fire when it is added.
HEALTHY = {
    'up{job="broker"}': "1x120",
    'broker_attempts_total{executor="loop",stop_reason="done",outcome="verified"}': "0+5x120",
    'broker_model_calls_total{model="fast",result="metered"}': "0+10x120",
    'broker_spend_usd_total{team="a",basis="metered"}': "0+0.1x120",
    "broker_reload_failing": "0x120",
}
TROUBLE = {
    "BrokerDown": {'up{job="broker"}': "0x120"},
    "BrokerReloadFailing": {"broker_reload_failing": "1x120"},
    "BrokerExecutorFailing": {'broker_attempts_total{executor="loop",stop_reason="error"}': "0+5x120"},
    "BrokerWorkRejected": {'broker_attempts_total{executor="loop",outcome="rejected"}': "0+9x120"},
    "BrokerModelCallsFailing": {'broker_model_calls_total{model="fast",result="released"}': "0+9x120"},
    "BrokerSpendEstimated": {'broker_spend_usd_total{team="a",basis="estimated"}': "0+0.1x120"},
    "BrokerSpendSpike": {'broker_spend_usd_total{team="a",basis="metered"}': "0+0.1x80 9+9x40"},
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


def test_only_real_metrics_are_used_and_each_is_documented():
    endings = {"counter": "_total", "histogram": "_bucket", "gauge": ""}
    families = [family for family in REGISTRY.collect() if family.name.startswith("broker_")]
    used = re.findall(r"broker_\w+", " ".join([*QUERIES, *(rule["expr"] for rule in RULES)]))
    assert set(used) <= {family.name + endings[family.type] for family in families}
    page = (ROOT / "docs/monitoring.md").read_text()
    assert [name for name in (*(family.name for family in families), *TROUBLE) if f"`{name}" not in page] == []

import json
import threading
from decimal import Decimal

import httpx2

from broker.testing import calls, says
from tests.support import assert_nothing_held, events_of, eventually, items, ledger, refresh, submit, total


def streamed(broker, task, **headers):
    headers = {"Accept": "text/event-stream", **headers}
    with broker.client("app").stream("GET", f"/v1/tasks/{task['id']}/events", headers=headers) as reply:
        yield from (json.loads(line[5:]) for line in reply.iter_lines() if line.startswith("data:"))


def test_events_stream_live_and_resume_from_an_id(broker, provider):
    release = threading.Event()
    provider.script = [calls("search_files", {}), says("ok", wait_for=release)]
    task = submit(broker, wait=0)
    seen = []
    for event in streamed(broker, task):
        seen.append(event)
        if event["type"] == "tool.finished":
            release.set()
    assert seen == events_of(broker, task)
    assert [event["seq"] for event in seen] == list(range(1, len(seen) + 1))
    assert (seen[0]["type"], seen[-1]["type"]) == ("task.submitted", "task.ended")
    assert list(streamed(broker, task, **{"Last-Event-ID": "5"})) == seen[5:]
    assert items(broker.client("app"), f"/v1/tasks/{task['id']}/events", limit=2) == seen


def test_cancelling_stops_a_call_and_charges_an_estimate(broker, provider):
    provider.script = [says("never", wait_for=threading.Event())]
    task = submit(broker, wait=0)
    eventually(lambda: provider.served)
    cancelled = broker.client("app").post(f"/v1/tasks/{task['id']}/cancel").json()
    assert (cancelled["status"], cancelled["stop_reason"]) == ("cancelled", "cancelled")
    assert [(row["type"], row["basis"]) for row in ledger(broker)] == [("model", "estimated"), ("outcome", "metered")]
    assert Decimal(cancelled["cost_usd"]) > 0
    assert broker.client("app").post(f"/v1/tasks/{task['id']}/cancel").json() == cancelled
    assert_nothing_held(broker)


def test_a_queued_task_can_be_cancelled(start, provider):
    provider.script = [says("never", wait_for=threading.Event())]
    broker = start(max_running_tasks=1)
    submit(broker, wait=0)
    queued = submit(broker, wait=0)
    assert queued["status"] == "queued"
    assert broker.client("app").post(f"/v1/tasks/{queued['id']}/cancel").json()["status"] == "cancelled"


def test_a_message_reaches_the_model_at_its_next_step(broker, provider):
    release = threading.Event()
    provider.script = [calls("search_files", {}, wait_for=release), says("ok")]
    task = submit(broker, wait=0)
    eventually(lambda: provider.served)
    broker.client("app").post(f"/v1/tasks/{task['id']}/messages", json={"text": "In French."})
    release.set()
    assert refresh(broker, task)["status"] == "succeeded"
    assert provider.asked[1].prompt.count("In French.") == 1
    assert broker.client("app").post(f"/v1/tasks/{task['id']}/messages", json={"text": "x"}).status_code == 409


def test_anothers_task_is_not_found(broker):
    task, other = submit(broker, files={"a.txt": "x"}), broker.client("other")
    for path in ("", "/events", "/files", "/files/a.txt"):
        assert other.get(f"/v1/tasks/{task['id']}{path}").status_code == 404
        assert broker.client("admin").get(f"/v1/tasks/{task['id']}{path}").status_code == 200
    assert other.get(f"/v1/tasks/{task['id']}/events", headers={"Accept": "text/event-stream"}).status_code == 404
    assert other.post(f"/v1/tasks/{task['id']}/cancel").status_code == 404
    assert items(other, "/v1/tasks") == items(other, "/v1/ledger") == items(other, "/v1/spend") == []
    assert broker.client("finance").get(f"/v1/tasks/{task['id']}").status_code == 404


def test_lists_page_without_gaps_and_spend_equals_the_ledger(broker):
    ids = [submit(broker, by=by)["id"] for by in ("app", "other", "app", "app", "other")]
    assert [task["id"] for task in items(broker.client("admin"), "/v1/tasks", limit=2)] == ids[::-1]
    finance = broker.client("finance")
    spend = items(finance, "/v1/spend", by="team,principal")
    assert [(row["team"], row["principal"], row["cost_usd"]) for row in spend] == [
        ("support", "app", "0.0006"),
        ("support", "other", "0.0004"),
    ]
    assert total(spend) == total(items(finance, "/v1/ledger", limit=3))
    assert items(finance, "/v1/spend", to="2020-01-01") == []
    assert finance.get("/v1/spend?by=team;drop").status_code == 422


def test_files_are_only_ever_attachments(broker):
    task = submit(broker, files={'a/"é".html': "<script>", "b.txt": ""})
    base = f"/v1/tasks/{task['id']}/files"
    assert [file["path"] for file in items(broker.client("app"), base, limit=1)] == ["b.txt", 'a/"é".html']
    reply = broker.client("app").get(f'{base}/a/"é".html')
    assert (reply.text, reply.headers["content-type"]) == ("<script>", "application/octet-stream")
    assert reply.headers["content-disposition"] == "attachment; filename*=UTF-8''%22%C3%A9%22.html"
    assert broker.client("app").get(f"{base}/..%2F..%2Fbroker.db").status_code == 404


def test_openapi_describes_the_routes_and_resolves(broker):
    spec = httpx2.get(f"{broker.url}/openapi.json")
    assert {"/v1/tasks", "/v1/tasks/{id}/events", "/v1/ledger", "/v1/spend"} <= spec.json()["paths"].keys()
    references = {part.partition('"')[0] for part in spec.text.split('"$ref":"#/components/schemas/')[1:]}
    assert {"TaskRequest", "Problem"} <= references <= spec.json()["components"]["schemas"].keys()


def test_metrics_need_permission(broker):
    submit(broker)
    assert broker.client("app").get("/metrics").status_code == 403
    assert 'broker_model_calls_total{model="fast",result="metered"}' in broker.client("admin").get("/metrics").text


def test_an_unknown_route_is_a_problem_too(broker):
    assert broker.client("app").get("/v1/task").json()["code"] == "no_such_route"
    assert httpx2.get(f"{broker.url}/readyz").status_code == 200


def test_a_body_saved_with_a_byte_order_mark_reads_the_same(broker):
    reply = broker.client("app").post("/v1/tasks?wait=60", content='{"input": "é"}'.encode("utf-8-sig"))
    assert reply.json()["title"] == "é"


def test_a_refusal_names_the_allow_rule_whose_condition_does_not_hold(start):
    broker = start("p, intern, submit, kind/*, allow, task.max_cost_usd <= 2")
    reply = broker.client("intern").post("/v1/tasks", json={"input": "x", "limits": {"max_cost_usd": 3}})
    assert (reply.status_code, reply.json()["rule"]) == (403, None)
    assert "task.max_cost_usd <= 2" in reply.json()["detail"]

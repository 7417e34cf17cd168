import threading

from broker.testing import calls, says
from tests.sessions.test_hooks import hook
from tests.sessions.test_replies import post
from tests.support import ended, eventually, file_of, items, need_sandbox, refresh, submit
from tests.support.agents import shell_agent

SALES = "p, team:sales, call, model/*, allow\ng, seller, team:sales\n"


def pause(broker, subject="*", end=False, **more):
    return broker.client("admin").post("/v1/pauses" + "/end" * end, json={"for": subject, **more})


def statuses(broker):
    body = {"model": "fast", "messages": [{"role": "user", "content": "Hi"}]}
    callers = ("app", "other", "seller")
    return [broker.client(by).post("/llm/v1/chat/completions", json=body).status_code for by in callers]


def test_it_stops_a_person_a_team_or_everyone_and_outlasts_a_restart(start):
    broker = start(SALES)
    for subject, expected in ("app", [402, 200, 200]), ("Team:support", [402, 402, 200]), ("*", [402] * 3):
        assert pause(broker, subject).is_success
        assert statuses(broker) == expected
        assert pause(broker, subject, end=True).json()["items"] == []
    assert statuses(broker) == [200] * 3

    pause(broker, "app", reason="A leaked key")
    broker.stop()
    broker.start()
    assert "A leaked key" in post(broker).json()["error"]["message"]
    assert "A leaked key" in hook(broker, "Bash", {"command": "ls"})
    assert len(items(broker.client("admin"), "/v1/audit", action="pause")) == 4


def test_a_name_that_would_stop_nobody_is_refused(broker):
    assert "'team:support'" in pause(broker, "support").json()["detail"]
    pause(broker, "app")
    assert "These are: app." in pause(broker, end=True).json()["detail"]


def test_tasks_wait_and_go_on_afterwards(broker, provider):
    release = threading.Event()
    provider.script = [calls("write_file", {"path": "a.txt", "content": "a"}, wait_for=release), says("Done.")]
    running = submit(broker, wait=0)
    eventually(lambda: provider.asked)
    pause(broker, "team:support")
    pause(broker)
    release.set()
    tasks = [refresh(broker, running), submit(broker)]
    assert [task["waiting_for"] for task in tasks] == ["pause"] * 2
    assert len(provider.asked) == 1 and file_of(broker, running, "a.txt") is None

    pause(broker, end=True)
    assert refresh(broker, running)["waiting_for"] == "pause"
    pause(broker, "team:support", end=True)
    assert [ended(broker, task)["output"] for task in tasks] == ["Done."] * 2
    assert len(provider.asked) == 4 and file_of(broker, running, "a.txt") == "a"


def test_an_agent_that_cannot_resume_is_kept_alive(start, provider):
    release = threading.Event()
    provider.script = [says("Hi.", wait_for=release)]
    need_sandbox()
    body = '{"model": "fast", "messages": [{"role": "user", "content": "Hi"}]}'
    call = f"curl -sf $OPENAI_BASE_URL/chat/completions -H \"Authorization: Bearer $BROKER_TOKEN\" -d '{body}'"
    broker = start(executors={"agent": shell_agent(f"echo >> starts; {call} && echo > first && {call}", model="fast")})
    task = submit(broker, wait=0)
    eventually(lambda: provider.asked)
    pause(broker)
    release.set()
    eventually(lambda: file_of(broker, task, "first"))
    assert refresh(broker, task, wait=1)["status"] == "running" and len(provider.asked) == 1
    pause(broker, end=True)
    assert ended(broker, task)["status"] == "succeeded" and file_of(broker, task, "starts") == "\n"


def test_every_node_obeys(start, backend):
    shared = backend("cluster")
    first, second = start(SALES, **shared), start(SALES, **shared)
    pause(first, "team:support")
    eventually(lambda: statuses(second) == [402, 402, 200])
    pause(second, "team:support", end=True)
    eventually(lambda: statuses(first) == [200] * 3)

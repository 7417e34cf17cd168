import base64

import httpx2
import pytest
from a2a import types
from a2a.utils import errors
from google.protobuf.json_format import ParseDict

from broker.testing import calls, says
from tests.api.clients import a2a_client, a2a_message, a2a_send
from tests.support import events_of, file_of, submit

CANCELED = types.TaskState.TASK_STATE_CANCELED


def state(holder):
    return holder["status"]["state"].removeprefix("TASK_STATE_")


def test_the_card_shows_playbooks_only_to_those_who_may_use_them(broker):
    def skills(client):
        return [skill["id"] for skill in client.get(f"{broker.url}/.well-known/agent-card.json").json()["skills"]]

    assert skills(broker.client("app")) == ["general", "order"]
    assert skills(httpx2) == skills(broker.client("finance")) == ["general"]


async def test_a_context_is_a_conversation_and_a_repeated_message_runs_once(broker, provider):
    async with a2a_client(broker, streaming=False) as client:
        [first] = await a2a_send(client, "Colour?")
        assert (state(first["task"]), first["task"]["artifacts"][0]["parts"]) == ("COMPLETED", [{"text": "It is red."}])
        context = first["task"]["contextId"]
        for _ in range(2):
            [second] = await a2a_send(client, "Sure?", contextId=context, messageId="same")
        assert len(provider.served) == 2
        assert "Colour?" in provider.served[-1].asked.prompt
        await a2a_send(client, "Elsewhere.")

        assert (await client.get_task(types.GetTaskRequest(id=second["task"]["id"]))).context_id == context
        page = await client.list_tasks(types.ListTasksRequest(context_id=context, page_size=1))
        rest = await client.list_tasks(types.ListTasksRequest(context_id=context, page_token=page.next_page_token))
        assert [task.id for task in (*page.tasks, *rest.tasks)] == [second["task"]["id"], first["task"]["id"]]
        assert (page.total_size, rest.next_page_token) == (2, "")
        assert not (await client.list_tasks(types.ListTasksRequest(status="TASK_STATE_FAILED"))).tasks


async def test_a_stream_leaves_the_artifact_as_the_answer(broker):
    async with a2a_client(broker) as client:
        events = await a2a_send(client, "Write it.")
    drafts = [""]
    for update in (event["artifactUpdate"] for event in events if "artifactUpdate" in event):
        drafts.append(drafts[-1] * update.get("append", False) + update["artifact"]["parts"][0]["text"])
    assert (drafts[-1], "Let me think. " in drafts) == ("It is red.", True)
    assert state(events[-1]["statusUpdate"]) == "COMPLETED"


async def test_a_question_is_input_required_and_an_approval_has_a_link(broker):
    async with a2a_client(broker) as client:
        asking = (await a2a_send(client, "Ask me."))[-1]["statusUpdate"]
        assert (state(asking), asking["status"]["message"]["parts"]) == ("INPUT_REQUIRED", [{"text": "Colour?"}])
        *_, answer, _ = await a2a_send(client, "blue", taskId=asking["taskId"])
        assert answer["artifactUpdate"]["artifact"]["parts"] == [{"text": "Painted blue."}]
        held = (await a2a_send(client, "x", metadata={"broker": {"kind": "held"}}))[-1]["statusUpdate"]
        assert (state(held), "/approvals/" in held["status"]["message"]["parts"][0]["text"]) == ("AUTH_REQUIRED", True)


async def test_a_task_is_cancelled_under_its_subscriber(broker):
    async with a2a_client(broker) as client:
        sent = client.send_message(a2a_message("Hang."))
        task_id = (await anext(sent)).task.id
        await sent.aclose()
        updates = client.subscribe(types.SubscribeToTaskRequest(id=task_id))
        await anext(updates)
        assert (await client.cancel_task(types.CancelTaskRequest(id=task_id))).status.state == CANCELED
        assert [update async for update in updates][-1].status_update.status.state == CANCELED


async def test_parts_become_fields_and_files_or_are_refused(broker, provider):
    parts = [{"data": {"order": 4417}}, {"raw": base64.b64encode(b"red").decode(), "filename": "a.txt"}]
    async with a2a_client(broker, streaming=False) as client:
        [done] = await a2a_send(client, "", parts=parts, metadata={"broker": {"kind": "order"}})
        assert '"order":"4417"' in provider.served[-1].asked.prompt
        assert file_of(broker, done["task"] | {"principal": "app"}, "a.txt") == "red"
        with pytest.raises(errors.TaskNotCancelableError):
            await client.cancel_task(types.CancelTaskRequest(id=done["task"]["id"]))
        with pytest.raises(errors.ContentTypeNotSupportedError, match="url"):
            await a2a_send(client, "", parts=[{"url": f"{broker.url}/a.txt"}])
        with pytest.raises(errors.InvalidParamsError, match=r"metadata\.broker\.limit"):
            await a2a_send(client, "x", metadata={"broker": {"limit": 1}})


def test_a_client_of_version_0_3_is_served(broker):
    message = {"kind": "message", "messageId": "1", "role": "user", "parts": [{"kind": "text", "text": "Colour?"}]}
    call = {"jsonrpc": "2.0", "id": 1, "method": "message/send", "params": {"message": message}}
    assert broker.client("app").post("/a2a", json=call).json()["result"]["status"]["state"] == "completed"


async def test_a_repeated_answer_is_delivered_once_also_after_the_task_has_ended(broker, provider):
    provider.script = [*(calls("ask_user", {"question": q}) for q in ("Colour?", "Size?")), says("Done.")]
    async with a2a_client(broker) as client:
        task_id = (await a2a_send(client, "Paint it."))[-1]["statusUpdate"]["taskId"]
        for text, then in ("blue", "INPUT_REQUIRED"), ("large", "COMPLETED"):
            for _ in range(2):
                assert state((await a2a_send(client, text, taskId=task_id, messageId=text))[-1]["statusUpdate"]) == then
        with pytest.raises(errors.InvalidParamsError, match="other text"):
            await a2a_send(client, "red", taskId=task_id, messageId="blue")
    told = events_of(broker, {"id": task_id, "principal": "app"}, "task.message")
    assert [event["data"]["text"] for event in told] == ["blue", "large"]


async def test_a_list_is_filtered_by_state_and_time_and_shows_only_what_the_caller_may_read(broker):
    early, asking, late = submit(broker), submit(broker, "Ask me."), submit(broker)
    submit(broker, "Ask me.", by="other")

    async def listed(**filters):
        page = await client.list_tasks(ParseDict(filters, types.ListTasksRequest()))
        assert page.total_size == len(page.tasks)
        return [task.id for task in page.tasks]

    async with a2a_client(broker) as client:
        assert await listed(status="TASK_STATE_COMPLETED") == [late["id"], early["id"]]
        assert (
            await listed(status="TASK_STATE_INPUT_REQUIRED") == await listed(contextId=asking["id"]) == [asking["id"]]
        )
        assert await listed(statusTimestampAfter=late["created_at"]) == [late["id"], asking["id"]]
        assert await listed(statusTimestampAfter=late["created_at"], status="TASK_STATE_COMPLETED") == [late["id"]]
        assert await listed(status="TASK_STATE_REJECTED") == []


def test_the_address_works_with_a_closing_slash(broker):
    call = {"jsonrpc": "2.0", "id": 1, "method": "ListTasks"}
    assert "result" in broker.client("app").post("/a2a/", json=call, headers={"A2A-Version": "1.0"}).json()


def test_the_card_can_be_cached_but_a_callers_own_is_never_shared(broker):
    url = f"{broker.url}/.well-known/agent-card.json"
    public, own = httpx2.get(url).headers, broker.client("app").get(url).headers
    assert (public["cache-control"], own["cache-control"]) == ("public, max-age=300", "private, max-age=300")
    assert public["vary"] == "Authorization, X-Api-Key"
    held = {"If-None-Match": f'"other", W/{public["etag"]}'}
    unchanged = httpx2.get(url, headers=held)
    assert (unchanged.status_code, unchanged.content, unchanged.headers["etag"]) == (304, b"", public["etag"])
    assert broker.client("app").get(url, headers=held).status_code == 200


async def test_a_message_keeps_its_id_and_the_same_question_again_has_another(broker, provider):
    provider.script = [calls("ask_user", {"question": "Sure?"})] * 2 + [says("Done.")]
    async with a2a_client(broker) as client:
        first = (await a2a_send(client, "x"))[-1]["statusUpdate"]
        for _ in range(2):
            read = (await client.get_task(types.GetTaskRequest(id=first["taskId"]))).status.message
            assert read.message_id == first["status"]["message"]["messageId"]
            assert (read.task_id, read.context_id) == (first["taskId"], first["contextId"])
        second = (await a2a_send(client, "yes", taskId=first["taskId"]))[-1]["statusUpdate"]["status"]["message"]
    assert (second["parts"], second["messageId"] == read.message_id) == ([{"text": "Sure?"}], False)


async def test_a_part_that_is_no_kind_of_text_is_refused(broker, provider):
    file = {"raw": base64.b64encode(b"%PDF-1.4").decode(), "filename": "a"}
    async with a2a_client(broker, streaming=False) as client:
        for part in ({"text": "x"}, {"data": {}}, file, {"raw": file["raw"]}):
            with pytest.raises(errors.ContentTypeNotSupportedError, match="application/pdf"):
                await a2a_send(client, "", parts=[part | {"mediaType": "application/pdf"}])
        assert not provider.asked
        for kind in (
            "Text/CSV; charset=utf-8",
            "application/ld+json",
            "application/x-yaml",
            "application/octet-stream",
        ):
            [done] = await a2a_send(client, "", parts=[{"text": "Colour?"}, file | {"mediaType": kind}])
            assert state(done["task"]) == "COMPLETED"

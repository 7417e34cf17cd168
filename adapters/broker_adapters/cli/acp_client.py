"""The client's side of the Agent Client Protocol, version 1, over a confined process's pipes."""

from collections.abc import Callable, Sequence
from itertools import count

from broker.executor import WORKSPACE, Done, Failed, Json, Process, Result
from broker_adapters.cli.session import CUT_OFF, Call, Session, received, send, text_of

METHOD_NOT_FOUND = -32601


class _Ended(Exception):
    def __init__(self, error: str | None) -> None:
        self.error = error


class AcpClient:
    def __init__(self, session: Session, process: Process, native_call: Callable[[Json], Call]) -> None:
        """`native_call` names a tool call from all that the agent has said of it, with its first title as `name`."""
        self._session, self._process, self._native_call = session, process, native_call
        self._numbers = count()
        self._calls: dict[str, Json] = {}
        self._pieces: list[str] = []

    async def converse(self, prompt: str, mcp_servers: Sequence[Json] = ()) -> Result | None:
        session = self._session
        try:
            agent = await self._ask("initialize", protocolVersion=1, clientCapabilities={})
            able = agent.get("agentCapabilities") or {}
            takes_http = (able.get("mcpCapabilities") or {}).get("http")
            place = {"cwd": WORKSPACE, "mcpServers": list(mcp_servers) if takes_http else []}
            if not session.id:
                await session.began((await self._ask("session/new", **place))["sessionId"])
            elif able.get("loadSession"):
                await self._ask("session/load", sessionId=session.id, **place)
                await session.began(session.id)
            else:
                return Failed("The agent cannot load a session.")
            reply = await self._ask("session/prompt", sessionId=session.id, prompt=[{"type": "text", "text": prompt}])
        except _Ended as ended:
            return Failed(f"The agent failed: {ended.error}") if ended.error else None
        answer = await self._flush()
        if reply.get("stopReason") == "end_turn":
            return Done(answer)
        if reply.get("stopReason") == "max_tokens" and able.get("loadSession"):
            return CUT_OFF
        return Failed(f"The agent stopped early: {reply.get('stopReason')}.", detail={"partial_output": answer})

    async def _ask(self, method: str, **params: object) -> Json:
        number = next(self._numbers)
        send(self._process, jsonrpc="2.0", id=number, method=method, params=params)
        async for message in received(self._process):
            match message:
                # Loading a session replays its past, which is on record already.
                case {"method": "session/update", "params": {"update": update}} if method == "session/prompt":
                    await self._note(update)
                case {"method": "session/request_permission", "id": theirs, "params": question}:
                    send(self._process, jsonrpc="2.0", id=theirs, result={"outcome": await self._decide(question)})
                case {"method": _, "id": theirs}:
                    error = {"code": METHOD_NOT_FOUND, "message": "Method not found"}
                    send(self._process, jsonrpc="2.0", id=theirs, error=error)
                case {"id": ours, "error": error} if ours == number:
                    raise _Ended(text_of(error.get("message") or error))
                case {"id": ours, "result": result} if ours == number:
                    return dict(result or {})
        raise _Ended(None)

    async def _note(self, update: Json) -> None:
        match update.get("sessionUpdate"):
            case "agent_message_chunk":
                self._pieces.append(text_of([update["content"]]))
            case "plan":
                steps = [entry["content"] for entry in update["entries"] if entry["status"] == "in_progress"]
                await self._session.run.emit("agent.progress", {"text": "; ".join(steps), "plan": update["entries"]})
            case "tool_call" | "tool_call_update":
                if update["sessionUpdate"] == "tool_call":
                    await self._flush()
                call = self._merged(update)
                if call.get("status") in ("completed", "failed"):
                    del self._calls[call["toolCallId"]]
                    text = text_of([part.get("content") for part in call.get("content", ())])
                    await self._session.finished(call["toolCallId"], text, call["status"] == "failed")

    async def _decide(self, question: Json) -> Json:
        call = self._merged(question["toolCall"])
        refusal = await self._session.refusal(call["toolCallId"], *self._native_call(call))
        wanted = "reject_once" if refusal else "allow_once"
        chosen = next((option["optionId"] for option in question["options"] if option["kind"] == wanted), None)
        return {"outcome": "selected", "optionId": chosen} if chosen else {"outcome": "cancelled"}

    def _merged(self, update: Json) -> Json:
        call = self._calls.setdefault(update["toolCallId"], {"name": update.get("title"), "rawInput": {}})
        given = update.get("rawInput")
        inputs = call["rawInput"] | (given if isinstance(given, dict) else {})
        call |= {key: value for key, value in update.items() if value is not None} | {"rawInput": inputs}
        return call

    async def _flush(self) -> str:
        text, self._pieces = "".join(self._pieces), []
        await self._session.say(text)
        return text

"""An agent that writes a plan, then carries it out with the broker's tools."""

import json
from collections.abc import Sequence

from broker.executor import Adapter, Api, Done, Failed, Guarantees, Json, Result, Run


class Planner(Adapter):
    steps: int = 5
    """The most steps in a plan. Every field is a setting under `executors:`."""

    @property
    def guarantees(self) -> Guarantees:
        return Guarantees(metered=True, gated=True, workspace=True, resumable=True)

    @property
    def apis(self) -> Sequence[Api]:
        return ("openai-chat",)

    async def run(self, run: Run) -> Result:
        # This format allows no dot in a tool's name, and a connector's tools have one.
        tools = {tool.name.replace(".", "_"): tool for tool in await run.tools()}
        # After a wait or a crash, the journal has the last request, and its reply if one came.
        request, reply = await run.last_call() or ({"messages": await self._planned(run)}, None)
        request["tools"] = [
            {"type": "function", "function": {"name": name, "description": t.description, "parameters": t.parameters}}
            for name, t in tools.items()
        ]
        while True:
            reply = reply or await run.model(request, api="openai-chat")
            if reply.ending.kind == "cut_off":
                # Its calls are not whole. If money lowered the cap, the next call makes the task wait or end.
                request["messages"].append({"role": "user", "content": "Your reply was cut off. Try a shorter one."})
                reply = None
                continue
            if reply.ending.kind != "complete":
                return Failed(f"The model's reply ended with {reply.ending.reason}.")
            message = reply.body["choices"][0]["message"]
            request["messages"].append(message)
            for call in message.get("tool_calls") or ():
                name, args = call["function"]["name"], json.loads(call["function"]["arguments"])
                # An id that has been seen gets its recorded result, so a resume repeats nothing.
                result = await run.call(f"{reply.id}/{call['id']}", tools[name].name if name in tools else name, args)
                request["messages"].append({"role": "tool", "tool_call_id": call["id"], "content": result.text})
            said = await run.inbox()
            if not (said or message.get("tool_calls")):
                return Done(message["content"]) if message["content"] else Failed("The model gave no answer.")
            request["messages"] += [{"role": "user", "content": text} for text in said]
            reply = None

    async def _planned(self, run: Run) -> list[Json]:
        task = [{"role": "system", "content": run.task.instructions}, {"role": "user", "content": run.task.input}]
        asking = {"role": "user", "content": f"Write a plan of at most {self.steps} steps."}
        reply = await run.model({"messages": [*task, asking]}, "plan", api="openai-chat")
        plan = reply.body["choices"][0]["message"]["content"]
        await run.emit("agent.text", {"text": plan})
        return [*task, {"role": "user", "content": f"Carry out this plan:\n{plan}"}]

"""The built-in loop: ask the model, run the tools that it calls, and go round until it answers."""

from collections.abc import Sequence

from pydantic import Field

from broker.executor import Adapter, Api, Done, Failed, Guarantees, Json, Result, Run, ToolResult
from broker_adapters.loop.formats import FORMATS, ToolCall, Turn, user_says

SYSTEM = "You are an assistant that completes one task. Use the tools when you need them, then give the answer."
CUT_OFF = ToolResult("Not run: your reply was cut off by the token limit. Call again with less.", is_error=True)
UNREADABLE = ToolResult("Not run: the arguments were not a JSON object. Call again.", is_error=True)


class Loop(Adapter):
    instructions: str = SYSTEM
    parameters: Json = Field(default_factory=dict)
    """Added to every request, such as `temperature`."""

    @property
    def guarantees(self) -> Guarantees:
        return Guarantees(metered=True, gated=True, workspace=True, resumable=True)

    @property
    def apis(self) -> Sequence[Api]:
        return tuple(FORMATS)

    async def run(self, run: Run) -> Result:
        api = next(api for api in run.model_info().apis if api in FORMATS)
        wire = FORMATS[api]
        system = f"{self.instructions}\n\n{run.task.instructions}".strip()
        request, reply = await run.last_call() or (wire.begin(system, run.task.input, await run.tools()), None)
        while True:
            if reply is None:
                request["messages"] += map(user_says, await run.inbox())
                reply = await run.model(request | self.parameters, api=api)
            try:
                turn = wire.read(reply.body)
            except (LookupError, TypeError, AttributeError):
                return Failed(f"The model's reply is not in the {api} format: {str(reply.body)[:500]}")
            if not turn.calls:
                if turn.cut_off:
                    error = "The answer was cut off. Raise limits.max_cost_usd, or the model's max_output_tokens."
                    return Failed(error, detail={"partial_output": turn.text})
                return Done(turn.text)
            results = [(call, await _run(run, f"{reply.id}/{n}", call, turn)) for n, call in enumerate(turn.calls)]
            request["messages"] += [turn.message, *wire.results(results)]
            reply = None


async def _run(run: Run, call_id: str, call: ToolCall, turn: Turn) -> ToolResult:
    if turn.cut_off:
        return CUT_OFF
    return UNREADABLE if call.args is None else await run.call(call_id, call.tool, call.args)

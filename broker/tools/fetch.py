from pydantic import Field

from broker import outbound
from broker.errors import BrokerError
from broker.executor import ToolResult
from broker.tools.tool import Arguments, ToolContext, ToolError, broker_tool


class FetchArguments(Arguments):
    url: str = Field(max_length=8000)


@broker_tool(FetchArguments, "web", "reads", needs_task=False)
async def fetch(context: ToolContext, args: FetchArguments) -> ToolResult:
    """GET a web address, if policy allows its host."""
    try:
        reply = await outbound.request(context.store, context.scope, "GET", args.url)
    except BrokerError as error:
        if error.status == 503:
            raise
        raise ToolError(
            f"{error.detail} {'It may work later.' if error.status >= 500 else 'Do not retry it.'}"
        ) from None
    if b"\0" in reply.body:
        raise ToolError(f"The reply is not text ({reply.headers.get('content-type')}). Do not retry it.")
    text = reply.body.decode(errors="replace") + ("\n[The rest is over the size limit.]" if reply.truncated else "")
    is_error = reply.status >= 400
    return ToolResult(f"HTTP {reply.status}\n{text}" if is_error else text, is_error)
